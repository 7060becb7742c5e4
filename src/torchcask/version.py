"""The version of this package, and of the format that it writes."""

__version__ = "0.1.0"

FORMAT_VERSION = 2
