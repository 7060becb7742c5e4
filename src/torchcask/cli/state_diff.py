"""What differs between two trees of state, apart from the data of their tensors."""

import hashlib
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from torchcask.schema import state as s
from torchcask.state.spelling import Child, children, join_path, spell_value

# Their items have no positions or keys that would say which to compare with which.
_COMPARED_WHOLE = ("set", "frozenset", "range", "slice", "size", "torch_version")


class _Tree:
    def __init__(self, state: s.State) -> None:
        self.containers = state.containers
        self._digests: list[bytes] = []
        for container in state.containers:
            parts = [container.kind, *map(self.identity, container.values())]
            self._digests.append(hashlib.sha256(msgspec.msgpack.encode(parts)).digest())

    def identity(self, value: s.Value) -> bytes:
        """Equal only for equal values of one type. Every tensor counts as equal to every other."""
        if type(value) is s.Reference:
            return self._digests[value.row]
        if type(value) in s.STORED_LEAF_TYPES:
            value = replace(value, tensor=0)  # type: ignore[type-var]
        return msgspec.json.encode(value)

    def container(self, value: s.Value) -> s.Container | None:
        """If it is one whose parts can be compared one by one."""
        if not isinstance(value, s.Reference):
            return None
        found = self.containers[value.row]
        return None if found.kind in _COMPARED_WHOLE or found.kind.endswith("path") else found

    def parts(self, container: s.Container) -> dict[bytes | int, Child]:
        """By key or by index. The attributes come last, under -1."""
        labels = list(map(self.identity, container.keys)) or range(len(container.items))
        return dict(zip([*labels, -1], children(self.containers, container), strict=False))

    def spell(self, value: s.Value) -> str:
        return spell_value(self.containers, value)


def state_differences(old: s.State | None, new: s.State | None) -> Iterator[str]:
    if old is not None and new is not None:
        yield from _Comparison(_Tree(old), _Tree(new)).values(None, old.root, new.root)
    elif old is not new:
        yield "added" if old is None else "removed"


class _Comparison:
    def __init__(self, old: _Tree, new: _Tree) -> None:
        self._old = old
        self._new = new
        self._compared: set[tuple[s.Value, s.Value]] = set()

    def values(self, path: str | None, old: s.Value, new: s.Value) -> Iterator[str]:
        if self._old.identity(old) == self._new.identity(new):
            return
        before = self._old.container(old)
        after = self._new.container(new)
        if before is None or after is None:
            old_text = self._old.spell(old)
            new_text = self._new.spell(new)
            yield _line(path, "changed" if old_text == new_text else f"{old_text} -> {new_text}")
        elif (old, new) not in self._compared:  # What stands under several paths is told once.
            self._compared.add((old, new))
            yield from self._containers(path, before, after)

    def _containers(self, path: str | None, old: s.Container, new: s.Container) -> Iterator[str]:
        if old.kind != new.kind:
            yield _line(path, f"{old.kind} -> {new.kind}")
        elif not isinstance(old.extra, s.Reference) and not isinstance(new.extra, s.Reference):
            setting = "maxlen" if old.kind == "deque" else "default_factory"
            yield from self.values(join_path(path, setting), old.extra, new.extra)
        before = self._old.parts(old)
        after = self._new.parts(new)
        if [key for key in before if key in after] != [key for key in after if key in before]:
            yield _line(path, "its keys are in another order")
        for key, child in (before | after).items():
            inner = join_path(path, child.step)
            if key in before and key in after:
                yield from self.values(inner, before[key].value, child.value)
            elif key in before:
                yield _line(inner, f"removed, {self._old.spell(child.value)}")
            else:
                yield _line(inner, f"added, {self._new.spell(child.value)}")


def _line(path: str | None, change: str) -> str:
    return f"{'the root' if path is None else path}: {change}"
