"""Converts Python and torch values to the schema and back, for every kind of program."""
