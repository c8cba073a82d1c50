"""Horovod on Keras 3. Each check compares 3 ranks with one big batch in plain Keras."""

import functools
import os
import sys
from contextlib import contextmanager
from pathlib import Path

import horovod.keras as hvd_keras
import horovod.tensorflow as hvd_tf
import horovod.tensorflow.keras as hvd
import keras
import numpy as np
import pytest
import tensorflow as tf
from common import (
    BATCH,
    RANKS,
    STEPS,
    WORDS,
    X,
    Y,
    assert_like,
    assert_same_on_all_ranks,
    batches,
    dense,
    embedding,
    fit,
    fit_share,
    fit_whole,
    flat,
    loss_of,
    own,
    run_checks,
    set_weights,
)
from keras.optimizers import SGD, Adam, AdamW, LossScaleOptimizer
from tensorflow.python.eager import context

PAIR = hvd.ProcessSet([0, 2])
hvd.init(process_sets=[PAIR])
RANK = hvd.rank()
FOLDER = Path(sys.argv[1])


@functools.cache
def plain_sgd():
    return fit_whole(dense(), SGD(0.1))


def like_plain_sgd(rate=0.1, tolerance=2e-5, passes=1, **options):
    model = fit_share(dense(), hvd.DistributedOptimizer(SGD(rate), **options), passes=passes)
    assert_like(model, plain_sgd, tolerance)
    return model


def loop(model, step, x=X):
    for batch in batches(x):
        step(*batch)
    return model


@contextmanager
def policy(name):
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy("float32")


def graph_operations(run):
    """The operations that TensorFlow ends up running, after its optimizations."""
    with context.collect_graphs(optimized=True) as graphs:
        run()
    nodes = [node for graph in graphs for node in graph.node]
    nodes += [node for graph in graphs for function in graph.library.function for node in function.node_def]
    return [node.op for node in nodes]


def check_fit_from_different_weights_with_clipping_and_averaged_metrics():
    callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(1), hvd.callbacks.MetricAverageCallback()]
    optimizer = hvd.DistributedOptimizer(Adam(0.05, global_clipnorm=0.5))
    model = fit_share(dense(RANK), optimizer, callbacks=callbacks, epochs=2, validation_data=(own(X), own(Y)))
    whole = fit_whole(dense(1), Adam(0.05, global_clipnorm=0.5), epochs=2, validation_data=(X, Y))
    assert_like(model, lambda: whole)
    for name in ("loss", "val_loss"):
        np.testing.assert_allclose(model.history.history[name], whole.history.history[name], rtol=1e-5)


def check_the_optimizer_keeps_what_its_config_omits():
    class Halving(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.1 * 0.5 ** tf.cast(step, "float32")

    def optimizer():
        made = AdamW(Halving(), weight_decay=0.5)
        made.exclude_from_weight_decay(var_names=["bias"])
        return made

    given = optimizer()
    model = fit_share(dense(), hvd_keras.DistributedOptimizer(given), compiled={"steps_per_execution": 2})
    assert_like(model, lambda: fit_whole(dense(), optimizer()))
    assert type(given) is AdamW and not given.built


def check_sum_through_horovod_tensorflow():
    model = fit_share(dense(), hvd_tf.DistributedOptimizer(SGD(0.1 / RANKS), op=hvd.Sum))
    assert_like(model, plain_sgd)


def check_summed_backward_passes():
    model = like_plain_sgd(0.1 / 2, passes=2, backward_passes_per_step=2)
    assert int(model.optimizer.iterations) == 2 * STEPS


def check_averaged_backward_passes_with_adam_and_sparse_gradients():
    options = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
    model = fit_share(embedding(), hvd_keras.DistributedOptimizer(Adam(0.05), **options), WORDS, passes=2)
    assert_like(model, lambda: densely_trained_embedding(Adam(0.05)))


def densely_trained_embedding(optimizer):
    model = embedding()
    for x, y in zip(np.split(WORDS, STEPS), np.split(Y, STEPS), strict=True):
        with tf.GradientTape() as tape:
            loss = loss_of(model, x, y)
        gradients = map(tf.convert_to_tensor, tape.gradient(loss, model.trainable_weights))
        optimizer.apply(list(gradients), model.trainable_weights)
    return model


def check_sparse_gradients():
    model = fit_share(embedding(), hvd.DistributedOptimizer(SGD(0.1), gradient_predivide_factor=2.0), WORDS)
    assert_like(model, lambda: fit_whole(embedding(), SGD(0.1), WORDS))


def check_sparse_as_dense():
    model = fit_share(embedding(), hvd.DistributedOptimizer(Adam(0.05), sparse_as_dense=True), WORDS)
    assert_like(model, lambda: densely_trained_embedding(Adam(0.05)))


def check_compression():
    model = like_plain_sgd(compression=hvd.Compression.fp16, tolerance=1e-3)
    assert np.abs(flat(model.weights) - flat(plain_sgd().weights)).max() > 2e-6


def check_predivide_factor_keeps_a_compressed_sum_finite():
    variable = keras.Variable([0.0])
    options = {"compression": hvd.Compression.fp16, "gradient_predivide_factor": 4.0}
    hvd.DistributedOptimizer(SGD(1.0), **options).apply([tf.constant([2.0**15])], [variable])
    np.testing.assert_allclose(variable.numpy(), [-(2.0**15)], rtol=1e-3)


def check_a_number_of_groups():
    assert graph_operations(lambda: like_plain_sgd(groups=2)).count("HorovodGroupedAllreduce") == 2


def check_groups_of_variables_that_share_a_name():
    model = dense()
    optimizer = hvd.DistributedOptimizer(SGD(0.1), groups=[[layer.kernel for layer in model.layers]])
    operations = graph_operations(lambda: fit_share(model, optimizer))
    assert_like(model, plain_sgd)
    assert (operations.count("HorovodGroupedAllreduce"), operations.count("HorovodAllreduce")) == (1, 2)


def check_a_process_set():
    model = fit_share(dense(), hvd.DistributedOptimizer(SGD(0.1), process_set=PAIR))
    members = [0, 2] if PAIR.included() else [1]
    rows = np.isin(np.arange(len(X)) % RANKS, members)
    whole = fit(dense(), SGD(0.1), X[rows], Y[rows], BATCH // RANKS * len(members))
    np.testing.assert_allclose(flat(model.weights), flat(whole.weights), atol=2e-5)
    assert "HOROVOD_CYCLE_TIME" not in os.environ


def check_local_layers():
    model = dense()
    optimizer = hvd.PartialDistributedOptimizer(SGD(0.1, momentum=0.9), local_layers=model.layers[0])
    model.layers[0].set_weights(dense(RANK).layers[0].get_weights())
    keep = hvd.callbacks.BroadcastGlobalVariablesCallback(0, local_variables=model.layers[0].weights)
    fit_share(model, optimizer, callbacks=[keep])

    # One model with a first layer for each rank, and the mean of their losses.
    firsts, last = [dense(rank).layers[0] for rank in range(RANKS)], dense().layers[1]
    inputs = keras.Input((RANKS, 5))
    outputs = keras.ops.stack([last(first(inputs[:, rank])) for rank, first in enumerate(firsts)], axis=1)
    whole = keras.Model(inputs, outputs)
    fit(whole, SGD(0.1, momentum=0.9), X.reshape(-1, RANKS, 5), Y.reshape(-1, RANKS, 2), BATCH // RANKS)
    np.testing.assert_allclose(flat(model.weights), flat(firsts[RANK].weights + last.weights), atol=2e-5)


def overflowing_targets():
    """Only rank 1 overflows, in the second big batch."""
    y = Y.copy()
    y[BATCH + 1] = 1e30
    return y


def check_mixed_precision_with_an_overflow_on_one_rank():
    with policy("mixed_float16"):
        y = overflowing_targets() / 100
        model = fit_share(dense(), hvd.DistributedOptimizer(SGD(0.1)), y=y)
        assert_like(model, lambda: fit_whole(dense(), SGD(0.1), y=y), 2e-3)
    assert_same_on_all_ranks(model.optimizer.variables)
    assert 0 < int(model.optimizer.iterations) < STEPS


def check_a_wrapped_loss_scale_with_backward_passes():
    def optimizer():
        return LossScaleOptimizer(Adam(0.05), initial_scale=2.0**40)

    options = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
    y = overflowing_targets()
    model = fit_share(dense(), hvd.DistributedOptimizer(optimizer(), **options), y=y, passes=2)
    assert_like(model, lambda: fit_whole(dense(), optimizer(), y=y))
    assert float(model.optimizer.dynamic_scale) == 2.0**39


def check_an_overflow_in_a_local_variable_stops_all_ranks():
    shared, local = keras.Variable(0.0), keras.Variable(0.0)
    optimizer = hvd.DistributedOptimizer(LossScaleOptimizer(SGD(1.0), initial_scale=8.0))
    optimizer.register_local_var(local)
    optimizer.apply([tf.constant(8.0), tf.constant(np.inf if RANK == 2 else 8.0)], [shared, local])
    assert flat([shared, local, optimizer.dynamic_scale]).tolist() == [0, 0, 4]


def check_jit_compile():
    model, optimizer = dense(), hvd.DistributedOptimizer(Adam(0.05))
    operations = graph_operations(lambda: fit_share(model, optimizer, compiled={"jit_compile": True}))
    assert_like(model, lambda: fit_whole(dense(), Adam(0.05)))
    assert {"_XlaRun", "XlaLaunch"} & set(operations) and model.jit_compile


def check_jit_compile_with_loss_scale_passes_and_sync_batch_norm():
    def normalized(layer):
        return dense(middle=[layer(momentum=0.5)])

    optimizer = hvd.DistributedOptimizer(
        LossScaleOptimizer(SGD(0.1)), backward_passes_per_step=2, average_aggregated_gradients=True
    )
    model = fit_share(normalized(hvd_tf.SyncBatchNormalization), optimizer, compiled={"jit_compile": True})
    accumulating = SGD(0.1, gradient_accumulation_steps=2)
    assert_like(model, lambda: fit_whole(normalized(keras.layers.BatchNormalization), accumulating))


def check_a_train_step_with_a_distributed_tape_where_keras_chooses_xla():
    class OwnStep(keras.Sequential):
        def _resolve_auto_jit_compile(self):  # As on a GPU.
            return True

        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = loss_of(self, *data)
            gradients = hvd_tf.DistributedGradientTape(tape).gradient(loss, self.trainable_weights)
            self.optimizer.apply(gradients, self.trainable_weights)
            return {"loss": loss}

    model = fit_share(OwnStep([keras.Input((5,)), *dense().layers]), SGD(0.1))
    assert_like(model, plain_sgd)
    assert model.jit_compile


def check_eager_fit():
    model = fit_share(dense(), hvd.DistributedOptimizer(SGD(0.1)), compiled={"run_eagerly": True})
    assert_like(model, plain_sgd)


def check_a_loop_with_a_distributed_optimizer():
    model, optimizer = dense(), hvd.DistributedOptimizer(SGD(0.1))

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = loss_of(model, x, y)
        gradients = tape.gradient(loss, model.trainable_weights)
        optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))

    assert_like(loop(model, step), plain_sgd)


def check_a_loop_with_a_distributed_tape_and_a_broadcast():
    model, optimizer = dense(RANK), SGD(0.1)

    @tf.function
    def step(x, y):
        with hvd_tf.DistributedGradientTape(tf.GradientTape()) as tape:
            loss = loss_of(model, x, y)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    tf.function(lambda: hvd_tf.broadcast_variables(model.variables + optimizer.variables, root_rank=0))()
    assert_like(loop(model, step), plain_sgd)


def check_a_tape_and_an_optimizer_together_sum_once():
    def trained(change):
        model, optimizer = dense(), hvd.DistributedOptimizer(SGD(0.1 / RANKS), op=hvd.Sum)

        def step(x, y):
            with tf.GradientTape() as tape:
                loss = loss_of(model, x, y)
            tape = hvd_tf.DistributedGradientTape(tape, op=hvd.Sum)
            optimizer.apply(change(tape.gradient(loss, model.trainable_weights)), model.trainable_weights)

        return loop(model, step)

    assert_like(trained(list), plain_sgd)
    with pytest.warns(UserWarning, match="Use only one of the two"):
        model = trained(lambda gradients: tf.clip_by_global_norm(gradients, 1e6)[0])
    assert_like(model, plain_sgd)


def check_accumulated_passes_of_which_only_the_last_had_a_distributed_tape():
    weight = keras.Variable(0.0)
    optimizer = hvd.DistributedOptimizer(SGD(1.0), backward_passes_per_step=2)
    for wrap in (lambda tape: tape, hvd_tf.DistributedGradientTape):
        with tf.GradientTape() as tape:
            loss = (RANK + 1.0) * weight
        optimizer.apply(wrap(tape).gradient(loss, [weight]), [weight])
    np.testing.assert_allclose(weight.numpy(), -2 * np.mean(np.arange(RANKS) + 1))


def check_a_tape_with_local_unused_and_nested_sources():
    local, unused = keras.layers.Dense(1), keras.Variable(1.0)
    local.build((1, 1))
    shared = keras.Variable(1.0, dtype="bfloat16")
    with tf.GradientTape() as tape:
        loss = (RANK + 1.0) * (tf.cast(shared, "float32") + tf.reduce_sum(local.bias))
    tape = hvd_tf.PartialDistributedGradientTape(tape, local_layers=local)
    found = tape.gradient(loss, {"shared": shared, "rest": [local.bias, unused]})
    assert float(found["shared"]) == 2 and found["rest"][1] is None
    np.testing.assert_allclose(found["rest"][0], [(RANK + 1) / RANKS])


def check_collectives_on_keras_variables():
    variable = keras.Variable(np.full(3, RANK + 1.0, "float32"))

    def collectives():
        return [
            hvd_tf.allreduce(variable, compression=hvd.Compression.fp16),
            hvd_tf.grouped_allreduce([variable, variable], op=hvd_tf.Max)[1],
            hvd_tf.allgather(variable),
            hvd_tf.broadcast(tensor=variable, root_rank=2),
            hvd_tf.alltoall(variable),
            hvd_tf.reducescatter(variable, op=hvd.Sum),
        ]

    expected = [[2] * 3, [3] * 3, [1, 1, 1, 2, 2, 2, 3, 3, 3], [3] * 3, [1, 2, 3], [6]]
    for results in (collectives(), tf.function(collectives)()):
        assert [result.numpy().tolist() for result in results] == expected
    assert hvd_keras.allreduce(variable, op=hvd.Sum).numpy().tolist() == [6] * 3
    halves = [keras.Variable([RANK + 0.5], dtype=dtype, name="same") for dtype in ("bfloat16", "float32")]
    hvd_tf.broadcast_variables(halves, root_rank=1, inplace=True)
    assert flat([half.numpy() for half in halves]).tolist() == [1.5, 1.5]


def check_join_works_more_than_once():
    for _ in range(2):
        sums = [float(hvd_tf.allreduce(tf.constant(1.0), op=hvd.Sum)) for _ in range(RANK + 1)]
        hvd_tf.join()
        assert sums == [3, 2, 1][: RANK + 1]


def check_sync_batch_norm_with_uneven_batches_a_mask_and_a_large_mean():
    x = 1000 + X[:8].reshape(8, 5, 1) * [1.0, 2.0]
    rows = [slice(0, 1), slice(1, 8), slice(8, 8)][RANK]
    for mask in (None, X[8:16] > -0.5):
        synced, whole = hvd_tf.SyncBatchNormalization(), keras.layers.BatchNormalization(dtype="float64")
        outputs = synced(x[rows], training=True, mask=None if mask is None else mask[rows])
        np.testing.assert_allclose(outputs, whole(x, training=True, mask=mask)[rows], atol=2e-3)
        np.testing.assert_allclose(flat(synced.weights), flat(whole.weights), rtol=1e-5)


def check_a_saved_model_loads_plainly_and_resumes_from_one_rank():
    def model_with(layer, seed=0):
        return dense(seed, middle=[layer()])

    path = FOLDER / "model.keras"
    model = fit_share(model_with(hvd_tf.SyncBatchNormalization), hvd.DistributedOptimizer(Adam(0.05)))
    if RANK == 0:
        model.save(path)
        model = hvd.load_model(path)
    else:
        model = model_with(hvd_tf.SyncBatchNormalization, RANK)
        model.compile(hvd.DistributedOptimizer(Adam(0.05)), "mse")
    fit_share(model, None, callbacks=[hvd_keras.callbacks.BroadcastGlobalVariablesCallback(0)])
    assert_like(model, lambda: fit_whole(model_with(keras.layers.BatchNormalization), Adam(0.05), epochs=2))
    plain = keras.saving.load_model(path).optimizer
    assert type(plain) is Adam and int(plain.iterations) == STEPS


def check_load_model_with_a_custom_optimizer_under_a_loss_scale():
    class Own(SGD):
        pass

    path = FOLDER / f"custom{RANK}.keras"
    fit_share(dense(), hvd.DistributedOptimizer(LossScaleOptimizer(Own(0.1, momentum=0.9)))).save(path)
    model = fit_share(hvd_keras.load_model(path, custom_optimizers=[Own]), None)
    assert_like(model, lambda: fit_whole(dense(), SGD(0.1, momentum=0.9), epochs=2))


def check_load_model_from_an_h5_file():
    model, path = dense(), FOLDER / f"model{RANK}.h5"
    model.compile(hvd.DistributedOptimizer(Adam(0.05)), keras.losses.MeanSquaredError())
    fit_share(model, None).save(path)
    assert_like(fit_share(hvd.load_model(path), None), lambda: fit_whole(dense(), Adam(0.05), epochs=2))


def check_the_broadcast_of_an_unbuilt_model_leaves_the_seeds_alone():
    layers = [keras.layers.Dense(4), keras.layers.Dropout(0.5, seed=RANK), keras.layers.Dense(2)]
    callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0)]
    model = fit_share(keras.Sequential(layers), hvd.DistributedOptimizer(Adam(0.05)), callbacks=callbacks)
    assert_same_on_all_ranks(model.weights + model.optimizer.variables)
    assert int(layers[1].seed_generator.state[0]) == RANK


def check_warm_up_and_schedule_with_momentum_correction():
    callbacks = [
        hvd.callbacks.LearningRateWarmupCallback(0.09, warmup_epochs=2),
        hvd.callbacks.LearningRateScheduleCallback(0.04, multiplier=0.5, start_epoch=2),
    ]
    model = fit_share(
        dense(), hvd.DistributedOptimizer(SGD(0.09, momentum=0.9)), callbacks=callbacks, epochs=4
    )

    def by_the_paper():
        """The velocity sums plain gradients, and the rate multiplies it."""
        rates = [*np.linspace(0.03, 0.09, 2 * STEPS + 1)[1:], *[0.04] * STEPS, *[0.02] * STEPS]
        whole, velocities = dense(), [0, 0, 0, 0]
        for step, rate in enumerate(rates):
            rows = slice(step % STEPS * BATCH, (step % STEPS + 1) * BATCH)
            with tf.GradientTape() as tape:
                loss = loss_of(whole, X[rows], Y[rows])
            for index, gradient in enumerate(tape.gradient(loss, whole.weights)):
                velocities[index] = 0.9 * velocities[index] + gradient
                whole.weights[index].assign_sub(rate * velocities[index])
        return whole

    assert_like(model, by_the_paper)
    np.testing.assert_allclose(model.history.history["lr"], [0.06, 0.09, 0.04, 0.02], rtol=1e-6)


def check_metrics_that_only_some_ranks_have():
    logs = {"loss": float(RANK), "note": "text"} | ({"val_loss": 7.0} if RANK == 0 else {})
    hvd.callbacks.MetricAverageCallback().on_epoch_end(0, logs)
    assert logs == {"loss": 1.0, "note": "text"} | ({"val_loss": 7.0} if RANK == 0 else {})


def check_best_model_checkpoint():
    best, model = hvd.callbacks.BestModelCheckpoint(monitor="loss"), dense()
    with pytest.raises(ValueError, match="nowhere to save"):
        best.on_train_begin()
    best.filepath = str(FOLDER / f"best{RANK}.keras")
    best.set_model(model)
    for epoch, loss in enumerate([2.0, 1.0, 3.0]):
        set_weights(model, epoch)
        best.on_epoch_end(epoch, {"loss": loss})
    np.testing.assert_array_equal(
        flat(keras.saving.load_model(best.filepath).weights), flat(dense(1).weights)
    )


def check_elastic_states_sync_commit_and_restore():
    model, optimizer, extra = dense(RANK), Adam(), keras.Variable(float(RANK))
    states = [hvd.elastic.KerasState(model, optimizer, batch=RANK), hvd_tf.elastic.TensorFlowState([extra])]
    for state in states:
        state.sync()
    optimizer.apply([tf.ones_like(weight) for weight in model.weights], model.weights)
    extra.assign(5)
    for state in states:
        state.restore()
    assert_like(model, dense, 0)
    assert states[0].batch == 0 and float(extra) == 0 and not flat(optimizer.variables[2:]).any()


def check_what_cannot_work_says_so():
    variable = keras.Variable(1.0)
    optimizer = hvd.DistributedOptimizer(SGD())
    with pytest.raises(NotImplementedError, match="jit_compile"):
        tf.function(lambda: optimizer.apply([tf.constant(1.0)], [variable]), jit_compile=True)()
    with pytest.raises(ValueError, match="gradient_accumulation_steps"):
        hvd.DistributedOptimizer(SGD(gradient_accumulation_steps=2), backward_passes_per_step=2)
    with pytest.raises(ValueError, match="backward_passes_per_step"):
        hvd.DistributedOptimizer(SGD(), backward_passes_per_step=0)
    with pytest.raises(ValueError, match=r"needs op=hvd\.Average"):
        hvd.DistributedOptimizer(SGD(), op=hvd.Sum, gradient_predivide_factor=2.0)
    with pytest.raises(TypeError, match="optimizer object"):
        hvd.DistributedOptimizer("adam")
    with pytest.raises(ValueError, match="Build the model first"):
        hvd.PartialDistributedOptimizer(SGD(), local_layers=[keras.layers.Dense(1)])
    with pytest.raises(ValueError, match="follows a schedule"):
        scheduled = SGD(keras.optimizers.schedules.CosineDecay(0.1, 10))
        fit_share(dense(), scheduled, callbacks=[hvd.callbacks.LearningRateWarmupCallback(0.1)])


run_checks(globals())
