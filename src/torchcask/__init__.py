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
from torchcask.archive.reading import Archive, StoredTensor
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


def __getattr__(name: str) -> object:
    """These two are imported on first use: a load needs neither."""
    import importlib

    if name == "distributed":
        return importlib.import_module("torchcask.distributed")
    if name == "convert":
        return importlib.import_module("torchcask.conversion").convert
    raise AttributeError(f"module 'torchcask' has no attribute {name!r}")
