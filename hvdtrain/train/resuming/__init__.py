"""What a checkpoint records of a run, and whether another start may go on from it."""
