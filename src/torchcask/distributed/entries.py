"""A file's tensors and plain values, under the flat names that torch's planners ask for."""

from collections.abc import Iterator
from typing import NamedTuple

from torchcask.archive.store import Store
from torchcask.distributed.outlines import Path, name_of
from torchcask.errors import UnsupportedError
from torchcask.limits import limited_text
from torchcask.schema import state as s
from torchcask.state.decoding import decode_keys


class Entry(NamedTuple):
    path: Path
    value: s.Value


def entries_of(store: Store, state: s.State | None) -> dict[str, Entry]:
    """Without a dict at the root, the names are those of `Archive.tensors`."""
    root = _container(state, state.root) if state else None
    if state is None or root is None or root.kind not in s.DICT_KINDS:
        weights = store.manifest.weights
        return {each.name: Entry((each.name,), s.TensorLeaf(each.tensor)) for each in weights}
    entries = list(_entries(state, (), state.root))
    names = limited_text("the names of the values", (name_of(entry.path) for entry in entries))
    found = dict(zip(names, entries, strict=True))
    if len(found) < len(entries):
        twice = next(entry for entry in entries if found[name_of(entry.path)] is not entry)
        raise UnsupportedError(
            f"two of its values would have the flat name {name_of(twice.path)!r}. Read it with "
            "torchcask.load_state."
        )
    return found


def _entries(state: s.State, path: Path, value: s.Value) -> Iterator[Entry]:
    container = _container(state, value)
    if container is None or not _is_flattened(state, container):
        yield Entry(path, value)
    elif container.kind == "tensor_with_attributes":
        yield from _entries(state, path, container.items[0] if container.items else None)
    elif container.kind == "list":
        for index, item in enumerate(container.items):
            yield from _entries(state, (*path, index), item)
    else:
        for key, item in zip(decode_keys(state, container), container.items, strict=True):
            yield from _entries(state, (*path, str(key)), item)


def _container(state: s.State, value: s.Value) -> s.Container | None:
    return state.containers[value.row] if type(value) is s.Reference else None


def _is_flattened(state: s.State, container: s.Container) -> bool:
    """torch takes apart every dict, a list that holds a dict or a tensor, and no tuple."""
    if container.kind != "list":
        return container.kind in (*s.DICT_KINDS, "tensor_with_attributes")
    for item in container.tagged_values():
        inner = _container(state, item)
        if type(item) is s.TensorLeaf or (inner and _is_flattened(state, inner)):
            return True
    return False
