"""Python's containers, and the other values that are made of parts: taken apart and rebuilt."""

import argparse
import collections
import os
import pathlib
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from msgspec import Struct
from torch.torch_version import TorchVersion

from torchcask.errors import UnsupportedError
from torchcask.limits import MAX_EQUAL_HASHES, check_limit
from torchcask.schema.state import ContainerKind

FACTORIES = {cls.__name__: cls for cls in (list, dict, set, tuple, int, float, str, bool)}


class Parts(Struct, frozen=True):
    """The fields of a `Container`, as live values."""

    items: Sequence[Any]
    keys: Sequence[Any] = ()
    extra: Any = None


class Rule(Struct, frozen=True):
    cls: type
    split: Callable[[Any], Parts]
    build: Callable[[Parts], Any]


def _sequence(cls: type) -> Rule:
    return Rule(cls, lambda value: Parts(list(value)), lambda parts: cls(parts.items))


def _deque() -> Rule:
    return Rule(
        collections.deque,
        lambda value: Parts(list(value), extra=value.maxlen),
        lambda parts: collections.deque(parts.items, parts.extra),
    )


def _steps(cls: type) -> Rule:
    return Rule(
        cls,
        lambda value: Parts([value.start, value.stop, value.step]),
        lambda parts: cls(*parts.items),
    )


def _set(cls: type) -> Rule:
    return Rule(
        cls,
        lambda value: Parts(sorted(_with_few_collisions(list(value)), key=_stable_order)),
        lambda parts: cls(_with_few_collisions(parts.items)),
    )


def _stable_order(value: object) -> str:
    """A set's own order differs from one process to the next, and so would the file's bytes."""
    if type(value) is tuple:
        return f"({', '.join(map(_stable_order, value))})"
    if type(value) is frozenset:
        return f"{{{', '.join(sorted(map(_stable_order, value)))}}}"
    return f"{value:020x}" if type(value) is int else repr(value)


def _with_few_collisions(keys: Sequence[Any]) -> Sequence[Any]:
    """Python seeds the hashes of strings, but those of numbers can be chosen."""
    if len(keys) > MAX_EQUAL_HASHES:
        counts = collections.Counter(hash(key) for key in keys if type(key) is not str)
        most = max(counts.values(), default=0)
        check_limit("the number of keys with one hash", most, MAX_EQUAL_HASHES)
    return keys


def _split_dict(value: dict[Any, Any], extra: Any = None) -> Parts:
    return Parts(list(value.values()), _with_few_collisions(list(value)), extra)


def _build_dict(parts: Parts) -> dict[Any, Any]:
    return dict(zip(_with_few_collisions(parts.keys), parts.items, strict=True))


def _with_attributes(value: Any, attributes: Iterable[Any] | None) -> Any:
    """This sets no property, and so runs none of the class's code."""
    vars(value).update(attributes or {})
    return value


def _dict_with_attributes(cls: type) -> Rule:
    """A state dict keeps its modules' versions in the attribute `_metadata`."""
    return Rule(
        cls,
        lambda value: _split_dict(value, vars(value) or None),
        lambda parts: _with_attributes(cls(_build_dict(parts)), parts.extra),
    )


def _split_default_dict(value: collections.defaultdict[Any, Any]) -> Parts:
    factory = value.default_factory
    if factory is not None and factory not in FACTORIES.values():
        raise UnsupportedError(
            f"it is a defaultdict that calls {factory!r:.80}. Store dict(...) of it instead."
        )
    return _split_dict(value, getattr(factory, "__name__", None))


def _build_default_dict(parts: Parts) -> collections.defaultdict[Any, Any]:
    factory = None if parts.extra is None else FACTORIES[parts.extra]
    return collections.defaultdict(factory, _build_dict(parts))


def _namespace(cls: type) -> Rule:
    return Rule(
        cls,
        lambda value: _split_dict(vars(value)),
        lambda parts: _with_attributes(cls(), _build_dict(parts)),
    )


def _text(cls: type, built_as: type | None = None) -> Rule:
    def build(parts: Parts) -> Any:
        (text,) = parts.items
        if type(text) is not str:
            raise TypeError("it is not made of a string")
        return (built_as or cls)(text)

    return Rule(cls, lambda value: Parts([str(value)]), build)


def _build_tensor(parts: Parts) -> torch.Tensor:
    (tensor,) = parts.items
    if not isinstance(tensor, torch.Tensor):
        raise TypeError("it is not made of a tensor")
    _with_attributes(tensor, parts.extra)
    return tensor


# Python can make only its own system's concrete paths. Another system's come back as pure ones.
_ON_WINDOWS = os.name == "nt"

RULES: dict[ContainerKind, Rule] = {
    "list": _sequence(list),
    "tuple": _sequence(tuple),
    "size": _sequence(torch.Size),
    "deque": _deque(),
    "range": _steps(range),
    "slice": _steps(slice),
    "set": _set(set),
    "frozenset": _set(frozenset),
    "dict": Rule(dict, _split_dict, _build_dict),
    "ordered_dict": _dict_with_attributes(collections.OrderedDict),
    "counter": _dict_with_attributes(collections.Counter),
    "default_dict": Rule(collections.defaultdict, _split_default_dict, _build_default_dict),
    "namespace": _namespace(argparse.Namespace),
    "simple_namespace": _namespace(types.SimpleNamespace),
    "posix_path": _text(pathlib.PosixPath, pathlib.PurePosixPath if _ON_WINDOWS else None),
    "windows_path": _text(pathlib.WindowsPath, None if _ON_WINDOWS else pathlib.PureWindowsPath),
    "pure_posix_path": _text(pathlib.PurePosixPath),
    "pure_windows_path": _text(pathlib.PureWindowsPath),
    "torch_version": _text(TorchVersion),
    "tensor_with_attributes": Rule(
        torch.Tensor, lambda tensor: Parts([tensor], extra=vars(tensor)), _build_tensor
    ),
}
