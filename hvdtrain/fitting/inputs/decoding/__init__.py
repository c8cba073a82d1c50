"""A `tf.data` pipeline in two parts: a cheap head that one rank reads, and costly maps that any can run."""
