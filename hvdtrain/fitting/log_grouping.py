"""Noticing the logs of a fit that depend on how a batch is cut."""

import warnings
from collections import Counter
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.fitting.batch import BatchLayout, samples_of
from hvdtrain.fitting.discovery import Findings, overrides
from hvdtrain.fitting.tracing import flat_logs
from hvdtrain.fitting.whole_batch import Piece, as_piece_of_batch
from hvdtrain.runs.checkpoints.variables import Variables
from hvdtrain.tasks.supervised.losses import ACROSS_SAMPLES
from hvdtrain.train.step.grouping import PIECES, TRIAL_SAMPLES, WHOLE, Grouping, differ
from hvdtrain.train.step.pass_scope import PassScope
from hvdtrain.train.task import Task
from hvdtrain.upstream.keras_internals import all_layers, compile_arguments
from hvdtrain.upstream.patching import wrapped_in_subclasses
from hvdtrain.upstream.tensorflow_internals import as_tensor


def _is_stock(part: Any) -> bool:
    name = part if isinstance(part, str) else getattr(part, "__name__", type(part).__name__)
    if name.lower().replace("_", "") in ACROSS_SAMPLES or isinstance(part, keras.layers.Lambda):
        return False
    return part is None or isinstance(part, str | float | int) or part.__module__.startswith("keras.")


def _may_look_across_samples(model: keras.Model, findings: Findings) -> bool:
    """And can be tried: code that runs in Python may be recording what it sees."""
    if model.run_eagerly or any("PyFunc" in op or "Print" in op for op in findings.op_types):
        return False
    layers = all_layers(model)
    has_activity_penalty = any(layer.activity_regularizer for layer in layers)
    return has_activity_penalty or not all(
        map(_is_stock, [*layers, *tf.nest.flatten(compile_arguments(model))])
    )


class _Trial:
    """The step on a few samples, without an update, and without randomness where there is a `test_step`."""

    def __init__(self, task: Task, layout: BatchLayout) -> None:
        self._task = task
        self._layout = layout
        model = task.model
        has_no_test_step = overrides(model, "train_step") and not overrides(model, "test_step")
        self._step = model.train_step if has_no_test_step else model.test_step
        self._metrics = model.metrics_variables

    def _piece(
        self, group: slice, seed: int, totals: Counter[int], divisors: Counter[int]
    ) -> tuple[Any, Any]:
        """Its logs, and what it adds to the metrics. It adds its divisors to `divisors`."""
        rows = self._layout.rows(self._layout.cut(self._layout.example, range(group.start, group.stop)))
        count = 0

        def factor_of(divisor: tf.Tensor) -> tf.Tensor:
            nonlocal count
            count += 1
            divisors[count] += float(divisor)  # type: ignore[assignment]
            return tf.constant(TRIAL_SAMPLES / (totals[count] or 1), tf.float32)

        piece = Piece(
            tf.constant(float(group.stop - group.start)), tf.constant(float(TRIAL_SAMPLES)), factor_of, 0
        )
        with (
            wrapped_in_subclasses(keras.Optimizer, "apply", lambda *arguments, **keywords: None),
            PassScope(self._task, tf.constant([seed, 0], tf.int64), self._metrics) as scope,
            as_piece_of_batch(piece, self._task.model),
        ):
            logs = flat_logs(self._step(self._layout.as_batch([as_tensor(array) for array in rows.values()])))
            return logs, [np.asarray(scope.get_current_value(variable)) for variable in self._metrics]

    def logs(self, groups: Grouping, seed: int = 0) -> dict[str, Any]:
        totals: Counter[int] = Counter()
        pieces = [self._piece(group, seed, Counter(), totals) for group in groups]
        if totals:
            pieces = [self._piece(group, seed, totals, Counter()) for group in groups]
        sizes = [group.stop - group.start for group in groups]
        logs = {
            name: np.average([np.mean(own[name]) for own, _ in pieces], weights=sizes)
            for name in pieces[0][0]
        }
        states = [sum(values) for values in zip(*(state for _, state in pieces), strict=True)]
        with keras.StatelessScope(list(zip(self._metrics, states, strict=True))):
            results = flat_logs(self._task.model.get_metrics_result())
        return logs | {name: np.asarray(value) for name, value in results.items() if name in logs}


def warn_of_scores_across_samples(
    task: Task, layout: BatchLayout, findings: Findings, variables: Variables
) -> None:
    model = task.model
    if samples_of(layout.example) < TRIAL_SAMPLES or not _may_look_across_samples(model, findings):
        return
    trial = _Trial(task, layout)
    try:
        with variables.unchanged():
            whole, in_pieces = trial.logs(WHOLE), trial.logs(PIECES)
            tolerance = 5e-2 if model.compute_dtype in ("float16", "bfloat16") else 1e-3
            names = [name for name in whole if differ(whole[name], in_pieces[name], tolerance)]
            if names and differ(whole, trial.logs(WHOLE, seed=1), 0):
                return  # A pass that is random proves nothing.
    except Exception:  # Users' code need not run eagerly, or on so few samples.
        return
    if names:
        warnings.warn(
            f"In training, {', '.join(names)} depends on which samples share a pass, and so on the number of "
            "ranks: it looks across the batch, as a contrastive loss, BatchNorm or a maximum does. A loss is "
            "taken for each rank's share and averaged, and the state of a metric is added up. Validation "
            "gives Keras's values.",
            stacklevel=1,
        )
