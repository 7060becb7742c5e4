"""A manifest over records: the schema and the weights' bytes, into a file and out of it."""
