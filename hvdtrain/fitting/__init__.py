"""The front end for scripts and `fit`, which makes a Job of Keras's arguments, data and `train_step`."""
