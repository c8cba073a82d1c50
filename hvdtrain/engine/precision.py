"""The `precision` setting."""

from collections.abc import Iterator
from contextlib import contextmanager

import keras

from hvdtrain.errors import InputError
from hvdtrain.internals.keras_internals import all_layers


@contextmanager
def precision(name: str) -> Iterator[None]:
    """A context in which new layers get that policy."""
    policy, floatx = keras.config.dtype_policy(), keras.config.floatx()
    keras.config.set_floatx("float64" if name == "float64" else "float32")
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_floatx(floatx)
        keras.config.set_dtype_policy(policy)


def apply_precision(model: keras.Model, name: str) -> None:
    """To a model that was built before we could set the policy."""
    if name == "float64" and any(weight.dtype == "float32" for weight in model.weights):
        raise InputError(
            "precision: float64 needs float64 weights. Give Trainer a function that builds the model."
        )
    if name.startswith("mixed"):
        for layer in all_layers(model):
            if layer.dtype_policy.name == "float32":
                layer.dtype_policy = name
