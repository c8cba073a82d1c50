"""What is kept of a run's model, so that it can be evaluated, used and exported without its script."""
