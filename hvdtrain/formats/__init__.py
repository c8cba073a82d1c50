"""One reader for each file format. `detect` has the table of them, and `info` says what a reader gives."""
