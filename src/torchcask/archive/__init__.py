"""A manifest over records: the schema and the tensors' bytes, into a file and out of it."""
