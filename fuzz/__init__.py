"""Fuzzing of our own parsers. `make fuzz` runs it with atheris; the tests run a seeded sample."""
