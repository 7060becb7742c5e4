"""From a stored model to a tree of real modules, with generated code for each of its classes."""
