"""The task of an ordinary Keras model: outputs for x, compared with y."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.data.preparing.preparation import Scale
from hvdtrain.errors import InputError
from hvdtrain.formats.selection import nest
from hvdtrain.formats.source import Field
from hvdtrain.tasks.objective import LossInParts, LossPart, is_fixed_by_shapes
from hvdtrain.tasks.supervised.class_weights import weights_of
from hvdtrain.tasks.supervised.heads import (
    LONE,
    Head,
    by_name,
    loss_for,
    metrics_for,
    outputs_named_in,
    targets_by_name,
)
from hvdtrain.tasks.supervised.losses import match_rank
from hvdtrain.tasks.supervised.masks import like_targets, marking_each_value, spread_over
from hvdtrain.tasks.supervised.model_inputs import ModelInputs
from hvdtrain.train.task import Task
from hvdtrain.upstream.keras_internals import child_layers


class Supervised(Task):
    """The task that compares a model's outputs for x with y.

    With several outputs the loss is the sum of their means. `loss` and `metrics` may go by output.
    """

    weighted_metrics = True  # If so, the samples' weights count in the metrics too.
    loss_weights: Mapping[str, float] | Sequence[float] | None = None
    class_weights: Mapping[int, float] | None = None
    # They go by key, and bring the metrics to the targets' units.
    target_scales: Mapping[str, Scale | None] | None = None
    weight_index: tuple[Any, ...] = (...,)  # It lines a field of weights up with the target.
    roll_out: Callable[..., dict[str, Any]] | None = None

    def __init__(
        self, model: keras.Model | None = None, loss: Any = None, metrics: Sequence[Any] = ()
    ) -> None:
        super().__init__(model)
        self.loss_setting = loss
        self.metric_settings = metrics

    def build(self, fields: Mapping[str, Field]) -> None:
        specs = nest({key: tf.TensorSpec((1, *field.shape), field.dtype) for key, field in fields.items()})
        if "x" not in specs:
            raise InputError(
                f'data: a Keras model needs "x" and "y", but samples hold {", ".join(fields)}. Set data.x '
                "and data.y."
            )
        self.model_inputs = ModelInputs(self.model, specs["x"])
        self._heads: dict[str, Head] = {}
        self._output_names: list[str] = []
        self._unused_losses: list[str] = []

    def predict(self, batch: dict[str, Any]) -> Any:
        return self.model(self.model_inputs(batch["x"]), training=False)

    def _outputs(self, x: Any, training: bool) -> dict[str, Any]:
        return by_name(self.model(x, training=training), getattr(self.model, "output_names", ()))

    def loss(self, batch: dict[str, Any], training: bool) -> tuple[Any, ...]:
        if "y" not in batch:
            raise InputError("data.y: the samples have no target. Name it.")
        x, y, weight = self.model_inputs.with_targets(batch["x"], batch["y"], batch.get("weight"))
        if self.roll_out:
            outputs = self.roll_out(lambda own: self._outputs(self.model_inputs(own), training), batch)
        else:
            outputs = self._outputs(x, training)
        targets = targets_by_name(y, list(outputs))
        if not self._heads:
            self._make_heads(targets, outputs, training)
        if weight is not None and len(self.weight_index) > 1:
            weight = spread_over(weight[self.weight_index], next(iter(targets.values())))
        if training and self.class_weights:
            weight = self._with_class_weights(weight, targets, outputs)
        present = targets_by_name(like_targets(y, batch.get("present", {})), list(outputs))
        present = {name: marking_each_value(own, targets[name], weight) for name, own in present.items()}
        parts = {
            name: head.loss(targets[name], outputs[name], weight, present[name])
            for name, head in self._heads.items()
        }
        if not training:
            metric_weight = weight if self.weighted_metrics else None
            scales = targets_by_name(like_targets(y, self.target_scales or {}), list(outputs))
            updated: dict[str, keras.Metric] = {}
            for name, head in self._heads.items():
                updated |= head.update_metrics(
                    targets[name],
                    outputs[name],
                    metric_weight,
                    [*updated.values()],
                    present[name],
                    scales[name],
                )
            self.metrics.update(updated)
        return _combined(parts, self._factors(), tf.shape(next(iter(targets.values())))[0], weight)

    def _with_class_weights(self, weight: Any, targets: dict[str, Any], outputs: dict[str, Any]) -> tf.Tensor:
        assert self.class_weights is not None
        if len(targets) > 1:
            raise InputError("class_weight needs a model with one target. Use data.weight instead.")
        ((name, labels),) = targets.items()
        by_class = weights_of(labels, outputs[name], self.class_weights)
        return by_class if weight is None else by_class * match_rank(tf.cast(weight, tf.float32), by_class)

    def _factors(self) -> dict[str, float]:
        """Returns the factor of each output's loss, from `loss_weights`."""
        names, given = list(self._heads), self.loss_weights
        if given is None:
            return {}
        if not isinstance(given, Mapping):
            if len(given) != len(names):
                raise InputError(
                    f"loss_weights: there are {len(given)}, for {len(names)} outputs with a target."
                )
            return dict(zip(names, given, strict=True))
        known = list(getattr(self.model, "output_names", ())) if names == [LONE] else names
        if unknown := given.keys() - set(known):
            raise InputError(
                f'loss_weights: "{min(unknown)}" is no output with a target. There are: {", ".join(known)}.'
            )
        return {name: given.get(alias, 1.0) for name, alias in zip(names, known, strict=False)}

    def _make_heads(self, targets: dict[str, Any], outputs: dict[str, Any], training: bool) -> None:
        if self.model.compiled:
            warnings.warn(
                "The model is compiled, but its optimizer, loss and metrics are not used: those of the run's "
                "settings are. hvdtrain.fit uses the model's.",
                stacklevel=2,
            )
        self._output_names = list(outputs)
        known: set[str] = set()
        for name, target in targets.items():
            # A lone output is logged without a name, but settings may use its layer's.
            aliases = [name, *getattr(self.model, "output_names", ())] if name == LONE else [name]
            known.update(aliases)
            loss = loss_for(self.loss_setting, aliases)
            metrics = metrics_for(self.metric_settings, aliases)
            self._heads[name] = Head(name, loss, metrics, target, outputs[name], self._activation_of(name))
        for key, setting in (("loss", self.loss_setting), ("metrics", self.metric_settings)):
            if unknown := outputs_named_in(setting) - known:
                text = (
                    f'{key}: "{min(unknown)}" is no output with a target in data.y, so this is not used. '
                    f"Those that have one: {', '.join(sorted(known - {LONE})) or 'the only output'}."
                )
                if key == "loss" and training:
                    self._unused_losses.append(f"{text} Give it a target, or remove its loss.")
                else:
                    warnings.warn(text, stacklevel=2)
        # Layers may keep and update metrics themselves. Only those that a pass updates are logged.
        for layer in child_layers(self.model):
            self.metrics.update({metric.name: metric for metric in layer.metrics})
        own = [value for value in vars(self.model).values() if isinstance(value, keras.Metric)]
        self.metrics.update({metric.name: metric for metric in own if metric.name != "loss"})

    def _activation_of(self, output: str) -> Any:
        layers = (
            self.model.layers[-1:]
            if output == LONE
            else [layer for layer in self.model.layers if layer.name == output]
        )
        return getattr(layers[0], "activation", None) if layers else None

    def faults_with(self, batch: dict[str, Any]) -> list[str]:
        """Returns what would give a wrong result for a batch of NumPy arrays, though no op would fail."""
        if not has_plain_loss(self):
            return []
        of_losses = [fault for head in self._heads.values() for fault in sorted(head.faults)]
        return [*self._unused_losses, *of_losses, *self.model_inputs.lossy_casts(batch["x"])]

    def first_bad_sample(self, batch: dict[str, Any]) -> tuple[int, str] | None:
        if not has_plain_loss(self):  # A subclass may change the batch before it comes here.
            return None
        fault = self.model_inputs.first_bad_sample(batch["x"])
        if "y" in batch and self._heads:
            present = targets_by_name(like_targets(batch["y"], batch.get("present", {})), self._output_names)
            for name, labels in targets_by_name(batch["y"], self._output_names).items():
                weight = batch["weight"][self.weight_index] if "weight" in batch else None
                fault = fault or self._heads[name].first_bad_sample(labels, present[name], weight)
        return fault


def has_plain_loss(task: Task) -> bool:
    """Returns whether the task is a `Supervised` whose `loss` no subclass has replaced."""
    return isinstance(task, Supervised) and type(task).loss is Supervised.loss


def _combined(
    parts: dict[str, LossPart], factors: dict[str, float], samples: tf.Tensor, weight: tf.Tensor | None
) -> tuple[Any, ...]:
    # The terms are logged without their factors.
    terms = {f"{name}_loss": (part.total, part.weight) for name, part in parts.items()}
    parts = parts | {name: parts[name]._replace(total=parts[name].total * factors[name]) for name in factors}
    if len(parts) == 1:
        (part,) = parts.values()
        if not part.is_sum:
            return part.total, part.weight
        return LossInParts.of((part.total * tf.cast(samples, part.total.dtype), samples), [part])
    # The total is the sum of the outputs' means, times the samples' weight.
    dtype = next(iter(parts.values())).total.dtype
    count = tf.cast(samples if weight is None else tf.reduce_sum(weight), dtype)
    total = 0
    for part in parts.values():
        value = part.total if part.is_sum else tf.math.divide_no_nan(part.total, tf.cast(part.weight, dtype))
        total += value * count
    result = (total, count, terms)
    if all(is_fixed_by_shapes(part.weight) and not part.is_sum for part in parts.values()):
        return result
    return LossInParts.of(result, list(parts.values()))
