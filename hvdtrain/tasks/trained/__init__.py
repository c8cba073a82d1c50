"""A trained run, opened again to evaluate, predict or export."""
