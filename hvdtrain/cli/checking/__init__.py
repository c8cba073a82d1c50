"""`hvdtrain check`: trying a run out before it is queued."""
