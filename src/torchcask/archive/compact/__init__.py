"""Storages that are compressed, or that lean on those of a base file."""
