"""The tree that a checkpoint's flat names came from.

torch's planners flatten the state to names such as `optim.state.0.step`. An outline is the tree
with each value replaced by its name.
"""

import collections
import copy
import sys
import traceback
from collections.abc import Mapping
from typing import Any, TypeAlias

from torch.distributed.checkpoint._nested_dict import unflatten_state_dict
from torch.distributed.checkpoint.planner import SavePlanner

from torchcask.errors import UnsupportedError

# The keys and indices that lead to a value. torch makes strings of the keys.
Path: TypeAlias = tuple[str | int, ...]
Outline: TypeAlias = str | dict[Any, "Outline"] | list["Outline"] | None

_KEPT_DICTS = (dict, collections.OrderedDict, collections.Counter)
_KEPT_KEYS = (str, int, float, bool, type(None))


def name_of(path: Path) -> str:
    return ".".join(map(str, path))


def outline_of(planner: SavePlanner) -> dict[Any, Outline]:
    """Of this rank's state, during a save. It is empty if the planner does not tell its paths."""
    paths: dict[str, Path] = getattr(planner, "mappings", {})
    if any(name != name_of(path) for name, path in paths.items()):
        return {}
    reached: set[Path] = set()
    outline = _outline(_state_being_saved(), (), set(paths.values()), reached)
    if isinstance(outline, dict) and reached == set(paths.values()):
        return outline
    # The planner has changed the tree.
    return unflatten_state_dict({name: name for name in paths}, paths)


def _state_being_saved() -> object:
    """The caller's own tree, which torch hands to no writer.

    Only it has the keys that are numbers, and the empty dicts. An optimizer or a scheduler that got
    its numbers back as strings would start afresh, without a word.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "_save_state_dict":
            return frame.f_locals.get("state_dict")
    return None


def _outline(value: object, path: Path, leaves: set[Path], reached: set[Path]) -> Outline:
    if path in leaves or not isinstance(value, Mapping | list):
        reached.add(path)
        return name_of(path)
    if isinstance(value, list):
        return [_outline(item, (*path, at), leaves, reached) for at, item in enumerate(value)]
    outline = _emptied(value)
    for key, item in value.items():
        kept = key if type(key) in _KEPT_KEYS else str(key)
        outline[kept] = _outline(item, (*path, str(key)), leaves, reached)
    return outline


def _emptied(mapping: Any) -> dict[Any, Any]:
    """A state dict keeps its `_metadata`."""
    empty: dict[Any, Any] = copy.copy(mapping) if type(mapping) in _KEPT_DICTS else {}
    empty.clear()
    return empty


def merge(whole: Outline, more: Outline) -> Outline:
    """Adds what another rank has, and `whole` lacks."""
    if whole is None or more is None or (isinstance(whole, str) and whole == more):
        return more if whole is None else whole
    if isinstance(whole, dict) and isinstance(more, dict):
        for key, item in more.items():
            whole[key] = merge(whole.get(key), item)
    elif isinstance(whole, list) and isinstance(more, list):
        whole[: len(more)] = [*map(merge, whole, more), *more[len(whole) :]]
    else:
        raise UnsupportedError(
            f"where one rank's state has {_described(whole)}, another's has {_described(more)}. "
            "Give what differs between ranks a key of its own on each."
        )
    return whole


def _described(outline: Outline) -> str:
    return f"the value {outline!r}" if isinstance(outline, str) else f"a {type(outline).__name__}"


def filled(outline: Outline, values: Mapping[str, object]) -> dict[Any, Any]:
    """The tree of these values. One that the outline lacks stands at the top, under its name."""
    unused = dict(values)

    def fill(part: Outline) -> Any:
        if isinstance(part, list):
            return list(map(fill, part))
        if isinstance(part, dict):
            tree = _emptied(part)
            for key, item in part.items():
                if not isinstance(item, str) or item in values:
                    tree[key] = fill(item)
            return tree
        unused.pop(part or "", None)
        return None if part is None else values.get(part)

    tree: dict[Any, Any] = fill(outline)
    tree.update(unused)
    return tree
