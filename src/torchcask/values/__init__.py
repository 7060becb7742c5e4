"""Python and torch values to the schema and back: what the layers above have in common."""
