"""Parsing and printing. TensorFlow is imported only by the commands that need it."""
