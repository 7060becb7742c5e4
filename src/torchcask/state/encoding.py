"""A tree of tensors and plain values to a file's contents."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace

from torchcask.errors import CaskError, UnsupportedError, placed
from torchcask.limits import MAX_STATE_DEPTH, check_limit
from torchcask.schema import state as s
from torchcask.schema.contents import Contents
from torchcask.schema.state_verifier import verify_state
from torchcask.state import arrays
from torchcask.state.containers import RULES
from torchcask.state.leaves import encode_leaf, stand_for_themselves
from torchcask.state.spelling import name_leaves, spell_value
from torchcask.tensors.encoding import Home, TensorTable

# From this size on, a byte string is kept as a storage, and so is read only when it is wanted.
_LONG_BYTES = 64 << 10
_KINDS = {rule.cls: kind for kind, rule in RULES.items() if rule.cls is not torch.Tensor}
_quoted = json.JSONEncoder(ensure_ascii=False).encode


def encode_state(root: object, home: Home | None = None) -> Contents:
    return with_names(encode_unnamed(root, home))


def encode_unnamed(root: object, home: Home | None = None) -> Contents:
    """All of the encoding that needs the caller's objects."""
    encoder = _Encoder()
    state = encoder.encode(root)
    contents = encoder.tensors.finish(weights=(), home=home)
    verify_state(state, contents.manifest)
    return replace(contents, manifest=replace(contents.manifest, state=True), state=state)


def with_names(contents: Contents) -> Contents:
    if contents.state is None or not contents.manifest.tensors:
        return contents
    weights = tuple(name_leaves(contents.state))
    return replace(contents, manifest=replace(contents.manifest, weights=weights))


class _Step(Struct, frozen=True, gc=False):
    """From a container to one of its parts."""

    kind: s.ContainerKind
    key: s.Value  # or the index
    part: str = "item"  # or "key", or "attributes"


class _Path(Struct, frozen=True, gc=False):
    """From the root to a value. It is spelled out only for a message."""

    steps: Sequence[_Step]
    containers: Sequence[s.Container]

    def __str__(self) -> str:
        """As Python would reach it: `state["run"][1].hook`."""
        text = "state"
        is_attribute = False
        for step in self.steps:
            if step.part == "key" or step.kind in s.SET_KINDS:
                return f"{'a key' if step.part == 'key' else 'an item'} of {text}"
            if step.part == "item":
                text += self._spell_key(step.key, is_attribute or step.kind in s.NAMESPACE_KINDS)
            is_attribute = step.part == "attributes"
        return text

    def _spell_key(self, key: s.Value, is_attribute: bool) -> str:
        if not isinstance(key, str):
            return f"[{spell_value(self.containers, key)}]"
        return f".{key[:200]}" if is_attribute else f"[{_quoted(key[:200])}]"


class _Seen(Struct, frozen=True):
    live: object  # Holding it keeps any other object from getting its id.
    stored: s.Value
    holds_data: bool


class _Encoder:
    def __init__(self) -> None:
        self.tensors = TensorTable()
        self._containers: list[s.Container] = []
        self._path: list[_Step] = []  # to the value that is being encoded
        self._open: dict[int, int] = {}  # by the id of each container on that path, its depth
        self._seen: dict[int, _Seen] = {}  # by id
        self._data_count = 0  # of the tensors and arrays met so far

    def encode(self, root: object) -> s.State:
        try:
            return s.State(self._value(root), tuple(self._containers))
        except CaskError as error:
            label = str(_Path(self._path, self._containers))
            if error.args[0].startswith(label):  # The table of tensors has named it.
                raise
            with placed(label):
                raise

    def _value(self, value: Any) -> s.Value:
        cls = type(value)
        if cls is torch.Tensor and not value.__dict__:  # The table knows one that comes twice.
            return s.TensorLeaf(self._add_tensor(value))
        is_long = cls in (bytes, bytearray) and len(value) >= _LONG_BYTES
        is_tensor = cls not in _KINDS and isinstance(value, torch.Tensor)
        if not (cls in _KINDS or is_tensor or cls is np.ndarray or is_long):
            return encode_leaf(value)
        if id(value) in self._seen:
            seen = self._seen[id(value)]
            self._data_count += seen.holds_data
            return seen.stored
        before = self._data_count
        stored: s.Value
        if cls in _KINDS:
            stored = self._container(value, _KINDS[cls])
        elif is_tensor:
            stored = self._tensor(value)
        elif is_long:
            row = self._add_tensor(arrays.bytes_as_tensor(bytearray(value)))
            stored = s.LongBytes(row, mutable=cls is bytearray)
        else:
            stored = arrays.encode_array(value, self._add_tensor)
        self._seen[id(value)] = _Seen(value, stored, holds_data=self._data_count > before)
        return stored

    def _add_tensor(self, tensor: torch.Tensor) -> int:
        self._data_count += 1
        return self.tensors.add(tensor, _Path(tuple(self._path), self._containers))

    def _tensor(self, tensor: torch.Tensor) -> s.Value:
        leaf = s.TensorLeaf(self._add_tensor(tensor))
        # The attributes of a subclass are its parts and settings, which its row has.
        if not vars(tensor) or hasattr(tensor, "__tensor_flatten__"):
            return leaf
        kind: s.ContainerKind = "tensor_with_attributes"
        self._enter(tensor)
        attributes = self._part(vars(tensor), _Step(kind, None, "attributes"))
        return self._leave(tensor, s.Container(kind, (leaf,), extra=attributes))

    def _container(self, value: object, kind: s.ContainerKind) -> s.Reference:
        self._enter(value)
        parts = RULES[kind].split(value)
        keys = parts.keys
        if keys and not stand_for_themselves(keys):
            keys = [self._key(key, kind) for key in keys]
        items = parts.items
        if not stand_for_themselves(items):
            items = self._items(items, keys, kind)
        extra = parts.extra and self._part(parts.extra, _Step(kind, None, "attributes"))
        return self._leave(value, s.Container(kind, tuple(items), tuple(keys), extra))

    def _items(
        self, items: Sequence[Any], keys: Sequence[s.Value], kind: s.ContainerKind
    ) -> list[s.Value]:
        stored = []
        for index, item in enumerate(items):
            if type(item) in s.BARE_TYPES:
                stored.append(encode_leaf(item))
            elif kind in s.SET_KINDS:
                stored.append(self._key(item, kind, "item"))
            else:
                stored.append(self._part(item, _Step(kind, keys[index] if keys else index)))
        return stored

    def _enter(self, value: object) -> None:
        if id(value) in self._open:
            outer = _Path(self._path[: self._open[id(value)]], self._containers)
            raise UnsupportedError(
                f"it is {outer} again, and a tree cannot hold a cycle. Leave one of the two out."
            )
        check_limit("the nesting of the state", len(self._open) + 1, MAX_STATE_DEPTH)
        self._open[id(value)] = len(self._path)

    def _leave(self, value: object, container: s.Container) -> s.Reference:
        del self._open[id(value)]
        self._containers.append(container)
        return s.Reference(len(self._containers) - 1)

    def _part(self, value: object, step: _Step) -> s.Value:
        """After an error the step stays on the path, which then leads to the fault."""
        self._path.append(step)
        stored = self._value(value)
        self._path.pop()
        return stored

    def _key(self, key: object, kind: s.ContainerKind, part: str = "key") -> s.Value:
        """A dict's key, or a set's item."""
        before = self._data_count
        step = _Step(kind, None, part)
        stored = self._part(key, step)
        if self._data_count > before:
            self._path.append(step)
            raise UnsupportedError(
                "it holds a tensor or a very long byte string, which nothing could look up after "
                "a load. Store a name or a number instead, as an optimizer's state_dict() does."
            )
        return stored
