import json
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(11)
with np.load(Path(__file__).with_name("points.npz")) as points:
    x, y = points["x"], points["y"]


class TwoSpeeds(keras.Model):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.body = keras.layers.Dense(6, "tanh", name="body")
        self.head = keras.layers.Dense(1, name="head")
        self.error = keras.metrics.Mean(name="loss")

    @property
    def metrics(self):
        return [self.error]

    def compile(self, body_optimizer, head_optimizer):
        super().compile()
        self.body_optimizer = body_optimizer
        self.head_optimizer = head_optimizer

    def call(self, x):
        return self.head(self.body(x))

    def train_step(self, data):
        x, y = data
        for layer, optimizer in ((self.body, self.body_optimizer), (self.head, self.head_optimizer)):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self(x) - y) ** 2)
            optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)
        self.error.update_state(loss)
        return {"loss": self.error.result()}

    def test_step(self, data):
        x, y = data
        self.error.update_state(tf.reduce_mean((self(x) - y) ** 2))
        return {"loss": self.error.result()}


model = TwoSpeeds()
model(x[:1])
model.compile(keras.optimizers.Adam(0.02), keras.optimizers.RMSprop(0.01))
result = model.fit(x, y, batch_size=8, epochs=3, shuffle=False, verbose=0).history
Path(__file__).with_name("own_step.json").write_text(json.dumps(result))
