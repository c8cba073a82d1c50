"""Keras losses and metrics, from their names to (sum, weight)."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.config.references import construct, is_reference, resolve
from hvdtrain.config.settings import Named
from hvdtrain.errors import InputError, did_you_mean
from hvdtrain.internals.keras_internals import loss_arguments, mask_of


def _look_up(module: Any, named: Named, key: str) -> Any:
    """The function or object that `named` stands for, with its arguments applied."""
    found = resolve(named.name, key) if is_reference(named.name) else named.name
    if isinstance(found, str):
        try:
            found = (
                getattr(module, found)
                if isinstance(getattr(module, found, None), type)
                else module.get(found)
            )
        except ValueError:
            hint = did_you_mean(named.name, [name for name in (*dir(module), "mse", "mae") if name[0] != "_"])
            raise InputError(
                f'{key}: Keras has no "{named.name}".{hint} Your own is FILE.py:callable.'
            ) from None
        if named.arguments and isinstance(found, keras.Loss | keras.Metric):
            found = type(found)
    if isinstance(found, type):
        return construct(found, named.arguments, key)
    return partial(found, **named.arguments) if named.arguments else found


def name_of(named: Named) -> str:
    name = named.name
    return name.rpartition(":")[2] if isinstance(name, str) else getattr(name, "__name__", None) or name.name


def align(target: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
    """A column against a vector would broadcast to a square."""
    if target.shape.rank == output.shape.rank - 1 and output.shape[-1] == 1:
        return target[..., None]
    if target.shape.rank == output.shape.rank + 1 and target.shape[-1] == 1:
        return target[..., 0]
    return target


class SummedLoss:
    def __init__(self, named: Named) -> None:
        found = _look_up(keras.losses, named, "loss")
        self._per_sample: Callable[..., Any] = found.call if isinstance(found, keras.Loss) else found
        origin = getattr(found, "func", found)
        self._is_stock = getattr(origin, "__module__", "").startswith("keras")
        stock_name = (getattr(origin, "__name__", None) or type(origin).__name__).lower()
        self._name, self._is_sparse = name_of(named), "sparse" in stock_name or "ctc" in stock_name
        settings = getattr(found, "keywords", None) or loss_arguments(found)
        self.needs_probabilities = (
            self._is_stock and "entropy" in stock_name and not settings.get("from_logits")
        )

    def __call__(
        self, target: tf.Tensor, output: tf.Tensor, weight: tf.Tensor | None, mask: Any
    ) -> tuple[Any, Any]:
        if self._is_stock and not self._is_sparse and target.shape[1:] != output.shape[1:]:
            hint = (
                " For class numbers use sparse_categorical_crossentropy."
                if "categorical" in self._name
                else ""
            )
            raise InputError(
                f"loss: {self._name} compares like with like, but a target is {target.shape[1:]} and an "
                f"output is {output.shape[1:]}. Check data.y and the model's last layer.{hint}"
            )
        values = self._per_sample(target, output)
        if isinstance(values, tuple):
            return values
        masks = [found for found in (mask, mask_of(values)) if found is not None]
        if values.shape.rank == 0:
            if weight is not None:
                raise InputError(
                    f"loss: {self._name} returns one number, so data.weight cannot apply. Return one per "
                    "sample."
                )
            values, masks = tf.fill(tf.shape(output)[:1], values), []
        weights = tf.ones_like(values)
        for factor in (*masks, *([] if weight is None else [weight])):
            factor = tf.cast(factor, values.dtype)
            factor = factor[..., 0] if factor.shape.rank > values.shape.rank else factor
            weights *= factor[(..., *[None] * (values.shape.rank - factor.shape.rank))]
        return tf.reduce_sum(values * weights), tf.reduce_sum(weights)


def make_metric(named: Named, target_shape: tuple[int, ...], output_shape: tuple[int, ...]) -> keras.Metric:
    if named.name in ("accuracy", "acc", "crossentropy", "ce"):
        kind = (
            "binary"
            if output_shape[-1:] in ((), (1,))
            else "categorical"
            if target_shape == output_shape
            else "sparse_categorical"
        )
        measure = "accuracy" if named.name.startswith("acc") else "crossentropy"
        named = Named(name=f"{kind}_{measure}", **named.arguments)
    found = _look_up(keras.metrics, named, "metrics")
    if inspect.isfunction(found) or isinstance(found, partial):
        return keras.metrics.MeanMetricWrapper(lambda target, output: found(target, output), name="metric")
    return found
