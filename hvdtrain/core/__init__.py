"""Config, progress, schedules and the run folder. No TensorFlow."""
