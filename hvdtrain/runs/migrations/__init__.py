"""All that is known about what earlier releases wrote. Their files are never rewritten."""
