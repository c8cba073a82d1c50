"""The task of an ordinary Keras model, with its losses and metrics."""
