"""Arguments, constants and settings to the schema and back."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, get_args

import torch

from torchcask.errors import InvalidError, UnknownClassError, UnsupportedError, VersionError
from torchcask.limits import MAX_NESTING, check_limit
from torchcask.schema import arguments as a
from torchcask.schema.arguments import Argument
from torchcask.values.classes import StandInMember, find_class, name_of

_OPTIONS = {name: getattr(torch, name) for name in get_args(a.OptionName)}
_OPTION_NAMES = {value: name for name, value in _OPTIONS.items()}
_DTYPES = {name: vars(torch)[name] for name in a.ITEM_SIZES if name in vars(torch)}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def encode_dtype(dtype: torch.dtype) -> str:
    if dtype not in _DTYPE_NAMES:
        raise UnsupportedError(f"the format has no {dtype}. Upgrade torchcask, or cast it.")
    return _DTYPE_NAMES[dtype]


def decode_dtype(name: str) -> torch.dtype:
    if name not in _DTYPES:
        raise VersionError(f"torch {torch.__version__} has no dtype {name}. Upgrade torch.")
    return _DTYPES[name]  # type: ignore[no-any-return]


def encode_option(option: torch.layout | torch.memory_format) -> a.OptionName:
    return _OPTION_NAMES[option]  # type: ignore[no-any-return]


def decode_option(name: a.OptionName) -> Any:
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
    """`other` encodes what is not a plain value, such as a node."""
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
    if kind is slice:
        value = value.start, value.stop, value.step
    elif isinstance(value, dict):
        value = [part for item in value.items() for part in item]
    encoded: Argument = _CONTAINERS[kind](
        tuple([encode_argument(v, other, depth + 1) for v in value])
    )
    return encoded


def decode_argument(argument: Argument, other: Callable[[Any], Any] = _unexpected) -> Any:
    """`other` decodes what is not a plain value, such as the name of a node."""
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


_CONTAINERS: dict[type, Any] = {
    list: a.List,
    torch.fx.immutable_collections.immutable_list: a.List,
    tuple: a.Tuple,
    torch.Size: a.Size,
    slice: a.Slice,
    dict: a.Dict,
    torch.fx.immutable_collections.immutable_dict: a.Dict,
}
# Each makes its container from a list of the items.
BUILDERS: dict[type, Callable[[list[Any]], Any]] = {
    a.List: list,
    a.Tuple: tuple,
    a.Size: torch.Size,
    a.Slice: lambda items: slice(*items),
    a.Dict: lambda items: dict(zip(items[::2], items[1::2], strict=True)),
}


def _encode_member(member: enum.Enum | StandInMember) -> Argument:
    if isinstance(member, StandInMember):
        return member.stored
    if type(member).__members__.get(member.name) is not member:  # a combination of flags
        return unstorable(member)
    value = member.value if isinstance(member, int | str) else None
    plain = a.Text(value) if type(value) is str else value if type(value) is int else None
    return a.Member(name_of(type(member)), member.name, plain)


def _decode_member(member: a.Member) -> Any:
    cls = find_class(member.enum, enum.Enum)
    found = cls.__members__.get(member.name) if cls else None
    return StandInMember(member) if found is None else found


# A context is handed to the code of another package, which may call what is in it. So it can
# hold only those classes, and instances of them, that do nothing but hold data.


def _is_passive(cls: Any) -> bool:
    active = any(name in vars(base) for base in cls.__mro__ for name in ("__call__", "__del__"))
    return not active and not issubclass(cls, torch.nn.Module) and dataclasses.is_dataclass(cls)


def encode_context(context: Any, depth: int = 0) -> Argument:
    """The settings of a tensor subclass or a container class."""

    def other(value: Any) -> Argument:
        check_limit("the nesting of a context", depth, MAX_NESTING)
        if isinstance(value, type) and _is_passive(value):
            return name_of(value)
        if isinstance(value, type) or not _is_passive(type(value)):
            return unstorable(value)
        fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
        fields |= getattr(value, "__dict__", {})
        items = tuple(encode_context(item, depth + 1) for item in fields.values())
        return a.Settings(name_of(type(value)), tuple(fields), items)

    return encode_argument(context, other)


def decode_context(context: Argument) -> Any:
    def other(argument: Argument) -> Any:
        if not isinstance(argument, a.Global | a.Settings):
            return _unexpected(argument)
        name = argument if isinstance(argument, a.Global) else argument.cls
        if (cls := find_class(name, object)) is None:
            raise missing_class(name)
        if not _is_passive(cls):
            raise InvalidError(f"{name.module}.{name.name} is not a plain dataclass")
        if isinstance(argument, a.Global):
            return cls
        try:
            instance = object.__new__(cls)
            for field, item in zip(argument.names, argument.items, strict=True):
                if field.startswith("__") or callable(getattr(cls, field, None)):
                    raise AttributeError(f"{field!r} is not a field")
                object.__setattr__(instance, field, decode_context(item))
        except (AttributeError, TypeError) as error:
            raise InvalidError(f"{name.module}.{name.name} cannot be rebuilt ({error})") from None
        return instance

    for leaf in a.leaves(context):
        if isinstance(leaf, a.Member) and isinstance(_decode_member(leaf), StandInMember):
            raise missing_class(leaf.enum)
    return decode_argument(context, other)


def missing_class(name: a.Global) -> UnknownClassError:
    return UnknownClassError(
        f"it needs the class {name.name!r}, and a file never makes us import anything. Import "
        f"{name.module!r} before loading."
    )
