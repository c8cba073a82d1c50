"""Writing, verifying, choosing and retaining checkpoints."""
