"""Tables with typed columns, and what they share with CSV files."""
