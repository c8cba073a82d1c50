"""Reduce and apply. An updater owns what travels between the ranks, and how it becomes new weights."""
