"""The contracts of the private Keras and TensorFlow calls that `fit` relies on."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from hvdtrain.upstream import keras_internals, tensorflow_internals
from hvdtrain.upstream.tensorflow_internals import Compiled

pytestmark = pytest.mark.usefixtures("tensorflow")


def test_a_trace_lists_its_variables_in_the_order_of_use():
    read, written, in_a_branch = (tf.Variable(1.0) for _ in range(3))

    def step():
        written.assign(2)
        tf.cond(read > 0, lambda: in_a_branch.assign_add(1), lambda: tf.constant(0.0))

    traced = Compiled(step, [])
    assert list(map(id, traced.variables())) == list(map(id, [written, read, in_a_branch]))


def test_loops_and_branches_are_noticed():
    found = []

    def look(value):
        found.append(tensorflow_internals.is_in_control_flow())
        return value

    def step(values):
        tf.function(look)(look(values))
        tf.map_fn(look, values)
        tf.cond(values[0] > 0, lambda: tf.function(look)(values), lambda: values)

    Compiled(step, [tf.TensorSpec([2])])
    assert found == [False, False, True, True]


def test_a_variable_that_is_made_outside_the_trace_spares_a_second_one():
    made = []

    def step():
        with tf.variable_creator_scope(
            lambda _, **given: tensorflow_internals.variable_outside_trace(**given)
        ):
            made.append(tf.Variable(lambda: tf.ones([])))
        return made[0] + 1

    assert Compiled(step, [])() == 2 and len(made) == 1


def test_a_gradient_through_an_op_is_noticed():
    x = tf.Variable(1.0)
    with tensorflow_internals.differentiations_of("Tanh") as found, tf.GradientTape(persistent=True) as tape:
        tape.gradient(tf.sin(x), x)
        assert not found
        tape.gradient(tf.tanh(x), x)
    assert len(found) == 1


def test_a_copy_of_a_tf_function_is_traced_again_and_keeps_autograph():
    traces = []

    @tf.function
    def sign(value):
        traces.append(1)
        return 1 if value > 0 else -1

    assert isinstance(sign, tensorflow_internals.TracedFunction)
    assert sign(tf.constant(2)) == tensorflow_internals.untraced_copy(sign)(tf.constant(2)) == 1
    assert len(traces) == 2


def test_the_seed_of_tf_random_can_be_read():
    keras.utils.set_random_seed(5)
    assert tensorflow_internals.global_seed() == 5
    source = tensorflow_internals.source_of_op_seeds()
    state, first = source.getstate(), tf.random.normal(())
    keras.utils.set_random_seed(5)
    assert tf.random.normal(()) == first != tf.random.normal(())
    assert source is not tensorflow_internals.source_of_op_seeds() and source.getstate() != state


def test_what_compile_was_given_and_has_put_off():
    inputs = keras.Input((2,))
    model = keras.Model(inputs, [keras.layers.Dense(1, name=name)(inputs) for name in "ab"])
    model.compile("sgd", ["mse", "mae"], loss_weights=[1.0, 2.0], metrics=[["mae"], []])
    keras_internals.build_loss_and_metrics(model, (tf.ones((3, 2)), (tf.zeros((3, 1)), tf.ones((3, 1)))))
    assert len(model.metrics_variables) == 8 and not np.any(model.metrics_variables)
    assert [metric.name for metric in keras_internals.compiled_metrics(model)] == ["mae"]
    assert keras_internals.compile_arguments(model)["loss_weights"] == [1, 2]
    assert keras.Sequential.fit is keras_internals.class_with_fit().fit


def test_added_losses_are_kept_over_several_calls_and_reads_are_seen():
    model = keras.Sequential(
        [keras.layers.Dense(1, use_bias=False), keras.layers.ActivityRegularization(l2=1)]
    )
    model(tf.ones((1, 1)))
    read = []
    with keras_internals.added_losses(model) as added, keras_internals.reads_watched(read.append):
        model(model(tf.ones((1, 1))))
        assert len(model.losses) == 2
    assert len(added) == 2 and not model.losses and set(map(id, read)) == {id(model.weights[0])}


def test_variables_show_what_they_are_for():
    weight, optimizer = keras.Variable(1.0), keras.optimizers.SGD()
    optimizer.build([weight])
    assert keras_internals.weights_of(optimizer)[0] is weight
    variables = [weight, keras.random.SeedGenerator().state, keras.metrics.Sum().total]
    stored = list(map(keras_internals.stored, variables))
    assert list(map(keras_internals.is_seed_variable, stored)) == [False, True, False]
    assert list(map(keras_internals.is_metric_variable, stored)) == [False, False, True]
