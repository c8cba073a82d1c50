"""The model's outputs for a whole data set, computed on all ranks and delivered to rank 0 in input order."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.data.feeds import PassFeed
from hvdtrain.data.outputs import write_predictions
from hvdtrain.data.source import Field, Rows, field_of
from hvdtrain.engine.batches import BatchSignature, guard_with
from hvdtrain.engine.task import Task
from hvdtrain.internals.tensorflow_internals import Compiled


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
    def __init__(self, task: Task, feed: PassFeed, cluster: Cluster, gives_logits: bool = False) -> None:
        self._gives_logits = gives_logits
        self.feed = feed
        self.samples = len(feed.loader.dataset)
        self._cluster = cluster
        self._signature = signature = BatchSignature(feed.loader.fields)
        self._compiled = Compiled(
            lambda *values: named_outputs(task.predict(signature.as_batch(values))), signature.specs(None)
        )
        guard_with(task, feed.loader)
        first = self._predict(feed.loader.read(np.array([0])))
        self.fields: dict[str, Field] = {
            name: field_of(out.shape[1:], out.dtype) for name, out in first.items()
        }

    def _predict(self, batch: Rows) -> Rows:
        self._cluster.tick()
        outputs = self._compiled(*self._signature.as_arguments(batch))
        return {name: output.numpy() for name, output in outputs.items()}

    def write(self, path: Path | None) -> None:
        """Every rank calls it, and rank 0 with a path."""
        write_predictions(path, self, self.fields, self.feed.loader.dataset, logits=self._gives_logits)

    def __iter__(self) -> Iterator[Rows]:
        """Consecutive pieces on rank 0. The other ranks must iterate too, and get empty ones."""
        batches, turns = self.feed.in_turns()
        nothing = {name: np.empty((0, *found.shape), found.dtype) for name, found in self.fields.items()}
        try:
            for count in turns:
                own = [nothing, *(self._predict(next(batches)) for _ in range(count))]
                yield {
                    name: self._cluster.concatenate_on_chief(np.concatenate([piece[name] for piece in own]))
                    for name in self.fields
                }
        finally:
            batches.close()
