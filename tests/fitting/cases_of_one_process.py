"""Cases for `fit` that reach into the process which runs the script: its Python, tables and variables."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tests.fitting.fit_cases import arrays, case, classifier


@case
def callbacks_that_assign():
    strength = tf.Variable(0.0, trainable=False)

    class Changing(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            kernel = self.model.weights[0]
            kernel.value.scatter_nd_add([[batch, 0]], [0.1])
            self.model.optimizer.variables[2].assign_add(tf.ones_like(kernel) / 100)

        def on_test_batch_begin(self, batch, logs=None):
            tf.function(lambda: strength.assign_add(0.05))()

    x, y = arrays()
    model = classifier(between=[layers.Lambda(lambda hidden: hidden * (1 + strength))])
    arguments = {"validation_data": arrays(10, 1), "callbacks": [Changing()], "shared_update": True}
    return model, {"x": x, "y": y, "batch_size": 7, **arguments}


@case
def python_that_assigns_and_sets_the_rate():
    class Median(keras.metrics.Mean):
        def update_state(self, y, outputs, sample_weight=None):
            def in_python(values):
                super(Median, self).update_state(np.median(values))

            tf.py_function(in_python, [outputs], [])

    class Halving(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            rate = tf.numpy_function(lambda own: np.float32(0.2 / 2 ** (own // 4)), [step], tf.float32, False)
            return tf.ensure_shape(rate, [])

        def get_config(self):
            return {}

    x, y = arrays()
    model = classifier(keras.optimizers.SGD(Halving()), metrics=[Median(name="median")])
    return model, {"x": x, "y": y, "batch_size": 7, "validation_data": arrays(10, 1)}


@case
def tables_constants_and_a_plain_variable():
    class Looking(layers.Layer):
        def __init__(self):
            super().__init__()
            self.scales = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 1.0)
            self.shifts = tf.Variable(np.arange(6, dtype="float32") / 6, trainable=False)
            self.mixing = tf.constant(np.random.default_rng(0).random((200, 6), "float32"))

        def call(self, hidden):
            ids = tf.argmax(hidden, 1)
            scales = tf.ensure_shape(self.scales.lookup(ids), ids.shape) + tf.gather(self.shifts, ids)
            return hidden * scales[:, None] + tf.gather(self.mixing, ids)

    def fill(epoch, logs):
        looking.scales.insert(tf.range(6, dtype=tf.int64), tf.range(6.0) / (4 + epoch))

    x, y = arrays()
    looking, callbacks = Looking(), [keras.callbacks.LambdaCallback(on_epoch_begin=fill)]
    return classifier(between=[looking]), {"x": x, "y": y, "batch_size": 7, "callbacks": callbacks}


@case
def a_branch_that_calls_python_and_counts():
    class Counting(keras.Sequential):
        def train_step(self, data):
            def count():
                median = tf.ensure_shape(tf.numpy_function(np.median, [data[0]], tf.float32), [])
                self.weights[1].assign_add(tf.fill([6], median))

            tf.cond(self.optimizer.iterations % 2 == 0, count, lambda: None)
            return super().train_step(data)

    x, y = arrays()
    return classifier(kind=Counting), {"x": x, "y": y, "batch_size": 7}
