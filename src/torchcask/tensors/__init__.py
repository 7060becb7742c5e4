"""Tensors to storages and views, and back."""
