"""What a process needs of its machine: files, memory, signals, and its place among the ranks."""
