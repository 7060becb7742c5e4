"""Makes the arguments for a stored program, to run it, check it or export it."""
