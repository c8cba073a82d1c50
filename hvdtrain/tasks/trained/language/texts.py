"""Gives plain texts to the preprocessor of a keras-hub task."""

from typing import Any

import keras
import tensorflow as tf

from hvdtrain.tasks.supervised.model_inputs import preprocessed


def as_samples(model: keras.Model, texts: tf.Tensor) -> Any:
    """Returns the texts as the model's preprocessor takes them. Gemma 3's wants a prompt and a response."""
    if any(kind.__name__ == "Gemma3CausalLMPreprocessor" for kind in type(model.preprocessor).__mro__):
        return {"prompts": texts, "responses": tf.fill(tf.shape(texts), "")}
    return texts


def preprocessed_texts(model: keras.Model, texts: tf.Tensor) -> Any:
    """Returns the model's inputs for these texts."""
    return preprocessed(model, as_samples(model, texts))
