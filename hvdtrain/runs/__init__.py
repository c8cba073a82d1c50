"""The run folder and its records. No TensorFlow."""
