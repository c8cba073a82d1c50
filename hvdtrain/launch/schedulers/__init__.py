"""Batch scripts, their submission and the decision to requeue."""
