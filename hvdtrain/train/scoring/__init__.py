"""Passes over a data set that change no weight: evaluation and prediction."""
