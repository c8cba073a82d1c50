"""The speed benchmark on models of the size that people train."""
