"""Replaces what a tree of state cannot hold by its data, and warns of each class that is lost."""

import collections
import dataclasses
import datetime
import enum
import functools
import random
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torchcask.errors import CaskError, CaskWarning, UnsupportedError
from torchcask.importers.checkpoints.pickles import Name
from torchcask.importers.checkpoints.tensors import TypedStorage
from torchcask.limits import MAX_STATE_DEPTH, check_limit
from torchcask.schema.state import BARE_TYPES
from torchcask.state.containers import RULES, Parts
from torchcask.state.leaves import encode_leaf
from torchcask.values.arguments import decode_dtype

_RULES = {rule.cls: rule for rule in RULES.values() if rule.cls is not torch.Tensor}
_BASES: tuple[Any, ...] = (tuple, list, set, frozenset, int, float, bytes)


def plain_form(root: object) -> Any:
    replacer = _Replacer()
    plain = replacer.value(root, ())
    for (cls, form), paths in replacer.replaced.items():
        more = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
        message = f"{_spelled(paths[0])}{more}: a {cls} is stored as {form}."
        warnings.warn(message, CaskWarning, stacklevel=2)
    return plain


def _spelled(path: Sequence[object]) -> str:
    return "state" + "".join(f"[{step!r:.100}]" for step in path)


class _Replacer:
    def __init__(self) -> None:
        self.replaced: dict[tuple[str, str], list[tuple[object, ...]]] = {}  # by class and form
        # By id, each with its result. Holding it keeps any other object from getting its id.
        self._done: dict[int, tuple[object, object]] = {}
        self._open: set[int] = set()

    def value(self, value: Any, path: tuple[object, ...]) -> Any:
        if type(value) in BARE_TYPES or type(value) in (bytes, bytearray):
            return value
        if id(value) in self._open:
            raise UnsupportedError(
                f"{_spelled(path)} holds itself, and a tree cannot. Load it with torch.load, and "
                "give the rest to torchcask.save_state."
            )
        if id(value) not in self._done:
            self._open.add(id(value))
            check_limit("the nesting of the state", len(self._open), MAX_STATE_DEPTH)
            self._done[id(value)] = (value, self._plain(value, path))
            self._open.remove(id(value))
        return self._done[id(value)][1]

    def _plain(self, value: Any, path: tuple[object, ...]) -> Any:
        if not _is_storable(value):
            try:
                data, form = _data_of(value)
            except Exception as error:  # Its class may raise anything.
                raise UnsupportedError(
                    f"{_spelled(path)} is a {_class_name(value)}, whose data has no plain form. "
                    "Replace it in the state, and give that to torchcask.save_state."
                ) from error
            self.replaced.setdefault((_class_name(value), form), []).append(path)
            return self.value(data, path)
        if isinstance(value, torch.Tensor):
            if not hasattr(value, "__tensor_flatten__"):
                for name, attribute in vars(value).items():
                    vars(value)[name] = self.value(attribute, (*path, name))
            return value
        return self._container(value, path) if type(value) in _RULES else value

    def _container(self, value: Any, path: tuple[object, ...]) -> Any:
        rule = _RULES[type(value)]
        parts = rule.split(value)
        if parts.extra is None and BARE_TYPES.issuperset(map(type, (*parts.items, *parts.keys))):
            return value
        keys = [self.value(key, path) for key in parts.keys]
        items = []
        for step, item in zip(keys or range(len(parts.items)), parts.items, strict=True):
            items.append(self.value(item, (*path, step)))
        try:
            plain = rule.build(Parts(items, keys, self.value(parts.extra, path)))
            if len(rule.split(plain).items) == len(items):
                return plain
        except TypeError:
            pass
        raise UnsupportedError(
            f"the keys of {_spelled(path)} have no plain forms that differ. Load it with "
            "torch.load, replace them, and give that to torchcask.save_state."
        )


def _is_storable(value: Any) -> bool:
    cls = type(value)
    if isinstance(value, torch.Tensor):
        has_own_data = cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        is_known = cls is torch.Tensor or isinstance(value, torch.nn.Parameter)
        return is_known or not has_own_data  # The encoder stores or refuses a wrapper.
    if cls is np.ndarray:
        return not value.dtype.hasobject
    try:
        if cls is collections.defaultdict:
            _RULES[cls].split(value)
        elif cls not in _RULES:
            encode_leaf(value)
    except CaskError:
        return False
    return True


def _class_name(value: object) -> str:
    cls = type(value)
    if cls.__module__.startswith("torchcask."):  # It stands for the pickle's class.
        return "class or function" if cls is Name else cls.__name__
    return f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")


def _data_of(value: Any) -> tuple[Any, str]:
    """What to store in its place, and what messages call that."""
    if isinstance(value, Name | torch.qscheme):
        return str(value), "its name"
    if _is_named(value):
        return f"{value.__module__}.{value.__qualname__}", "its name"
    if isinstance(value, torch.Tensor):
        return value.as_subclass(torch.Tensor).detach(), "a plain tensor"
    if isinstance(value, TypedStorage):
        dtype = decode_dtype(value.dtype)
        return torch.empty(0, dtype=dtype, device=value.storage.device).set_(
            value.storage
        ), "a tensor"
    if isinstance(value, enum.Enum):
        return value.value, "its value"
    if type(value).__module__.startswith("omegaconf.") and isinstance(value, Mapping | Sequence):
        return sys.modules["omegaconf"].OmegaConf.to_container(value), "plain dicts and lists"
    if hasattr(type(value), "state_dict"):
        return value.state_dict(), "its state_dict()"
    if isinstance(value, torch.Generator | np.random.RandomState):
        return value.get_state(), "its get_state()"
    if isinstance(value, random.Random):
        return value.getstate(), "its getstate()"
    if isinstance(value, functools.partial):
        fields = {"func": value.func, "args": value.args, "keywords": value.keywords}
        return fields, "a dict of its function and arguments"
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state, "its bit_generator.state"
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat(), "its isoformat()"
    if isinstance(value, datetime.timedelta):
        return value.total_seconds(), "its total_seconds()"
    if isinstance(value, np.ndarray):
        is_plain = not (value.dtype.hasobject or isinstance(value, np.ma.MaskedArray))
        return (np.asarray(value), "a plain array") if is_plain else (value.tolist(), "a list")
    if isinstance(value, Mapping):
        return dict(value), "a dict"
    for base in _BASES:
        if isinstance(value, base):
            return base(value), f"a {base.__name__}"
    if isinstance(value, str):
        return "".join(value), "a str"
    if dataclasses.is_dataclass(value):
        names = [each.name for each in dataclasses.fields(value)]
        return {name: getattr(value, name) for name in names}, "a dict of its fields"
    return _attributes_of(value), "a dict of its attributes"


def _is_named(value: object) -> bool:
    """Whether it is a class or a function."""
    return callable(value) and isinstance(getattr(value, "__qualname__", None), str)


def _attributes_of(value: Any) -> dict[str, Any]:
    """All that a pickle of it would hold, if that is only attributes."""
    _, args, *rest = value.__reduce_ex__(2)
    state = rest[0] if rest else None
    if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict):  # with slots
        state = {**(state[0] or {}), **state[1]}
    if tuple(args) != (type(value),) or any(rest[1:]) or not isinstance(state, dict | None):
        raise TypeError("it holds more than attributes")
    return dict(state or {})
