"""The front end for configs, the built-in tasks, and the use of a trained run."""
