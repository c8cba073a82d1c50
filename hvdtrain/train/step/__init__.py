"""The forward and backward pass, and the update that it feeds."""
