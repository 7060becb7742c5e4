"""Operators: their names in a file, which of them may be called, and how they have changed."""
