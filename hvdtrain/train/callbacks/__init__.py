"""Keras's callbacks in a run: on every rank, with global logs, one decision, and their files written once."""
