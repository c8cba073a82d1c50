"""One start of a run: the step, the loop, and all that happens between steps."""
