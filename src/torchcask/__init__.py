"""PyTorch programs and checkpoints in one file. Importing this package does not import torch."""

import importlib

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
    from torchcask import lightning as lightning
    from torchcask.api.browsing import Archive, Info, StoredTensor, info, open
    from torchcask.api.extending import register_op_handler, register_upgrader
    from torchcask.api.loading import deserialize, load, load_exported, load_state
    from torchcask.api.saving import save, save_state, serialize
    from torchcask.conversion import convert

__all__ = [
    "AccessError",
    "Archive",
    "CaskError",
    "CaskWarning",
    "DamagedError",
    "ForbiddenError",
    "ForeignFileError",
    "Info",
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
    "info",
    "load",
    "load_exported",
    "load_state",
    "open",
    "register_op_handler",
    "register_upgrader",
    "save",
    "save_state",
    "serialize",
]

# Each name's module is imported on first use: a load must not pay for the imports of a save.
_MODULES = {
    **dict.fromkeys(("Archive", "Info", "StoredTensor", "info", "open"), "api.browsing"),
    **dict.fromkeys(("register_op_handler", "register_upgrader"), "api.extending"),
    **dict.fromkeys(("deserialize", "load", "load_exported", "load_state"), "api.loading"),
    **dict.fromkeys(("save", "save_state", "serialize"), "api.saving"),
    "convert": "conversion",
}


def __getattr__(name: str) -> object:
    # `lightning` is not in `__all__`, where a star import would have it hide Lightning itself.
    if name in ("distributed", "lightning"):
        return importlib.import_module(f"torchcask.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'torchcask' has no attribute {name!r}")
    return getattr(importlib.import_module(f"torchcask.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
