"""The tasks that a config can name without code. They use only the public Task API."""
