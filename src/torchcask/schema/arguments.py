"""The arguments that a node can be given. A bare string names a value in the graph."""

import math
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Literal, TypeVar, Union

from msgspec import Struct
from msgspec.structs import replace

from torchcask.errors import InvalidError

# fmt: off
# The bytes in one element of each dtype.
ITEM_SIZES: dict[str, int] = {
    **dict.fromkeys((
        "bool", "int8", "uint8", "qint8", "quint8", "quint4x2", "quint2x4",
        "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu",
        "float8_e5m3fnu", "float4_e2m1fn_x2", "bits8", "bits1x8", "bits2x4", "bits4x2",
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in range(1, 8)),
    ), 1),
    **dict.fromkeys(("int16", "uint16", "float16", "bfloat16", "bits16"), 2),
    **dict.fromkeys(("int32", "uint32", "float32", "complex32", "bcomplex32", "qint32"), 4),
    **dict.fromkeys(("int64", "uint64", "float64", "complex64"), 8),
    "complex128": 16,
}
OptionName = Literal[
    "strided", "sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc", "jagged",
    "_mkldnn", "contiguous_format", "preserve_format", "channels_last", "channels_last_3d",
]
# fmt: on


class Row(Struct, frozen=True, array_like=True, forbid_unknown_fields=True, gc=False):
    """A struct that is stored as an array of its fields, because a file holds many of its kind."""


class Section(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A struct that is stored as an object with named fields."""


class Float(Row, frozen=True, tag="float"):
    """A double as text, since JSON has no NaN or infinity and cannot tell 1 from 1.0."""

    text: str


class Complex(Row, frozen=True, tag="complex"):
    real: Float
    imag: Float


class Text(Row, frozen=True, tag="str"):
    text: str


class DType(Row, frozen=True, tag="dtype"):
    name: str


class Device(Row, frozen=True, tag="device"):
    name: str


class Option(Row, frozen=True, tag="option"):
    """A layout or a memory format."""

    name: OptionName


class Dots(Row, frozen=True, tag="..."):
    """Python's `Ellipsis`."""


class OperatorRef(Row, frozen=True, tag="operator"):
    """An operator that is passed to a higher-order one, by its row in the program's table."""

    index: int


class Global(Row, frozen=True, tag="global"):
    """The name of a class or function. A reader may look it up, and never imports it."""

    module: str
    name: str


class Member(Row, frozen=True, tag="enum"):
    """A member of an enum."""

    enum: Global
    name: str
    value: int | Text | None = None  # if the member is itself an integer or a string


class List(Row, frozen=True, tag="list"):
    items: "tuple[Argument, ...]"


class Tuple(Row, frozen=True, tag="tuple"):
    items: "tuple[Argument, ...]"


class Size(Row, frozen=True, tag="size"):
    items: "tuple[Argument, ...]"


class Slice(Row, frozen=True, tag="slice"):
    items: "tuple[Argument, Argument, Argument]"


class Dict(Row, frozen=True, tag="dict"):
    """A dict, whose `items` are its keys and values, alternating."""

    items: "tuple[Argument, ...]"


class Settings(Row, frozen=True, tag="dataclass"):
    """A dataclass that configures a tensor subclass or a container class."""

    cls: Global
    names: tuple[str, ...]
    items: "tuple[Argument, ...]"


Argument = Union[  # noqa: UP007
    None, bool, int, str, Float, Complex, Text, DType, Device, Option, Dots, OperatorRef, Global,
    Member, List, Tuple, Size, Slice, Dict, Settings,
]  # fmt: skip
CONTAINERS = (List, Tuple, Size, Slice, Dict, Settings)
# `isinstance` is slow on structs, and loading asks it of every argument.
CONTAINER_TYPES = frozenset(CONTAINERS)

T = TypeVar("T")

_DOUBLE = struct.Struct(">d")


def encode_float(value: float) -> Float:
    if math.isnan(value):
        bits = _DOUBLE.pack(value)
        # Every NaN prints as `nan`, which would lose its sign and its payload.
        if bits != _DOUBLE.pack(float("nan")):
            return Float(f"nan:{bits.hex()}")
    return Float(repr(float(value)))


def decode_float(value: Float) -> float:
    try:
        if value.text.startswith("nan:"):
            bits = bytes.fromhex(value.text.removeprefix("nan:"))
            return float(_DOUBLE.unpack(bits)[0])
        return float(value.text)
    except (ValueError, struct.error):
        raise InvalidError(f"{value.text[:40]!r} is not a float") from None


def decode_number(value: T | Float) -> T | float:
    """A `Float` as Python's float. Anything else stands for itself."""
    return decode_float(value) if isinstance(value, Float) else value


def leaves(argument: Argument) -> Iterator[Argument]:
    """Everything in `argument` that is not a container."""
    if isinstance(argument, CONTAINERS):
        for item in argument.items:
            yield from leaves(item)
    else:
        yield argument


def value_names(arguments: Iterable[Argument]) -> list[str]:
    """The values of the graph that the arguments refer to, once for each mention."""
    # Each load asks this of every call, and most arguments are not containers.
    names = []
    for argument in arguments:
        if isinstance(argument, str):
            names.append(argument)
        elif type(argument) in CONTAINER_TYPES:
            names += [leaf for leaf in leaves(argument) if isinstance(leaf, str)]
    return names


def map_leaves(argument: Argument, change: Callable[[Argument], Argument]) -> Argument:
    """The argument with `change` applied to everything in it that is not a container."""
    if isinstance(argument, CONTAINERS):
        items = tuple(map_leaves(item, change) for item in argument.items)
        return replace(argument, items=items)
    return change(argument)


def move_devices(argument: Argument, devices: Mapping[str, str]) -> Argument:
    """The argument with each device that is a key of `devices` replaced by its value."""

    def move(leaf: Argument) -> Argument:
        return Device(devices.get(leaf.name, leaf.name)) if isinstance(leaf, Device) else leaf

    return map_leaves(argument, move) if devices else argument


def spell_argument(argument: Argument) -> str:
    """The argument in Python's notation."""
    if isinstance(argument, CONTAINERS):
        return _spell_container(argument)
    match argument:
        case Float():
            return repr(decode_float(argument))
        case Complex(real, imag):
            return repr(complex(decode_float(real), decode_float(imag)))
        case Text(text) | Device(text):
            return repr(text)
        case DType(name) | Option(name):
            return f"torch.{name}"
        case Dots():
            return "..."
        case OperatorRef(index):
            return f"operators[{index}]"
        case Global(_, name):
            return name
        case Member(enum, name):
            return f"{enum.name}.{name}"
    return str(argument)


def _spell_container(container: List | Tuple | Size | Slice | Dict | Settings) -> str:
    items = [spell_argument(item) for item in container.items]
    match container:
        case List():
            return f"[{', '.join(items)}]"
        case Tuple() | Size() if len(items) == 1:
            return f"({items[0]},)"
        case Tuple() | Size():
            return f"({', '.join(items)})"
        case Slice():
            return f"slice({', '.join(items)})"
        case Dict():
            pairs = zip(items[::2], items[1::2], strict=False)
            entries = [f"{key}: {value}" for key, value in pairs]
            return "{" + ", ".join(entries) + "}"
        case Settings(cls, names):
            fields = [f"{name}={item}" for name, item in zip(names, items, strict=False)]
            return f"{cls.name}({', '.join(fields)})"
