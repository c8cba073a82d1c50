"""A config's model that has its own `train_step`, `test_step`, `compute_loss` or `compute_metrics`.

It is trained by those, as `fit` would train it. The run's settings take the place of `compile`'s arguments.
"""

from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.config.settings import Named
from hvdtrain.errors import InputError
from hvdtrain.tasks.supervised.stock import look_up
from hvdtrain.tasks.supervised.supervised import Supervised, has_plain_loss
from hvdtrain.train.step.batch_signature import BatchSignature
from hvdtrain.train.step.keras_steps import KERAS_LOOP, keras_train_step, overridden_methods
from hvdtrain.train.step.marks import Marks
from hvdtrain.train.step.step import Results
from hvdtrain.train.task import Task


def follows_keras_loop(task: Task) -> bool:
    """Returns whether the model's own methods train it, which they never do if the task has its own loss."""
    return has_plain_loss(task) and bool(overridden_methods(task.model, *KERAS_LOOP))


def _for_compile(setting: Any, module: Any, key: str) -> Any:
    if isinstance(setting, list | tuple):
        return [_for_compile(entry, module, key) for entry in setting]
    named = Named.model_validate(setting)
    if named.name is None:
        return {output: _for_compile(own, module, key) for output, own in named.arguments.items()}
    is_word = isinstance(named.name, str) and named.name.isidentifier() and not named.arguments
    return named.name if is_word and named.name.islower() else look_up(module, named, key)


class KerasLoop:
    def __init__(self, task: Task) -> None:
        assert isinstance(task, Supervised)
        self._task = task
        if task.class_weights:
            raise InputError("class_weight: the model has a step of its own. Give it data.weight instead.")

    def compile(self, optimizer: keras.Optimizer | None) -> None:
        """Compiles the model with the optimizer, and with the loss and the metrics of the settings.

        A model that is compiled already keeps its loss and its metrics, unless the settings give some.
        """
        task, model = self._task, self._task.model
        if model.compiled and not (task.loss_setting or task.metric_settings):
            model.optimizer = optimizer
            return
        metrics = _for_compile(list(task.metric_settings), keras.metrics, "metrics") or None
        if metrics and len(metrics) == 1 and isinstance(metrics[0], dict):
            (metrics,) = metrics
        keras.Model.compile(
            model,
            optimizer,
            task.loss_setting and _for_compile(task.loss_setting, keras.losses, "loss"),
            task.loss_weights,
            **{"weighted_metrics" if task.weighted_metrics else "metrics": metrics},
            jit_compile=False,
        )

    def signature(self, of_fields: BatchSignature) -> BatchSignature:
        """Returns a signature whose batches are as Keras gives them to a step."""
        if not self._task.model.compiled:
            self.compile(None)

        return replace(
            of_fields, as_batch=lambda arguments: self.as_keras_batch(of_fields.as_batch(arguments))
        )

    def as_keras_batch(self, batch: dict[str, Any]) -> Any:
        if "y" not in batch:
            return self._task.model_inputs(batch["x"])
        parts = self._task.model_inputs.with_targets(batch["x"], batch["y"], batch.get("weight"))
        return keras.utils.pack_x_y_sample_weight(*parts)

    def __call__(self, batch: Any, loss_scale: tf.Tensor, marks: Marks) -> Results:
        """Runs the model's `train_step`, and returns each log as a sum and a weight.

        The metrics start anew in each step, since the run averages what the steps log.
        """
        model = self._task.model
        model.reset_metrics()
        logs = keras_train_step(model, batch, loss_scale, marks).logs
        names = sorted(logs, key=lambda name: name != "loss")
        samples = tf.cast(marks.samples, tf.float32)
        pairs = [
            tf.stack([tf.reduce_mean(tf.cast(logs[name], tf.float32)) * samples, samples]) for name in names
        ]
        return Results(dict.fromkeys(names, ()), tf.stack(pairs) if pairs else tf.zeros([0, 2]), {})
