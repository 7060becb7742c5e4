"""Whole PyTorch programs in one file. Importing this package does not import torch."""

from torchcask.api import (
    deserialize,
    load,
    load_exported,
    open,
    register_op_handler,
    register_upgrader,
    save,
    serialize,
)
from torchcask.errors import (
    AccessError,
    CaskError,
    CaskWarning,
    DamagedError,
    ForbiddenError,
    ForeignFileError,
    InputError,
    InvalidError,
    LimitError,
    UnknownClassError,
    UnknownOperatorError,
    UnsupportedError,
    UsageError,
    VersionError,
)
from torchcask.version import __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from torchcask import distributed
    from torchcask.archive.reading import Archive, StoredTensor
    from torchcask.conversion import convert

__all__ = [
    "AccessError",
    "Archive",
    "CaskError",
    "CaskWarning",
    "DamagedError",
    "ForbiddenError",
    "ForeignFileError",
    "InputError",
    "InvalidError",
    "LimitError",
    "StoredTensor",
    "UnknownClassError",
    "UnknownOperatorError",
    "UnsupportedError",
    "UsageError",
    "VersionError",
    "__version__",
    "convert",
    "deserialize",
    "distributed",
    "load",
    "load_exported",
    "open",
    "register_op_handler",
    "register_upgrader",
    "save",
    "serialize",
]


_ON_FIRST_USE = {
    "Archive": "archive.reading",
    "StoredTensor": "archive.reading",
    "convert": "conversion",
    "distributed": "distributed",
}


def __getattr__(name: str) -> object:
    import importlib

    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'torchcask' has no attribute {name!r}")
    module = importlib.import_module(f"torchcask.{_ON_FIRST_USE[name]}")
    return module if name == "distributed" else getattr(module, name)
