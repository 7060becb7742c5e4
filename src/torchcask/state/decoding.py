"""From an open file to its tree of state, or to the state dict of its programs."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from msgspec.structs import replace

from torchcask.archive.store import Store
from torchcask.errors import CaskError, InvalidError, UsageError, listed
from torchcask.schema import state as s
from torchcask.schema.manifest import STATE_DICT_ROLES
from torchcask.state.arrays import decode_array
from torchcask.state.containers import RULES, Parts
from torchcask.state.leaves import decode_leaf
from torchcask.tensors.loading import Placement, load_tensors

# What Python, NumPy and torch raise for parts that make no value of their kind.
_MISFITS = (TypeError, ValueError, LookupError, OverflowError, RuntimeError, SystemError)


def load_state(store: Store, placement: Placement, keys: Sequence[Any] | None) -> Any:
    state = store.state()
    if state is None:
        return _state_dict(store, placement, keys)
    if keys is not None:
        state = _with_only(state, keys)
    (root,) = load_values(store, state, [state.root], placement)
    return root


def load_values(
    store: Store, state: s.State, values: Sequence[s.Value], placement: Placement
) -> list[Any]:
    """Some values of the file's tree. Only their tensors are read."""
    leaves = list(state.stored_leaves(*values)) if store.manifest.tensors else []
    rows = {leaf.tensor for leaf in leaves if type(leaf) is s.TensorLeaf}
    host_rows = {leaf.tensor for leaf in leaves if type(leaf) is not s.TensorLeaf}
    if placement.device in (None, "cpu"):
        tensors = on_host = load_tensors(store, rows | host_rows, placement)
    else:  # NumPy has no other device.
        tensors = load_tensors(store, rows, placement)
        on_host = load_tensors(store, host_rows, replace(placement, device="cpu"))
    return list(map(StateDecoder(state, tensors, on_host).decode, values))


def decode_keys(state: s.State, container: s.Container) -> list[Any]:
    return list(map(StateDecoder(state, {}, {}).decode, container.keys))


def _state_dict(
    store: Store, placement: Placement, keys: Sequence[Any] | None
) -> OrderedDict[str, torch.Tensor]:
    weights = [weight for weight in store.manifest.weights if weight.role in STATE_DICT_ROLES]
    if keys is not None:
        weights = [weights[index] for index in _find([weight.name for weight in weights], keys)]
    tensors = load_tensors(store, [weight.tensor for weight in weights], placement)
    return OrderedDict((weight.name, tensors[weight.tensor].detach()) for weight in weights)


def _with_only(state: s.State, keys: Sequence[Any]) -> s.State:
    """The state with a new root, which has only these of the old one's entries."""
    root = state.containers[state.root.row] if isinstance(state.root, s.Reference) else None
    if root is None or root.kind not in s.DICT_KINDS:
        raise UsageError("its state is not a dict, and so has no keys to pick. Leave out `keys`.")
    picked = _find(decode_keys(state, root), keys)
    smaller = replace(
        root,
        keys=tuple(root.keys[index] for index in picked),
        items=tuple(root.items[index] for index in picked),
    )
    return s.State(s.Reference(len(state.containers)), (*state.containers, smaller))


def _find(stored: Sequence[Any], wanted: Iterable[Any]) -> list[int]:
    """The positions of the wanted keys, in the stored order."""
    try:
        positions = RULES["dict"].build(Parts(range(len(stored)), stored))
    except TypeError:
        raise InvalidError("a key of its state is not hashable") from None
    found = set()
    for key in wanted:
        try:
            found.add(positions[key])
        except (KeyError, TypeError):
            raise UsageError(
                f"it has no key {key!r:.200}. Choose among the top-level ones: "
                f"{listed(stored, 50)}."
            ) from None
    return sorted(found)


class StateDecoder:
    """Rebuilds values around the tensors that it is given, by their rows."""

    def __init__(
        self,
        state: s.State,
        tensors: Mapping[int, torch.Tensor],
        on_host: Mapping[int, torch.Tensor],
    ) -> None:
        self._containers = state.containers
        self._tensors = tensors
        self._on_host = on_host  # the data of arrays and of long byte strings
        self._made: dict[s.Value, Any] = {}  # so that what was one object is one again

    def decode(self, value: s.Value) -> Any:
        try:
            return self._value(value)
        except CaskError:
            raise
        except _MISFITS as error:
            raise InvalidError(f"a value in its state cannot be rebuilt ({error!s:.300})") from None

    def _values(self, values: Sequence[s.Value]) -> Sequence[Any]:
        if s.BARE_TYPES.issuperset(map(type, values)):
            return values
        return list(map(self._value, values))

    def _value(self, value: s.Value) -> Any:
        if type(value) in s.BARE_TYPES:
            return value
        if type(value) is s.TensorLeaf:
            return self._tensors[value.tensor]
        if type(value) is not s.Reference and type(value) not in s.STORED_LEAF_TYPES:
            return decode_leaf(value)
        if value not in self._made:
            self._made[value] = self._make(value)
        return self._made[value]

    def _make(self, value: s.Value) -> Any:
        if isinstance(value, s.ArrayLeaf):
            return decode_array(value, self._on_host[value.tensor])
        if isinstance(value, s.LongBytes):
            data = self._on_host[value.tensor].numpy().data
            return bytearray(data) if value.mutable else bytes(data)
        assert isinstance(value, s.Reference)
        container = self._containers[value.row]
        parts = Parts(
            items=self._values(container.items),
            keys=self._values(container.keys),
            extra=self._value(container.extra),
        )
        return RULES[container.kind].build(parts)
