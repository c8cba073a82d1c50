"""Building Horovod for the installed TensorFlow."""
