"""Running a cut pipeline's maps in the background, on what its head has given."""

import queue
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.data.seeds import scramble
from hvdtrain.fitting.batch import Batch
from hvdtrain.fitting.inputs.decoding.cutting_pipelines import Cut, Map
from hvdtrain.fitting.inputs.decoding.map_functions import MapFunction
from hvdtrain.fitting.inputs.stream_readers import DatasetPass

_Maps = list[tuple[MapFunction, int]]
_BATCH_SLOT = 2**40  # It stands for the batch as a whole, where a sample has its place in the batch.


def recipe_of(cut: Cut, element_spec: Any) -> tuple[dict[str, Any], list[np.ndarray]]:
    """Returns what a `Decoder` is made from, on any rank."""
    uses: Counter[int] = Counter()

    def entry(own: Map) -> list[Any]:
        earlier = [uses[generator] for generator in own.function.generators]
        uses.update(own.function.generators)
        return [own.function.message, earlier, own.start]

    recipe = {
        "of_samples": list(map(entry, cut.of_samples)),
        "of_batches": list(map(entry, cut.of_batches)),
        "inputs": [own.dtype.name for own in tf.nest.flatten(cut.head.element_spec)],
        "nest": tf.nest.map_structure(lambda spec: 0, element_spec),
    }
    return recipe, [array for own in cut.maps for array in own.function.arrays]


def _applied(maps: _Maps, key: tf.Tensor, *given: tf.Tensor) -> tuple[tf.Tensor, ...]:
    tensors = list(given)
    for function, start in maps:
        taken = slice(start, start + function.input_count)
        tensors[taken] = function(key, tensors[taken])
    return tuple(tensors)


def _pipeline(
    jobs: Callable[[], Any], dtypes: Sequence[str], of_samples: _Maps, of_batches: _Maps, threads: int
) -> tf.data.Dataset:
    def by_sample(key: tf.Tensor, keys: tf.Tensor, *arrays: tf.Tensor) -> tf.data.Dataset:
        samples = tf.data.Dataset.from_tensor_slices((keys, *arrays))
        samples = samples.map(quoted(lambda *own: _applied(of_samples, *own)), threads)
        return samples.batch(tf.size(keys, tf.int64)).map(quoted(lambda *own: (key, keys, *own)))

    quoted = tf.autograph.experimental.do_not_convert
    specs = (tf.TensorSpec([], tf.int64), tf.TensorSpec([None], tf.int64))
    specs += tuple(tf.TensorSpec(None, dtype) for dtype in dtypes)
    batches = tf.data.Dataset.from_generator(lambda: iter(jobs, None), output_signature=specs)
    if of_samples:
        batches = batches.flat_map(quoted(by_sample))
    batches = batches.map(quoted(lambda key, keys, *own: _applied(of_batches, key, *own)))
    options = tf.data.Options()
    options.threading.private_threadpool_size = threads + 1  # One of them waits for the next job.
    options.autotune.enabled = False
    return batches.prefetch(2).with_options(options)


class Decoder:
    """Runs a cut pipeline's maps in the background. Its results come in the order of the jobs."""

    def __init__(self, recipe: dict[str, Any], arrays: Sequence[np.ndarray], threads: int) -> None:
        given = iter(arrays)
        maps = [
            [(MapFunction(message, uses, given), start) for message, uses, start in recipe[part]]
            for part in ("of_samples", "of_batches")
        ]
        self._nest = recipe["nest"]
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._pending = 0
        self._results: Iterator[Any] = DatasetPass(
            _pipeline(self._jobs.get, recipe["inputs"], maps[0], maps[1], threads)
        )
        self._end = weakref.finalize(self, self._jobs.put, None)

    def submit(self, batch_key: int, slots: range, arrays: Sequence[np.ndarray]) -> None:
        """Starts the maps on `arrays`, which hold the samples in `slots` of a batch of the head."""
        *keys, key = (scramble(batch_key, np.array([*slots, _BATCH_SLOT])) >> np.uint64(2)).tolist()
        self._jobs.put((key, np.array(keys, np.int64), *arrays))
        self._pending += 1

    def result(self) -> Batch:
        self._pending -= 1
        return tf.nest.pack_sequence_as(self._nest, list(next(self._results)))

    def discard(self) -> None:
        """Drops the results that nobody has taken, as when a callback has ended a pass."""
        while self._pending:
            self.result()

    def close(self) -> None:
        self._end()
