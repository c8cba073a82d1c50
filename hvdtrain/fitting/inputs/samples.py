"""An object whose `__getitem__` gives one sample, as a PyTorch dataset's does."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.data.seeds import Purpose, derive
from hvdtrain.errors import InputError
from hvdtrain.fitting.batch import Batch, leaves_of, rows_in, standardized
from hvdtrain.fitting.inputs.base import digest
from hvdtrain.fitting.inputs.by_sample import BySample
from hvdtrain.fitting.inputs.reading import Reading
from hvdtrain.upstream.global_generators import global_generators_borrowed, seed_globally


def gives_samples(data: Any, reading: Reading) -> bool:
    """Returns whether an item of the data is one sample, and not a batch as a PyDataset's is."""
    with global_generators_borrowed():
        item = standardized(data[0])
    counts = set(map(rows_in, leaves_of(item)))
    if None in counts or len(counts) > 1:
        return True
    first_input = tf.nest.flatten(keras.utils.unpack_x_y_sample_weight(item)[0])[0]
    if reading.input_axes is not None and reading.input_axes - len(first_input.shape) in (0, 1):
        return len(first_input.shape) < reading.input_axes
    if reading.batch_size is None:
        raise InputError(
            f"{reading.key}: is an item of this {type(data).__name__} one sample or a batch? For samples "
            "give batch_size. For batches make it a keras.utils.PyDataset."
        )
    return True


class SampleInput(BySample):
    has_fixed_shapes = False  # Only the samples of one batch must be alike.
    runs_users_code = True

    def __init__(self, data: Any, reading: Reading) -> None:
        self._data = data
        super().__init__(len(data), reading)
        reading.require_same_on_all_ranks(self.describe())
        if len(set(reading.cluster.gather(digest(self.layout.example)))) > 1:
            again = self._leaves(np.arange(self.batch_size), 0)
            # Samples that differ from one read to the next prove nothing.
            if all(reading.cluster.gather(digest(again) == digest(self.layout.example))):
                raise reading.different_data("Their first samples differ.")

    def _sample(self, number: int, pass_number: int) -> Batch:
        seed_globally(derive(self.reading.seed, Purpose.TRANSFORM, pass_number, number))
        # The sample is copied, since the object may fill the same array again.
        return tf.nest.map_structure(np.array, standardized(self._data[number]))

    def _stacked(self, *values: np.ndarray) -> np.ndarray:
        if len(shapes := {value.shape for value in values}) > 1:
            raise InputError(
                f"{self.reading.key}: the samples of a batch differ in shape, such as {min(shapes)} and "
                f"{max(shapes)}. Pad them to one, or give padded batches from a keras.utils.PyDataset."
            )
        return np.stack(values)

    def _batch(self, samples: np.ndarray, pass_number: int) -> Batch:
        with global_generators_borrowed():
            items = [self._sample(number, pass_number) for number in samples.tolist()]
        return self.reading.prepared(tf.nest.map_structure(self._stacked, *items))

    def describe(self) -> str:
        return f"{self._samples:,} samples of {self.layout}"
