"""Names for layers and weights that stay the same from one process to the next.

Keras numbers unnamed layers per process, so `dense_7` depends on what was built before.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import keras

_MOST_SUMMARY_ROWS = 24


def _is_automatic(layer: keras.Layer) -> bool:
    return re.sub(r"_\d+$", "", layer.name).replace("_", "") == type(layer).__name__.lower().replace("_", "")


def _numbered(stem: str, seen: Counter[str]) -> str:
    seen[stem] += 1
    return stem if seen[stem] == 1 else f"{stem}_{seen[stem] - 1}"


def named_layers(parent: keras.Layer, prefix: str = "") -> Iterator[tuple[str, keras.Layer]]:
    """Every layer inside `parent`, under a path such as `block_0/dense_1`."""
    seen: Counter[str] = Counter()
    for layer in parent._flatten_layers(include_self=False, recursive=False):
        if not isinstance(layer, keras.layers.InputLayer):
            name = prefix + _numbered(
                re.sub(r"_\d+$", "", layer.name) if _is_automatic(layer) else layer.name, seen
            )
            yield name, layer
            yield from named_layers(layer, f"{name}/")


def named_weights(model: keras.Model) -> dict[str, Any]:
    """Every weight once, in an order that freezing a layer does not change."""
    found: dict[int, tuple[str, Any]] = {}
    seen: Counter[str] = Counter()
    for path, layer in (("", model), *named_layers(model)):
        for weight in (*layer._trainable_variables, *layer._non_trainable_variables):
            if id(weight) not in found:
                stem = re.sub(r"^variable_\d+$", "variable", weight.name)
                found[id(weight)] = (_numbered(f"{path}/{stem}".lstrip("/"), seen), weight)
    return dict(found.values())


def describe_layers(model: keras.Model) -> dict[str, Any]:
    """Each layer's class and plain settings, to tell one model from another."""
    described: dict[str, Any] = {}
    for path, layer in named_layers(model):
        try:
            config = layer.get_config()
        except Exception:  # A user's layer need not have one.
            config = {}
        plain = {
            key: value if isinstance(value, str | int | float) else str(list(value))
            for key, value in config.items()
            if key not in ("name", "dtype", "seed")
            and all(isinstance(leaf, str | int | float) for leaf in _leaves(value))
        }
        described[path] = {"class": type(layer).__name__, **plain}
    return described


def _leaves(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def model_summary(model: keras.Model) -> str:
    """The layers that have weights. Keras's own table is long, and wraps under a launcher's tags."""

    def count(weights: list[Any]) -> str:
        return f"{sum(math.prod(weight.shape) for weight in weights):,}"

    rows = []
    for name, layer in named_layers(model):
        if "/" not in name and layer.weights:
            outputs = [tensor for node in layer._inbound_nodes[:1] for tensor in node.output_tensors]
            rows.append(
                (
                    name,
                    type(layer).__name__,
                    " ".join(str(tensor.shape[1:]) for tensor in outputs),
                    count(layer.weights),
                )
            )
    if len(rows) > _MOST_SUMMARY_ROWS:
        rows[_MOST_SUMMARY_ROWS - 4 : -3] = [("...", "", "", "")]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  " + "  ".join([*map(str.ljust, row[:3], widths), row[3].rjust(widths[3])]) for row in rows]
    return "\n".join(
        [
            f"Model {model.name}: {count(model.weights)} weights, {count(model.trainable_weights)} trainable",
            *lines,
        ]
    )
