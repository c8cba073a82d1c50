"""What the training data decides about all samples: fills, vocabularies, statistics and padding."""
