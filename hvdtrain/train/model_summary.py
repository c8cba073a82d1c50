"""A short table of a model's layers. Keras's summary is long, and wraps under a launcher's tags."""

import math
from typing import NamedTuple

import keras

from hvdtrain.runs.checkpoints.stable_names import named_layers
from hvdtrain.upstream.keras_internals import output_shapes

_FIRST_ROWS, _LAST_ROWS = 20, 3


class _Row(NamedTuple):
    name: str
    kind: str = ""
    shapes: str = ""
    weights: str = ""


def count_of(weights: list[keras.Variable]) -> int:
    return sum(math.prod(weight.shape) for weight in weights)


def model_summary(model: keras.Model) -> str:
    rows = []
    for name, layer in named_layers(model):
        if "/" not in name and layer.weights:
            shapes = " ".join(str(shape[1:]) for shape in output_shapes(layer))
            rows.append(_Row(name, type(layer).__name__, shapes, f"{count_of(layer.weights):,}"))
    if len(rows) > _FIRST_ROWS + 1 + _LAST_ROWS:
        rows[_FIRST_ROWS:-_LAST_ROWS] = [_Row("...")]
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    total, trainable = count_of(model.weights), count_of(model.trainable_weights)
    lines = [f"Model {model.name}: {total:,} weights, {trainable:,} trainable"]
    for name, kind, shapes, weights in rows:
        lines.append(
            f"  {name:{widths[0]}}  {kind:{widths[1]}}  {shapes:{widths[2]}}  {weights:>{widths[3]}}"
        )
    return "\n".join(lines)
