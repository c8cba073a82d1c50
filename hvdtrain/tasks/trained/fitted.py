"""The task of a model that `fit` has trained, for predicting and exporting."""

from typing import Any

import keras
import tensorflow as tf

from hvdtrain.tasks.supervised.model_inputs import has_preprocessor, preprocessed
from hvdtrain.train.task import Task


def _spec(text: str) -> tf.TensorSpec:
    dtype, *sizes = text.split()
    return tf.TensorSpec([None, *map(int, sizes)], dtype)


def _as_tuples(nest: Any) -> Any:
    if isinstance(nest, dict):
        return {key: _as_tuples(item) for key, item in nest.items()}
    return tuple(map(_as_tuples, nest)) if isinstance(nest, list) else nest


class Fitted(Task):
    """The task of a model that `fit` has trained.

    `x` is the fit's first input, as nested texts of a dtype and a sample's sizes, or None.
    """

    def __init__(self, model: keras.Model, x: Any) -> None:
        super().__init__(model)
        self.specs = x and tf.nest.map_structure(_spec, _as_tuples(x))

    def outputs_for(self, x: Any) -> Any:
        """Returns the outputs for x, as the model's own `predict` gives them."""
        if has_preprocessor(self.model):
            x = preprocessed(self.model, x)
        return self.model.predict_step((x,))

    def predict(self, batch: dict[str, Any]) -> Any:
        x = batch["x"]
        specs = tf.nest.flatten(self.specs)
        if self.specs and not has_preprocessor(self.model) and len(specs) == len(tf.nest.flatten(x)):
            # Files may store the numbers otherwise than the script's arrays did.
            cast = [
                tf.cast(values, spec.dtype) if spec.dtype.is_floating else values
                for values, spec in zip(tf.nest.flatten(x), specs, strict=True)
            ]
            x = tf.nest.pack_sequence_as(x, cast)
        return self.outputs_for(x)
