"""From the sample numbers of a step to the batches that a rank trains on."""
