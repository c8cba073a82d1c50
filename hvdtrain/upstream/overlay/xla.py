"""Makes Horovod work with `compile(jit_compile=True)`, which is also what Keras chooses on a GPU.

XLA cannot compile Horovod's operations. So a step that may hold some is not compiled as one program, and XLA
compiles only the stretches between them.
"""

from collections.abc import Callable
from typing import Any

import horovod.tensorflow as hvd
import keras
import tensorflow as tf

from . import internals
from .optimizer import Distributed, without_loss_scale
from .sync_batch_norm import SyncBatchNormalization


def _may_communicate(model: keras.Model) -> bool:
    optimizer = without_loss_scale(getattr(model, "optimizer", None))
    optimizers = [optimizer, *getattr(optimizer, "optimizers", [])]
    return (
        any(isinstance(member, Distributed) for member in optimizers)
        or type(model).train_step is not keras.Model.train_step
        or type(model).test_step is not keras.Model.test_step
        or any(isinstance(layer, SyncBatchNormalization) for layer in internals.all_layers(model))
    )


def _make_function(
    model: keras.Model, step: internals.Step, as_keras_does: Callable[[internals.Step], Any]
) -> Any:
    if model.run_eagerly or not (hvd.is_initialized() and model.jit_compile and _may_communicate(model)):
        return as_keras_does(step)

    def step_in_stretches(data: Any) -> Any:
        with tf.xla.experimental.jit_scope():
            return step(data)

    model.jit_compile = False
    try:
        return as_keras_does(step_in_stretches)
    finally:
        model.jit_compile = True


def compile_around_collectives() -> None:
    internals.intercept_steps(_make_function)
