"""Operators by name and names by operator; which may be called; and how they changed."""
