"""A step that is the user's `train_step`, run on each rank's share of the batch."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.data.feeding.feed import MicroBatch, StepData
from hvdtrain.errors import RunError
from hvdtrain.fitting.discovery import Findings
from hvdtrain.fitting.exchange import Exchange
from hvdtrain.fitting.input_feed import EpochFeed
from hvdtrain.fitting.tracing import (
    SEED_SPEC,
    Seeds,
    compiled_unless_eager,
    flat_logs,
)
from hvdtrain.fitting.whole_batch import Piece, as_piece_of_batch
from hvdtrain.kernels.layers import faster_layers
from hvdtrain.kernels.library import library
from hvdtrain.kernels.op_replacement import with_faster_ops
from hvdtrain.train.optimizers import rated_optimizers, set_rates
from hvdtrain.train.step.batch_signature import samples_in
from hvdtrain.train.step.forward import sum_dtype
from hvdtrain.train.step.gpu import way_off_gpu
from hvdtrain.train.step.step import Outcome, Stepper, model_seed
from hvdtrain.train.step.sync_batchnorm import SyncBatchNorm
from hvdtrain.train.task import Task
from hvdtrain.train.updaters.fused_adam import fused_adam
from hvdtrain.train.updaters.layout import add_changes, flattened
from hvdtrain.upstream.tensorflow_internals import Compiled


class OwnStep(Stepper):
    """Each application of gradients is averaged by samples, and so is each change of any other variable."""

    feed: EpochFeed

    def __init__(
        self,
        task: Task,
        findings: Findings,
        steered: Sequence[keras.Optimizer],
        feed: EpochFeed,
        cluster: Cluster,
        seed: int,
        sync: SyncBatchNorm | None,
    ) -> None:
        super().__init__(feed)
        self.route += way_off_gpu(cluster)
        self.logs: dict[str, Any] = {}  # What the last step returned, over all ranks.
        self._model = task.model
        self._findings = findings
        self._steered = steered
        self._cluster = cluster
        self._seed = seed
        self._sync = sync
        self._dtype = sum_dtype(task.model)
        self._seeds = Seeds(task, findings.seeds, seed, cluster.rank)
        self._exchange = Exchange(findings, self._dtype, cluster)
        self._assigned = findings.assigned if cluster.size > 1 else []
        self._weight_count = len(task.model.weights)
        self._uses_kernels = library() is not None and not task.model.run_eagerly
        self._functions: dict[Any, Callable[..., Any]] = {}
        self._log_shapes: dict[str, tf.TensorShape] = {}
        usual = self._function_for(feed.signature.usual_key(feed.share.largest_piece))
        self.op_types = usual.op_types() if isinstance(usual, Compiled) else set()

    def _function_for(self, key: Any) -> Callable[..., Any]:
        if key not in self._functions:
            numbers = tf.TensorSpec([3 + len(self._steered)], self._dtype)
            specs = [SEED_SPEC, numbers, *self.feed.signature.specs(key)]
            self._functions[key] = self._traced(specs)
        return self._functions[key]

    def _traced(self, specs: list[tf.TensorSpec]) -> Callable[..., Any]:
        if self._uses_kernels:
            try:
                return compiled_unless_eager(self._step_by_kernels, specs, self._model)
            except LookupError:  # They have no second derivative, which a gradient penalty takes.
                self._uses_kernels = False
        return compiled_unless_eager(self._step, specs, self._model)

    def _step_by_kernels(self, *arguments: tf.Tensor) -> tf.Tensor:
        with faster_layers(self._model):
            return with_faster_ops(self._step(*arguments))

    def __call__(self, number: int, data: StepData, rates: Sequence[float], stop: bool) -> Outcome:
        own = next(data.micro_batches, None)
        # A rank without samples still has to take part in every sum.
        rows, first_slot = own or MicroBatch(self.feed.example(self.feed.share.largest_piece), 0)
        arguments = self.feed.signature.as_arguments(rows)
        function = self._function_for(self.feed.signature.shape_key(arguments))
        numbers = np.array([own is not None, data.samples, stop, *rates], self._dtype.as_numpy_dtype)
        with self._cluster.waiting():
            results = function(model_seed(self._seed, number, first_slot), numbers, *arguments).numpy()
        rate, seconds, stop_votes = results[:3].tolist()
        self.clock.charge("compute")
        self.clock.move(seconds, "compute", "communication")
        self._read_logs(results[3:])
        if self._model.run_eagerly and len(self._model.weights) != self._weight_count:
            raise RunError(
                "train_step has made new weights, which checkpoints would miss. Build the model first."
            )
        return Outcome({}, rate, math.nan, applied=True, stop=stop_votes > 0)

    def _read_logs(self, values: np.ndarray) -> None:
        self.logs = {}
        for name, shape in self._log_shapes.items():
            own, values = np.split(values, [shape.num_elements()])
            self.logs[name] = own.reshape(shape).tolist()

    def _step(self, seed: tf.Tensor, numbers: tf.Tensor, *values: tf.Tensor) -> tf.Tensor:
        counts, whole_samples, stop, *rates = tf.unstack(numbers)
        samples = tf.cast(samples_in(values), self._dtype)
        share = counts * samples / whole_samples
        set_rates(self._steered, rates)
        optimizers = self._findings.optimizers
        rate = rated_optimizers(optimizers[0])[0].learning_rate if optimizers else 0
        rate = tf.cast(rate, self._dtype)
        before = [tf.identity(variable) for variable in self._assigned]

        with self._seeds.from_seed(seed), self._exchange.during_step(counts, share):
            logs = self._call_train_step(values, samples, whole_samples, counts)

        changes = [
            tf.cast(new, self._dtype) - tf.cast(old, self._dtype)
            for new, old in zip(self._assigned, before, strict=True)
        ]
        weighted = tf.math.multiply_no_nan(flattened([*changes, *logs, tf.zeros([0])], self._dtype), share)
        summed = self._exchange.sum_of_all(tf.concat([weighted, [stop]], axis=0))
        changed_size = sum(variable.shape.num_elements() for variable in self._assigned)
        for variable, old in zip(self._assigned, before, strict=True):
            variable.assign(old)
        add_changes(summed[:changed_size], self._assigned)
        seconds = tf.cast(self._exchange.seconds, self._dtype)
        return tf.concat([[rate, seconds, summed[-1]], summed[changed_size:-1]], axis=0)

    def _call_train_step(
        self, values: Sequence[tf.Tensor], samples: tf.Tensor, whole_samples: tf.Tensor, counts: tf.Tensor
    ) -> list[tf.Tensor]:
        def factor_of(divisor: tf.Tensor) -> tf.Tensor:
            return tf.math.divide_no_nan(whole_samples, self._exchange.sum(divisor[None])[0])

        with ExitStack() as patches:
            if self.feed.division.cuts_batches:
                piece = Piece(samples, whole_samples, factor_of, self.feed.data.batch_size)
                patches.enter_context(as_piece_of_batch(piece, self._model))
            if self._sync:
                patches.enter_context(self._sync.during_pass(counts, counts * samples / whole_samples))
            if self._findings.trains_keras_variables_only and not tf.executing_eagerly():
                patches.enter_context(fused_adam(self._findings.optimizers, rounds_as_keras=True))
            logs = flat_logs(self._model.train_step(self.feed.signature.as_batch(values)))
        # Values for each sample differ in number from rank to rank.
        of_metrics = (
            flat_logs(self._model.get_metrics_result()) if any(v.shape.rank for v in logs.values()) else {}
        )
        for name, value in logs.items():
            if name not in of_metrics:
                logs[name] = tf.reduce_mean(tf.cast(value, self._dtype))
        self._log_shapes = {name: value.shape for name, value in logs.items()}
        return list(logs.values())
