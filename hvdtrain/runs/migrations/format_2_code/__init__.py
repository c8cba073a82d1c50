"""Format 2 kept a run's objects as a graph of source text and values. This makes them again."""
