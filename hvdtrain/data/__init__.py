"""Which samples make each step, and how they reach it."""
