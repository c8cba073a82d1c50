"""Building Horovod and the kernels for the installed TensorFlow."""
