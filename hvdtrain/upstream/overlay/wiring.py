"""Puts this package's parts in the place of Horovod's.

Each of Horovod's three front ends calls `extend` on its last line. Imports are inside the functions, since
a part needs the front end that it extends.
"""

import importlib
import sys
from typing import Any

_COLLECTIVES = (
    "allreduce", "grouped_allreduce", "allgather", "grouped_allgather", "broadcast", "alltoall",
    "reducescatter", "grouped_reducescatter",
)  # fmt: skip


def _replace(module: Any, **parts: Any) -> None:
    for name, part in parts.items():
        part.__doc__ = part.__doc__ or getattr(module, name).__doc__
        setattr(module, name, part)


def _extend_tensorflow(hvd: Any) -> None:
    import keras

    from . import collectives, elastic, keras2, loss_scale, speed, xla
    from .keras2_advice import advise_on_uncaught_errors
    from .session_hook import BroadcastGlobalVariablesHook
    from .sync_batch_norm import SyncBatchNormalization
    from .tape import DistributedGradientTape
    from .tensorflow_api import DistributedOptimizer
    from .versions import IS_KERAS_2

    advise_on_uncaught_errors()
    for name in _COLLECTIVES:
        setattr(hvd, name, collectives.accepting_keras_variables(getattr(hvd, name)))
    _replace(
        hvd,
        init=speed.init,
        join=collectives.join,
        broadcast_=collectives.broadcast_,
        broadcast_variables=collectives.broadcast_variables,
        BroadcastGlobalVariablesHook=BroadcastGlobalVariablesHook,
        DistributedGradientTape=DistributedGradientTape,
        DistributedOptimizer=DistributedOptimizer,
    )
    _replace(hvd.elastic, run=elastic.run, TensorFlowState=elastic.TensorFlowState)
    _replace(hvd.functions, broadcast_variables=collectives.broadcast_variables)
    if IS_KERAS_2:
        keras2.combine_before_the_overflow_check()
    elif keras.backend.backend() == "tensorflow":
        _replace(hvd, SyncBatchNormalization=SyncBatchNormalization)
        _replace(hvd.sync_batch_norm, SyncBatchNormalization=SyncBatchNormalization)
        _replace(hvd.elastic, TensorFlowKerasState=elastic.KerasState)
        loss_scale.combine_before_the_overflow_check()
        xla.compile_around_collectives()


def _extend_tensorflow_keras(hvd: Any) -> None:
    import horovod._keras
    import tensorflow as tf

    from . import callbacks, collectives, elastic, elastic_callbacks, keras_api, rates
    from .versions import IS_KERAS_2

    # Horovod imports Keras 3's backend whichever Keras is in use.
    hvd.K = hvd.callbacks.K = tf.keras.backend
    horovod._keras.create_distributed_optimizer = keras_api.create_distributed_optimizer
    for name in ("allreduce", "allgather", "broadcast", "reducescatter"):
        setattr(hvd, name, collectives.accepting_keras_variables(getattr(hvd, name)))
    _replace(
        hvd,
        load_model=keras_api.load_model,
        PartialDistributedOptimizer=keras_api.PartialDistributedOptimizer,
    )
    _replace(
        hvd.callbacks,
        LearningRateScheduleCallback=rates.LearningRateScheduleCallback,
        LearningRateWarmupCallback=rates.LearningRateWarmupCallback,
    )
    if not IS_KERAS_2:
        _replace(
            hvd.callbacks,
            BroadcastGlobalVariablesCallback=callbacks.BroadcastGlobalVariablesCallback,
            MetricAverageCallback=callbacks.MetricAverageCallback,
            BestModelCheckpoint=callbacks.BestModelCheckpoint,
        )
        _replace(
            hvd.elastic,
            KerasState=elastic.KerasState,
            UpdateBatchStateCallback=elastic_callbacks.UpdateBatchStateCallback,
            UpdateEpochStateCallback=elastic_callbacks.UpdateEpochStateCallback,
        )


def _extend_keras(hvd: Any) -> None:
    """Gives `horovod.keras` what `horovod.tensorflow.keras` offers, since Keras 3 serves both."""
    from .keras_api import with_all_options

    full = importlib.import_module("horovod.tensorflow.keras")
    hvd.K = full.K
    for name in ("DistributedOptimizer", "PartialDistributedOptimizer"):
        setattr(hvd, name, with_all_options(getattr(hvd, name), getattr(full, name)))
    shared = ("allreduce", "allgather", "broadcast", "reducescatter", "load_model")
    for name in (*shared, "ProcessSet", "add_process_set", "remove_process_set"):
        setattr(hvd, name, getattr(full, name))
    for name in full.elastic.__all__:
        setattr(hvd.elastic, name, getattr(full.elastic, name))
    for name in dir(full.callbacks):
        if name.endswith("Callback"):
            setattr(hvd.callbacks, name, getattr(full.callbacks, name))
    hvd.callbacks.BestModelCheckpoint = full.callbacks.BestModelCheckpoint


_FRONT_ENDS = {
    "horovod.tensorflow": _extend_tensorflow,
    "horovod.tensorflow.keras": _extend_tensorflow_keras,
    "horovod.keras": _extend_keras,
}


def extend(front_end: str) -> None:
    _FRONT_ENDS[front_end](sys.modules[front_end])
