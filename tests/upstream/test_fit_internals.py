"""The contracts of the private Keras and TensorFlow calls that `fit` relies on."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from hvdtrain.upstream import keras_internals, tensorflow_internals
from hvdtrain.upstream.patching import wrapped
from hvdtrain.upstream.tensorflow_internals import Compiled

pytestmark = pytest.mark.usefixtures("tensorflow")


def test_a_trace_lists_its_variables_in_the_order_of_use_and_those_that_it_writes():
    read, written, in_a_branch = (tf.Variable(1.0) for _ in range(3))

    def step():
        written.assign(2)
        tf.cond(read > 0, lambda: in_a_branch.assign_add(1), lambda: tf.constant(0.0))

    traced = Compiled(step, [])
    assert list(map(id, traced.variables())) == list(map(id, [written, read, in_a_branch]))
    assert list(map(id, traced.written_variables())) == list(map(id, [written, in_a_branch]))


def test_loops_and_tapes_are_noticed():
    found = []

    def look(value):
        found.append((tensorflow_internals.is_in_loop(), tensorflow_internals.is_under_tape()))
        return value

    def step(values):
        look(values)
        with tf.GradientTape():
            look(values)
        tf.map_fn(look, values)
        tf.vectorized_map(look, values)

    Compiled(step, [tf.TensorSpec([2])])
    assert found[:3] == [(False, False), (False, True), (True, False)]
    assert all(is_in_loop for is_in_loop, _ in found[2:])


def test_a_copy_of_a_tf_function_is_traced_again_and_keeps_autograph():
    traces = []

    @tf.function
    def sign(value):
        traces.append(1)
        return 1 if value > 0 else -1

    assert isinstance(sign, tensorflow_internals.TracedFunction)
    assert sign(tf.constant(2)) == tensorflow_internals.untraced_copy(sign)(tf.constant(2)) == 1
    assert len(traces) == 2


def test_tf_random_makes_its_ops_through_one_module_and_its_seed_can_be_read():
    with wrapped(tensorflow_internals.stateful_random_ops, "random_uniform", lambda *_, **__: tf.ones(1)):
        assert tf.random.uniform([1], 0, 7) == 7
    keras.utils.set_random_seed(5)
    assert tensorflow_internals.global_seed() == 5
    source = tensorflow_internals.source_of_op_seeds()
    state, first = source.getstate(), tf.random.normal(())
    keras.utils.set_random_seed(5)
    assert tf.random.normal(()) == first != tf.random.normal(())
    assert source is not tensorflow_internals.source_of_op_seeds() and source.getstate() != state


def test_the_forward_half_of_a_step_is_keras_s():
    inputs = keras.Input((2,))
    model = keras.Model(inputs, [keras.layers.Dense(1, name=name)(inputs) for name in "ab"])
    model.compile("sgd", ["mse", "mae"], loss_weights=[1.0, 2.0], metrics=[["mae"], []])
    data = (tf.ones((3, 2)), (tf.zeros((3, 1)), tf.ones((3, 1))))
    expected = {name: float(value) for name, value in model.test_step(data).items()}
    model.reset_metrics()
    assert float(keras_internals.tracked_loss(model, data, False, 3)) == pytest.approx(expected["loss"])
    assert {name: float(value) for name, value in model.get_metrics_result().items()} == expected
    assert [metric.name for metric in keras_internals.output_loss_trackers(model)] == ["a_loss", "b_loss"]
    assert [metric.name for metric in keras_internals.compiled_metrics(model)] == ["mae"]
    assert keras_internals.compile_arguments(model)["loss_weights"] == [1, 2]
    assert keras.Sequential.fit is keras_internals.class_with_fit().fit


def test_losses_are_reduced_in_two_places():
    model = keras.Sequential([keras.layers.ActivityRegularization(l2=1)])
    model.compile(loss="mse")
    with (
        wrapped(*keras_internals.loss_reduction(), lambda *_, **__: tf.constant(10.0)),
        wrapped(*keras_internals.added_loss_reduction(), lambda *_: tf.constant(5.0)),
    ):
        assert keras_internals.tracked_loss(model, (tf.ones((1, 1)),) * 2, True, 1) == 15
    weights = keras_internals.masked_weights(tf.constant([2.0, 3.0]), tf.constant([True, False]), "float32")
    assert np.array_equal(weights, [2, 0])


def test_variables_show_what_they_are_for():
    weight, optimizer = keras.Variable(1.0), keras.optimizers.SGD()
    optimizer.build([weight])
    assert keras_internals.weights_of(optimizer)[0] is weight
    variables = [weight, keras.random.SeedGenerator().state, keras.metrics.Sum().total]
    stored = list(map(keras_internals.stored, variables))
    assert list(map(keras_internals.is_seed_variable, stored)) == [False, True, False]
    assert list(map(keras_internals.is_metric_variable, stored)) == [False, False, True]
