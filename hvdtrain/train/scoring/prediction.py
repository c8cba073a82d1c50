"""The model's outputs for a whole data set, computed on all ranks and delivered to rank 0 in input order."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.data.dataset import room_for
from hvdtrain.data.feeding.dataset_feeds import PassFeed
from hvdtrain.data.prediction_files import write_predictions
from hvdtrain.data.views.patches import Patches
from hvdtrain.data.views.stitching import Stitcher
from hvdtrain.formats.selection import PRESENT
from hvdtrain.formats.source import Field, Rows, field_of
from hvdtrain.train.scoring.cropping import cropped, followed_inputs, ragged_on_chief
from hvdtrain.train.step.batch_signature import guard_with, signature_of_fields
from hvdtrain.train.task import Task
from hvdtrain.upstream.tensorflow_internals import Compiled


def named_outputs(outputs: Any) -> dict[str, tf.Tensor]:
    if isinstance(outputs, list | tuple):
        outputs = {f"prediction_{index}": output for index, output in enumerate(outputs)}
    named = outputs if isinstance(outputs, Mapping) else {"prediction": outputs}
    # No file format of ours has 16-bit brain floats.
    return {
        name: tf.cast(out, tf.float32) if out.dtype in (tf.bfloat16, tf.float16) else out
        for name, out in named.items()
    }


class Predictor:
    """`predict` gives the outputs for a batch. By default that is the task's own method."""

    def __init__(
        self,
        task: Task,
        feed: PassFeed,
        cluster: Cluster,
        gives_logits: bool = False,
        predict: Callable[[dict[str, Any]], Any] | None = None,
    ) -> None:
        self._gives_logits = gives_logits
        self.feed = feed
        self._cluster = cluster
        signature = signature_of_fields(feed.loader, feed.size)
        outputs_for = predict or task.predict
        self._compiled = Compiled(
            lambda *values: named_outputs(outputs_for(signature.as_batch(values))),
            signature.specs(signature.key(None)),
        )
        guard_with(task, feed.loader)
        first = feed.loader.read(np.array([0]))
        self._followed = followed_inputs(
            first, feed.loader.fields, feed.loader.config.pad_multiple, self._shapes_for
        )
        self._outputs = self._output_fields(first)
        dataset = feed.loader.dataset
        self._stitcher = Stitcher(dataset, self._outputs) if isinstance(dataset, Patches) else None
        self._answered = dataset.base if isinstance(dataset, Patches) else dataset
        self.fields = self._stitcher.fields if self._stitcher else self._outputs
        self.samples = len(self._answered)

    def _outputs_for(self, batch: Rows) -> dict[str, Any]:
        return self._compiled(*(batch[name] for name in self.feed.loader.fields))

    def _shapes_for(self, batch: Rows) -> dict[str, Any]:
        return {name: tuple(out.shape) for name, out in self._outputs_for(batch).items()}

    def _output_fields(self, batch: Rows) -> dict[str, Field]:
        """With padding, the sizes that the trace leaves open are taken to vary."""
        outputs = self._outputs_for(batch)
        traced = self._compiled.concrete.structured_outputs
        fields = {}
        for name, output in outputs.items():
            is_traced = name in self._followed and traced[name].shape.rank is not None
            fields[name] = field_of(
                (traced[name] if is_traced else output).shape[1:], output.dtype.as_numpy_dtype
            )
        return fields

    def _predict(self, batch: Rows) -> Rows:
        self._cluster.tick()
        outputs = {name: out.numpy() for name, out in self._outputs_for(batch).items()}
        for name, found in self._outputs.items():
            if found.is_ragged:
                outputs[name] = cropped(outputs[name], found, batch[PRESENT + self._followed[name]])
        return outputs

    def write(self, path: Path | None) -> None:
        """Every rank calls it, and rank 0 with a path."""
        pieces = self._stitcher(self) if self._stitcher and path else self
        write_predictions(path, pieces, self.fields, self._answered, logits=self._gives_logits)

    def _on_chief(self, name: str, own: list[Rows]) -> np.ndarray:
        found = self._outputs[name]
        joined = np.concatenate([room_for(0, found), *(piece[name] for piece in own)])
        if found.is_ragged:
            return ragged_on_chief(joined, found, self._cluster)
        return self._cluster.concatenate_on_chief(joined)

    def __iter__(self) -> Iterator[Rows]:
        """Consecutive pieces on rank 0. The other ranks must iterate too, and get empty ones."""
        batches, turns = self.feed.in_turns()
        try:
            for count in turns:
                own = [self._predict(next(batches)) for _ in range(count)]
                yield {name: self._on_chief(name, own) for name in self._outputs}
        finally:
            batches.close()
