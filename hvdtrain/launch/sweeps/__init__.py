"""Many runs from one file. Starts subprocesses only."""
