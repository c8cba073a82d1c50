"""The task, the training step, evaluation and the loop."""
