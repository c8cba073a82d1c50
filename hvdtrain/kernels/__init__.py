"""Compiled CPU kernels for stock layers and for Adam. Without them, TensorFlow's own do the same work."""
