import keras

import hvdtrain


def build(width=6):
    hidden = [keras.layers.Dense(width, "tanh"), keras.layers.Dropout(0.2), keras.layers.BatchNormalization()]
    return keras.Sequential([keras.Input((3,)), *hidden, keras.layers.Dense(2, name="head")])


class Counting(hvdtrain.Hook):
    def after_step(self, run):
        self.state["steps"] = self.state.get("steps", 0) + 1
        run.log({"counted": self.state["steps"]})
