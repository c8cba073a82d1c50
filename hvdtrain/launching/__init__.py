"""`hvdtrain launch`: starting the ranks, and starting them again when some are lost."""
