"""What the helpers need of a script that only the lead runs: its variables and its traces."""
