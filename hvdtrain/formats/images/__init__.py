"""Images and volumes, each of which is one sample."""
