"""A fit whose script only the lead runs. The helpers get batches, and share the steps and the scoring."""
