"""The task of an ordinary Keras model: outputs for x, compared with y."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.config.settings import Named
from hvdtrain.data.selection import nest
from hvdtrain.data.source import Field
from hvdtrain.engine.task import Task
from hvdtrain.errors import InputError
from hvdtrain.internals.keras_internals import all_layers, declares_inputs, mask_of
from hvdtrain.tasks.losses import SummedLoss, align, make_metric, name_of


def _paired(outputs: Any, targets: Any, names: Sequence[str]) -> dict[str, tuple[Any, Any]]:
    """Each output with its target, under the output's name; a lone output has none."""
    if isinstance(outputs, list | tuple):
        names = names if len(names) == len(outputs) else [f"output_{index}" for index in range(len(outputs))]
        outputs = dict(zip(names, outputs, strict=True))
    elif not isinstance(outputs, Mapping):
        outputs = {"": outputs}
    if not isinstance(targets, Mapping) or (len(targets) == 1 and "" in outputs):
        listed = tf.nest.flatten(targets)
        targets = dict(zip(outputs, listed, strict=True)) if len(listed) == len(outputs) else {"y": targets}
    if not targets.keys() <= outputs.keys():
        raise InputError(
            f"data.y: the targets do not match the model's {len(outputs)} outputs "
            f"({', '.join(outputs) or 'unnamed'}). Give one for each, as a list or as {{OUTPUT: NAME}}."
        )
    return {name: (targets[name], outputs[name]) for name in outputs if name in targets}


class Supervised(Task):
    """With several outputs the loss is the sum of their means, and `loss` may be {OUTPUT: LOSS}."""

    def __init__(
        self, model: keras.Model | None = None, loss: Any = None, metrics: Sequence[Any] = ()
    ) -> None:
        super().__init__(model)
        self.loss_setting, self.metric_settings = loss, metrics

    def build(self, fields: Mapping[str, Field]) -> None:
        if not any(key[0] == "x" for key in fields):
            raise InputError(
                f'data: a Keras model needs "x" and "y", but samples hold {", ".join(fields)}. Set data.x '
                "and data.y."
            )
        one = nest({key: tf.TensorSpec((1, *found.shape), found.dtype) for key, found in fields.items()})
        if not self.model.built:
            self.predict(tf.nest.map_structure(lambda spec: tf.zeros(spec.shape, spec.dtype), one))
        self._losses: dict[str, SummedLoss] = {}

    def predict(self, batch: dict[str, Any]) -> Any:
        return self.model(self._inputs(batch), training=False)

    def _inputs(self, batch: dict[str, Any]) -> Any:
        """Data arrives in its stored dtype. A model that declares its inputs casts them itself."""
        has_embedding = any(isinstance(layer, keras.layers.Embedding) for layer in all_layers(self.model))
        if has_embedding or declares_inputs(self.model):
            return batch["x"]
        return tf.nest.map_structure(lambda values: tf.cast(values, self.model.variable_dtype), batch["x"])

    def _loss_for(self, name: str) -> SummedLoss:
        if name not in self._losses:
            named = Named.model_validate(self.loss_setting)
            if named.name is None and name not in named.arguments:
                raise InputError(f"loss: name one{f' for the output {name}' if name else ''}, such as mse.")
            self._losses[name] = SummedLoss(
                Named.model_validate(named.arguments[name]) if named.name is None else named
            )
            is_linear = (
                getattr(self.model.layers[-1:] and self.model.layers[-1], "activation", None)
                is keras.activations.linear
            )
            if not name and is_linear and self._losses[name].needs_probabilities:
                warnings.warn(
                    "The loss expects probabilities, but the last layer has no activation. If it gives "
                    f"logits, use loss: {{name: {name_of(named)}, from_logits: true}}.",
                    stacklevel=2,
                )
        return self._losses[name]

    def _update_metrics(
        self, name: str, target: tf.Tensor, output: tf.Tensor, weight: Any, mask: Any
    ) -> None:
        if mask is not None:
            mask = tf.cast(mask, output.dtype)
            weight = (
                mask
                if weight is None
                else mask * tf.cast(tf.reshape(weight, [-1, *(weight.shape[1:] or [1])]), mask.dtype)
            )
        for named in map(Named.model_validate, self.metric_settings):
            key = f"{name}_{name_of(named)}" if name else name_of(named)
            if key not in self.metrics:
                with tf.init_scope():
                    self.metrics[key] = make_metric(named, tuple(target.shape[1:]), tuple(output.shape[1:]))
            self.metrics[key].update_state(target, output, sample_weight=weight)

    def loss(self, batch: dict[str, Any], training: bool) -> tuple[Any, ...]:
        if "y" not in batch:
            raise InputError("data.y: the samples have no target. Name it.")
        outputs = self.model(self._inputs(batch), training=training)
        terms = {}
        for name, (target, output) in _paired(
            outputs, batch["y"], getattr(self.model, "output_names", ())
        ).items():
            mask = mask_of(output)
            output = tf.cast(output, tf.float64 if output.dtype == tf.float64 else tf.float32)
            target = align(tf.cast(target, output.dtype), output)
            terms[name] = self._loss_for(name)(target, output, batch.get("weight"), mask)
            if not training:
                self._update_metrics(name, target, output, batch.get("weight"), mask)
        if len(terms) == 1:
            return next(iter(terms.values()))
        # One weight must serve the gradient: the samples', with each output scaled by its values per sample.
        weight = batch.get("weight")
        count = tf.cast(tf.shape(output)[0] if weight is None else tf.reduce_sum(weight), output.dtype)
        total = sum(tf.math.divide_no_nan(own, own_weight) * count for own, own_weight in terms.values())
        return total, count, {f"{name}_loss": pair for name, pair in terms.items()}
