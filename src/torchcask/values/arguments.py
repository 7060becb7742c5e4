"""Converts arguments, constants and the contexts of classes to the schema and back."""

import dataclasses
import enum
from collections.abc import Callable, Iterable
from typing import Any, get_args

import torch

from torchcask.errors import InvalidError, UnknownClassError, UnsupportedError, VersionError
from torchcask.limits import MAX_NESTING, check_limit
from torchcask.schema import arguments as a
from torchcask.schema.arguments import Argument
from torchcask.values.classes import StandInMember, find_class, name_of

_OPTIONS = {name: getattr(torch, name) for name in get_args(a.OptionName)}
_OPTION_NAMES: dict[object, a.OptionName] = {value: name for name, value in _OPTIONS.items()}
# An older torch lacks some of the dtypes that the format knows.
_DTYPES: dict[str, torch.dtype] = {
    name: vars(torch)[name] for name in a.ITEM_SIZES if name in vars(torch)
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}

# The schema's class for each of Python's containers.
_CONTAINERS: dict[type, Callable[[Any], Argument]] = {
    list: a.List,
    torch.fx.immutable_collections.immutable_list: a.List,
    tuple: a.Tuple,
    torch.Size: a.Size,
    slice: a.Slice,
    dict: a.Dict,
    torch.fx.immutable_collections.immutable_dict: a.Dict,
}
# For each of the schema's containers, the function that makes Python's from a list of its items.
BUILDERS: dict[type, Callable[[list[Any]], Any]] = {
    a.List: list,
    a.Tuple: tuple,
    a.Size: torch.Size,
    a.Slice: lambda items: slice(*items),
    a.Dict: lambda items: dict(zip(items[::2], items[1::2], strict=True)),
}


def encode_dtype(dtype: torch.dtype) -> str:
    if dtype not in _DTYPE_NAMES:
        raise UnsupportedError(f"the format has no {dtype}. Upgrade torchcask, or cast it.")
    return _DTYPE_NAMES[dtype]


def decode_dtype(name: str) -> torch.dtype:
    if name not in _DTYPES:
        raise VersionError(f"torch {torch.__version__} has no dtype {name}. Upgrade torch.")
    return _DTYPES[name]


def encode_option(option: torch.layout | torch.memory_format) -> a.OptionName:
    return _OPTION_NAMES[option]


def decode_option(name: a.OptionName) -> Any:
    """The `torch.layout` or `torch.memory_format` of this name."""
    return _OPTIONS[name]


def decode_device(name: str) -> torch.device:
    try:
        return torch.device(name)
    except RuntimeError:
        raise UnsupportedError(
            f"this torch does not know the device {name!r}. Import the package that adds it, or "
            "load with device='cpu'."
        ) from None


def unstorable(value: object) -> Argument:
    """Raises the error for a value that the schema cannot hold."""
    kind = type(value)
    raise UnsupportedError(
        f"a {kind.__module__}.{kind.__qualname__} has no plain form. Replace it with tensors, "
        "numbers, strings or containers of them."
    )


def _unexpected(argument: Argument) -> Any:
    raise InvalidError(f"a {type(argument).__name__} stands where only a plain value may")


def encode_argument(
    value: Any, other: Callable[[Any], Argument] = unstorable, depth: int = 0
) -> Argument:
    """Encodes a plain value or a container. `other` encodes all else, such as a graph's node."""
    kind = type(value)
    if value is None or kind is int or kind is bool:
        return value  # type: ignore[no-any-return]
    if isinstance(value, enum.Enum | StandInMember):
        return _encode_member(value)
    if isinstance(value, float):
        return a.encode_float(value)
    if isinstance(value, complex):
        return a.Complex(a.encode_float(value.real), a.encode_float(value.imag))
    if kind is str:
        return a.Text(value)
    if kind is torch.dtype:
        return a.DType(encode_dtype(value))
    if kind is torch.device:
        return a.Device(str(value))
    if kind is torch.layout or kind is torch.memory_format:
        return a.Option(encode_option(value))
    if value is Ellipsis:
        return a.Dots()
    if kind not in _CONTAINERS:
        return other(value)
    check_limit("the nesting of an argument", depth, MAX_NESTING)
    items = [encode_argument(item, other, depth + 1) for item in _items_of(value)]
    return _CONTAINERS[kind](tuple(items))


def _items_of(container: Any) -> Iterable[Any]:
    """The items of a container as the schema lists them. A dict's keys and values alternate."""
    if isinstance(container, slice):
        return (container.start, container.stop, container.step)
    if isinstance(container, dict):
        return [part for item in container.items() for part in item]
    return list(container)


def decode_argument(argument: Argument, other: Callable[[Any], Any] = _unexpected) -> Any:
    """Decodes a plain value or a container. `other` decodes all else, such as a node's name."""
    match argument:
        case None | int():
            return argument
        case a.Float():
            return a.decode_float(argument)
        case a.Complex(real, imag):
            return complex(a.decode_float(real), a.decode_float(imag))
        case a.Text(text):
            return text
        case a.DType(name):
            return decode_dtype(name)
        case a.Device(name):
            return decode_device(name)
        case a.Option(name):
            return decode_option(name)
        case a.Dots():
            return Ellipsis
        case a.Member():
            return _decode_member(argument)
        case a.List() | a.Tuple() | a.Size() | a.Slice() | a.Dict():
            items = [decode_argument(item, other) for item in argument.items]
            try:
                return BUILDERS[type(argument)](items)
            except (TypeError, ValueError, RuntimeError) as error:
                raise InvalidError(f"a container cannot hold its items ({error})") from None
    return other(argument)


def _encode_member(member: enum.Enum | StandInMember) -> Argument:
    if isinstance(member, StandInMember):
        return member.stored
    # A combination of flags has no name of its own by which to find it again.
    if type(member).__members__.get(member.name) is not member:
        return unstorable(member)
    # A member that is itself an int or a str equals its value, and so must its stand-in.
    value: int | a.Text | None = None
    if isinstance(member, int | str):
        if type(member.value) is str:
            value = a.Text(member.value)
        elif type(member.value) is int:
            value = member.value
    return a.Member(name_of(type(member)), member.name, value)


def _decode_member(member: a.Member) -> enum.Enum | StandInMember:
    cls: type[enum.Enum] | None = find_class(member.enum, enum.Enum)
    if cls is not None and member.name in cls.__members__:
        return cls.__members__[member.name]
    return StandInMember(member)


def _is_passive(cls: type) -> bool:
    """Whether the class only holds data, so that a context may contain it or its instances.

    A context is handed to the code of another package, which may call what it finds there.
    """
    if not dataclasses.is_dataclass(cls) or issubclass(cls, torch.nn.Module):
        return False
    return not any("__call__" in vars(base) or "__del__" in vars(base) for base in cls.__mro__)


def encode_context(context: Any, depth: int = 0) -> Argument:
    """Encodes what it takes, besides the children, to rebuild a tensor subclass or pytree node."""

    def encode_dataclass(value: Any) -> Argument:
        check_limit("the nesting of a context", depth, MAX_NESTING)
        if isinstance(value, type):
            return name_of(value) if _is_passive(value) else unstorable(value)
        if not _is_passive(type(value)):
            return unstorable(value)
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        # `__post_init__` may have set more attributes, and decoding does not run it.
        fields |= getattr(value, "__dict__", {})
        items = tuple(encode_context(item, depth + 1) for item in fields.values())
        return a.Settings(name_of(type(value)), tuple(fields), items)

    return encode_argument(context, encode_dataclass)


def decode_context(context: Argument) -> Any:
    """The inverse of `encode_context`. Every class and enum in it must be imported already."""
    for leaf in a.leaves(context):
        if isinstance(leaf, a.Member) and isinstance(_decode_member(leaf), StandInMember):
            raise missing_class(leaf.enum)
    return decode_argument(context, _decode_dataclass)


def _decode_dataclass(argument: Argument) -> Any:
    if isinstance(argument, a.Global):
        return _find_passive_class(argument)
    if not isinstance(argument, a.Settings):
        return _unexpected(argument)
    name = argument.cls
    cls = _find_passive_class(name)
    try:
        # The constructor is bypassed, so that a file cannot run it on arguments of its choice.
        instance: object = object.__new__(cls)
        for field, item in zip(argument.names, argument.items, strict=True):
            if field.startswith("__") or callable(getattr(cls, field, None)):
                raise AttributeError(f"{field!r} is not a field")
            object.__setattr__(instance, field, decode_context(item))
    except (AttributeError, TypeError) as error:
        raise InvalidError(f"{name.module}.{name.name} cannot be rebuilt ({error})") from None
    return instance


def _find_passive_class(name: a.Global) -> type:
    cls: type | None = find_class(name, object)
    if cls is None:
        raise missing_class(name)
    if not _is_passive(cls):
        raise InvalidError(f"{name.module}.{name.name} is not a plain dataclass")
    return cls


def missing_class(name: a.Global) -> UnknownClassError:
    return UnknownClassError(
        f"it needs the class {name.name!r}, and a file never makes us import anything. Import "
        f"{name.module!r} before loading."
    )
