"""From what the user passed to an Input."""

from collections.abc import Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.data.sharded import Sharded
from hvdtrain.errors import InputError
from hvdtrain.fitting.inputs.arrays import ArrayInput, are_arrays, whole_batch
from hvdtrain.fitting.inputs.base import Input
from hvdtrain.fitting.inputs.decoding.cut_input import CutInput
from hvdtrain.fitting.inputs.decoding.cutting_pipelines import cut_pipeline
from hvdtrain.fitting.inputs.indexed_reader import IndexedReader, kept_in_memory
from hvdtrain.fitting.inputs.pipelines import PipelineInput, ShardedInput
from hvdtrain.fitting.inputs.readers import Reader
from hvdtrain.fitting.inputs.reading import Reading
from hvdtrain.fitting.inputs.samples import SampleInput, gives_samples
from hvdtrain.fitting.inputs.stream_readers import DatasetReader, GeneratorReader, IterableReader

_KINDS = (
    "arrays, a tf.data.Dataset, a PyDataset, a generator, an object with __len__ and __getitem__, or files"
)


def _is_indexable(data: Any) -> bool:
    is_plain = isinstance(data, str | tuple | dict)
    return hasattr(data, "__len__") and hasattr(data, "__getitem__") and not is_plain


def _reader(data: Any, reading: Reading) -> Reader:
    if isinstance(data, tf.data.Dataset):
        return DatasetReader(data, reading)
    if isinstance(data, keras.utils.PyDataset) or _is_indexable(data):
        return IndexedReader(data, reading)
    if isinstance(data, Iterator):
        if reading.is_training or reading.steps:
            return GeneratorReader(data, reading)
        return IndexedReader(kept_in_memory(data, reading), reading)
    if isinstance(data, Iterable) and not isinstance(data, str | tuple | dict):
        return IterableReader(data, reading)
    raise InputError(f"{reading.key}: expected {_KINDS}, but got {type(data).__name__}.")


def _gives_samples(data: Any, reading: Reading) -> bool:
    if isinstance(data, keras.utils.PyDataset) or not _is_indexable(data):
        return False
    return len(data) > 0 and gives_samples(data, reading)


def _opened(x: Any, y: Any, weight: Any, reading: Reading) -> Input:
    if are_arrays(x):
        return ArrayInput(whole_batch(x, y, weight, reading.key), reading)
    if y is not None or weight is not None:
        if isinstance(x, list | tuple | dict):
            raise InputError(
                f"{reading.key}: expected arrays, but got plain lists. Convert them with np.array."
            )
        raise InputError(
            f"{reading.key}: a {type(x).__name__} brings its own targets and weights. Pass it alone."
        )
    if isinstance(x, Sharded):
        part = x.make(reading.cluster.rank, reading.cluster.size)
        if are_arrays(part) or _gives_samples(part, reading):
            raise InputError(
                f"{reading.key}: a rank's part must give batches, as a batched tf.data.Dataset does."
            )
        if reading.preprocess and isinstance(part, tf.data.Dataset):
            part = part.map(reading.preprocess, tf.data.AUTOTUNE)
        return ShardedInput(_reader(part, reading), reading)
    if _gives_samples(x, reading):
        return SampleInput(x, reading)
    cut = cut_pipeline(x) if isinstance(x, tf.data.Dataset) and reading.cuts_pipelines else None
    if cut and cut.maps:
        return CutInput(x, cut, reading)
    opened = PipelineInput(_reader(x, reading), reading)
    if cut and cut.in_the_way:
        opened.slow_reading = f"Rank 0 alone reads {reading.key}: {cut.in_the_way}."
    elif isinstance(opened.reader, GeneratorReader | IterableReader):
        opened.slow_reading = f"Rank 0 alone reads {reading.key}. Make it a PyDataset or a tf.data pipeline."
    return opened


def open_input(x: Any, y: Any, weight: Any, reading: Reading) -> Input:
    """Opens any kind of data but files, and refuses endless data without a number of steps."""
    opened = _opened(x, y, weight, reading)
    if opened.is_endless and not reading.steps:
        argument = "steps_per_epoch" if reading.is_training else "validation_steps"
        raise InputError(f"{reading.key} is endless, so give {argument}.")
    return opened
