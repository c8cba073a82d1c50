"""Keras's `fit`, with its arguments, data and `train_step`, adapted to the Trainer."""
