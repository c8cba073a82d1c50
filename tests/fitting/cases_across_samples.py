"""Cases for `fit` in which the samples of a batch see each other."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from tests.fitting.fit_cases import arrays, case, classifier


@case
def batchnorm_with_more_ranks_than_samples():
    x, y = arrays(9)
    model = classifier(keras.optimizers.SGD(0.02), between=[layers.BatchNormalization(epsilon=0.1)])
    return model, {"x": x, "y": y, "batch_size": 2, "validation_data": arrays(5, 1)}


@case
def a_u_net_with_batchnorm_and_dice():
    images = keras.Input((8, 8, 2))
    down = layers.ReLU()(
        layers.BatchNormalization()(layers.Conv2D(4, 3, padding="same", use_bias=False)(images))
    )
    middle = layers.Conv2D(4, 3, padding="same", dilation_rate=2)(layers.MaxPooling2D()(down))
    up = layers.Conv2DTranspose(4, 2, 2)(layers.SpatialDropout2D(0.2)(middle))
    model = keras.Model(images, layers.Conv2D(1, 1, activation="sigmoid")(layers.Concatenate()([down, up])))
    model.compile(
        keras.optimizers.SGD(0.5), keras.losses.Dice(), metrics=[keras.metrics.BinaryIoU(name="iou")]
    )
    rng = np.random.default_rng(0)
    x = rng.standard_normal((14, 8, 8, 2))
    y = (x[..., :1] > rng.uniform(-2, 2, (14, 1, 1, 1))).astype("float32")
    return model, {"x": x, "y": y, "batch_size": 4, "shuffle": True, "validation_split": 0.25, "stop_at": 4}


class Contrasting(keras.Model):
    """InfoNCE against a queue of earlier samples, and Barlow Twins, on two noisy views."""

    def __init__(self):
        super().__init__()
        parts = [layers.GaussianNoise(0.2), layers.Dense(6, "tanh"), layers.Dropout(0.2), layers.Dense(4)]
        self.encoder = keras.Sequential([keras.Input((5,)), *parts])
        self.queue = self.add_weight(shape=(10, 4), initializer="zeros", trainable=False)
        self.seen = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def train_step(self, x):
        with tf.GradientTape() as tape:
            one, other = (self.encoder(x, training=True) for _ in range(2))
            logits = one @ tf.transpose(tf.concat([other, self.queue], 0))
            labels = tf.range(tf.shape(x)[0])
            matching = tf.reduce_sum(keras.losses.sparse_categorical_crossentropy(labels, logits, True))
            centered = [
                (view - ops.mean(view, 0)) / ops.sqrt(ops.var(view, 0) + 0.1) for view in (one, other)
            ]
            correlation = tf.matmul(*centered, transpose_a=True) / ops.cast(tf.shape(x)[0], "float32")
            loss = matching + tf.reduce_sum((correlation - tf.eye(4)) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.queue.assign(tf.concat([other, self.queue], 0)[:10])
        self.seen.assign_add(tf.reduce_sum(tf.ones_like(x[:, 0])) / 100)
        return {"matching": matching, "seen": self.seen, "first": logits[:, 0]}


@case
def contrastive_losses_with_a_queue_and_a_counter():
    model = Contrasting()
    model.compile(keras.optimizers.SGD(0.01))
    return model, {"x": arrays()[0], "batch_size": 7, "shuffle": True}


@case
def a_layer_that_mixes_and_a_loss_that_sorts():
    class Mixing(layers.Layer):
        def call(self, hidden, training=False):
            order = tf.random.shuffle(tf.range(tf.shape(hidden)[0]))
            return 0.7 * hidden + 0.3 * tf.gather(hidden, order) if training else hidden

    def hardest_half(labels, outputs):
        losses = keras.losses.sparse_categorical_crossentropy(labels, outputs)
        return tf.reduce_mean(tf.sort(losses)[tf.shape(losses)[0] // 2 :])

    def spread(labels, outputs):
        return tf.ensure_shape(tf.numpy_function(np.ptp, [outputs], tf.float32), [])

    x, y = arrays()
    model = classifier(between=[Mixing()], loss=hardest_half, metrics=[spread])
    return model, {"x": x, "y": y, "batch_size": 7, "validation_data": arrays(20, 1)}


@case
def a_gradient_penalty():
    class Critic(keras.Sequential):
        def train_step(self, real):
            fake = keras.random.normal(tf.shape(real))
            with tf.GradientTape() as tape:
                between = real + tf.random.uniform([tf.shape(real)[0], 1]) * (fake - real)
                with tf.GradientTape() as inner:
                    inner.watch(between)
                    scores = self(between, training=True)
                penalty = tf.reduce_mean((tf.norm(inner.gradient(scores, between), axis=1) - 1) ** 2)
                loss = (
                    tf.reduce_mean(self(fake, training=True)) - tf.reduce_mean(self(real) ** 2) / 9 + penalty
                )
            self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
            for weight in self.trainable_weights:
                weight.assign(tf.clip_by_value(weight, -0.9, 0.9))
            return {"loss": loss}

    parts = [layers.Dense(6, use_bias=False), layers.BatchNormalization(), layers.Activation("tanh")]
    model = Critic([keras.Input((5,)), *parts, layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.02))
    return model, {"x": arrays(28)[0], "batch_size": 7}
