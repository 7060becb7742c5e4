"""The values that are stored whole in the tree, to the schema and back."""

import dataclasses
import enum
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torchcask.errors import UnsupportedError
from torchcask.schema import state as s
from torchcask.schema.arguments import encode_float
from torchcask.state import arrays
from torchcask.values.arguments import decode_argument, encode_argument

_INT64 = range(-(2**63), 2**63)
_ARGUMENT_TYPES = (complex, torch.dtype, torch.device, torch.layout, torch.memory_format, type(...))


def encode_leaf(value: Any) -> s.Value:
    """It goes by the exact type: a subclass would come back as its base."""
    cls = type(value)
    if cls is float:
        return value if math.isfinite(value) else encode_float(value)
    if cls is int:
        return value if value in _INT64 else s.BigInt(f"{value:x}")
    if cls is str:
        return _encode_text(value)
    if value is None or cls is bool:
        return value  # type: ignore[no-any-return]
    if cls is bytes or cls is bytearray:
        return s.Bytes(bytes(value), mutable=cls is bytearray)
    if cls in _ARGUMENT_TYPES:
        return encode_argument(value)  # type: ignore[return-value]
    if isinstance(value, np.generic) and cls is value.dtype.type:
        return arrays.encode_scalar(value)
    if isinstance(value, np.dtype):
        return arrays.encode_array_type(value)
    raise UnsupportedError(
        f"it is a {_class_name(cls)}, which has no plain form. Store {_replacement(value)} instead."
    )


def stand_for_themselves(values: Sequence[Any]) -> bool:
    """Whether JSON holds each as it is. This spares a long list a call for each of its items."""
    classes = set(map(type, values))
    if classes == {float}:
        return all(map(math.isfinite, values))
    if classes == {int}:
        return _INT64.start <= min(values) and max(values) < _INT64.stop  # type: ignore[no-any-return]
    if classes == {str}:
        return type(_encode_text("".join(values))) is str
    return not classes


def decode_leaf(leaf: s.Value) -> Any:
    match leaf:
        case s.BigInt():
            return int(leaf.digits, 16)
        case s.EscapedText():
            return leaf.escaped.encode().decode("unicode_escape")
        case s.Bytes():
            return bytearray(leaf.data) if leaf.mutable else leaf.data
        case s.ArrayScalar():
            return arrays.decode_scalar(leaf)
        case s.ArrayType():
            return arrays.decode_array_type(leaf)
    return decode_argument(leaf)  # type: ignore[arg-type]


def _encode_text(text: str) -> str | s.EscapedText:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeError:
        return s.EscapedText(text.encode("unicode_escape").decode())
    return text


def _class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")


def _replacement(value: object) -> str:
    """What to store in the place of a value that has no plain form."""
    cls = type(value)
    if isinstance(value, type | torch.qscheme):
        return "its name"
    if isinstance(value, torch.export.ExportedProgram):
        return "it with torchcask.save, or its state_dict,"
    if hasattr(cls, "state_dict"):
        return "its state_dict()"
    if isinstance(value, torch.Generator | np.random.RandomState):
        return "its get_state()"
    if isinstance(value, np.random.Generator):
        return "its bit_generator.state"
    if isinstance(value, torch.UntypedStorage | torch.TypedStorage):
        return "a tensor of its elements"
    if isinstance(value, torch.ScriptObject):  # A quantized LSTM has these in its state dict.
        return "the state of the module from before it was quantized or packed"
    if isinstance(value, enum.Enum):
        return "its name or its value"
    if dataclasses.is_dataclass(cls):
        return "dataclasses.asdict(...) of it"
    if isinstance(value, tuple) and hasattr(cls, "_asdict"):
        return "its _asdict()"
    if isinstance(value, np.ma.MaskedArray):
        return "its data and its mask"
    if isinstance(value, np.ndarray):
        return "numpy.asarray(...) of it"
    if isinstance(value, Mapping):
        return "dict(...) of it"
    for base in (list, tuple, set, str, int, float, bytes):
        if isinstance(value, base):
            return f"{base.__name__}(...) of it"
    if callable(value):
        return "its name"
    return "the tensors, numbers and strings that it holds"
