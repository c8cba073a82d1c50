"""`hvdtrain doctor`, which examines an installation."""
