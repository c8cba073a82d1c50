"""The settings of a run: their keys, the YAML file, and the code that they name. No TensorFlow."""
