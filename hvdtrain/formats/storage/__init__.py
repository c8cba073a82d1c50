"""The bytes of files, on a disk or behind a URL, plain or compressed."""
