"""Horovod on Keras 2, through tf_keras. Each check compares 3 ranks with one big batch."""

import os
import sys
from pathlib import Path

import horovod.keras as hvd
import horovod.tensorflow as hvd_tf
import keras as keras_3
import numpy as np
import pytest
import tensorflow as tf
from common import (
    X,
    Y,
    assert_like,
    batches,
    dense,
    fit_share,
    fit_whole,
    loss_of,
    own,
    run_checks,
)
from tensorflow import keras

hvd.init()
RANK = hvd.rank()
SGD, Adam = keras.optimizers.SGD, keras.optimizers.Adam


def check_this_is_keras_2_with_the_speed_settings():
    assert keras.Model.__module__.startswith("tf_keras")
    assert {"HOROVOD_WAKE_ON_ENQUEUE", "OMPI_MCA_mpi_yield_when_idle"} <= set(os.environ)


def check_fit_with_sync_batch_norm_and_averaged_metrics():
    model = dense(middle=[hvd_tf.SyncBatchNormalization()])
    callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0), hvd.callbacks.MetricAverageCallback()]
    fit_share(
        model, hvd.DistributedOptimizer(SGD(0.1)), callbacks=callbacks, validation_data=(own(X), own(Y))
    )
    whole = fit_whole(dense(middle=[keras.layers.BatchNormalization()]), SGD(0.1), validation_data=(X, Y))
    assert_like(model, lambda: whole)
    np.testing.assert_allclose(
        model.history.history["val_loss"], whole.history.history["val_loss"], rtol=1e-5
    )


def check_backward_passes():
    options = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
    model = fit_share(dense(), hvd.DistributedOptimizer(SGD(0.1), **options), passes=2)
    assert_like(model, lambda: fit_whole(dense(), SGD(0.1)))


def loop(model, optimizer, y=Y):
    scale = getattr(optimizer, "get_scaled_loss", tf.identity)
    unscale = getattr(optimizer, "get_unscaled_gradients", list)
    for batch in batches(X, y):
        with tf.GradientTape() as tape:
            loss = scale(loss_of(model, *batch))
        optimizer.apply_gradients(
            zip(unscale(tape.gradient(loss, model.weights)), model.weights, strict=True)
        )
    return model


def check_a_loop_with_a_plain_tape():
    optimizer = hvd.DistributedOptimizer(SGD(0.1 / 3), op=hvd.Sum)
    assert_like(loop(dense(), optimizer), lambda: fit_whole(dense(), SGD(0.1)))


def check_a_loss_scale_with_an_overflow_on_one_rank():
    def scaled(optimizer):
        return keras.mixed_precision.LossScaleOptimizer(optimizer, initial_scale=2.0**40)

    y = Y.copy()
    y[13] = 1e30
    whole = fit_whole(dense(), scaled(SGD(0.1)), y=y)
    assert_like(fit_share(dense(), scaled(hvd.DistributedOptimizer(SGD(0.1))), y=y), lambda: whole)
    assert_like(loop(dense(), scaled(hvd.DistributedOptimizer(SGD(0.1 / 3), op=hvd.Sum)), y), lambda: whole)


def check_warm_up_corrects_new_and_legacy_optimizers_alike():
    def warmed_up(optimizer):
        callbacks = [hvd.callbacks.LearningRateWarmupCallback(0.09, warmup_epochs=1)]
        return fit_share(dense(), hvd.DistributedOptimizer(optimizer), callbacks=callbacks)

    legacy = warmed_up(keras.optimizers.legacy.SGD(0.09, momentum=0.9))
    assert_like(warmed_up(SGD(0.09, momentum=0.9)), lambda: legacy)


def check_load_model():
    path = Path(sys.argv[1], f"model{RANK}.h5")
    fit_share(dense(), hvd.DistributedOptimizer(Adam(0.05))).save(path)
    model = fit_share(hvd.load_model(path), None)
    assert_like(model, lambda: fit_whole(dense(), Adam(0.05), epochs=2))


def check_a_session_with_the_broadcast_hook():
    v1 = tf.compat.v1
    with tf.Graph().as_default():
        weight = v1.get_variable("weight", initializer=RANK + 1.0)
        optimizer = hvd_tf.DistributedOptimizer(v1.train.GradientDescentOptimizer(1.0))
        step = optimizer.minimize(RANK * tf.square(weight))
        with v1.train.MonitoredTrainingSession(hooks=[hvd_tf.BroadcastGlobalVariablesHook(0)]) as session:
            session.run(step)
            assert session.run(weight) == 1 - np.mean([0, 2, 4])


def check_a_keras_3_optimizer_is_refused():
    with pytest.raises(TypeError, match="TF_USE_LEGACY_KERAS"):
        hvd.DistributedOptimizer(keras_3.optimizers.SGD())


run_checks(globals())
