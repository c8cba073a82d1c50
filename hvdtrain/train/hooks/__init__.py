"""What runs on every rank between steps."""
