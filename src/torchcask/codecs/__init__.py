"""The schema as bytes, in each encoding."""
