"""The run folder: its records, its checkpoints and its reports."""
