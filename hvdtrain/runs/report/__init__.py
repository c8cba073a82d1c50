"""What rank 0 tells people: console, files, TensorBoard, mail and HTML."""
