"""Text for the parts of a stored tree: names, paths and short previews. It needs no torch."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchcask.limits import MAX_NAME_LENGTH, limited_text
from torchcask.schema import state as s
from torchcask.schema.arguments import spell_argument
from torchcask.schema.manifest import Weight

_PREVIEW_LENGTH = 80
_BRACKETS = {"list": "[]", "tuple": "()", "set": "{}", "dict": "{}"}
# Room for the number that tells alike names apart.
_LONGEST_PATH = MAX_NAME_LENGTH - 16


def spell_value(containers: Sequence[s.Container], value: s.Value) -> str:
    """Roughly in Python's notation, and cut short."""
    text = ""
    for word in _words(containers, value):
        text += word
        if len(text) > _PREVIEW_LENGTH:
            return f"{text[:_PREVIEW_LENGTH]}..."
    return text


def _words(containers: Sequence[s.Container], value: s.Value) -> Iterator[str]:
    if not isinstance(value, s.Reference):
        yield _spell_leaf(value)
        return
    container = containers[value.row]
    brackets = _BRACKETS.get(container.kind)
    yield brackets[0] if brackets else f"{container.kind}("
    for index, item in enumerate(container.items):
        if index:
            yield ", "
        if container.keys:
            yield from _words(containers, container.keys[index])
            yield ": "
        yield from _words(containers, item)
    yield brackets[1] if brackets else ")"


def _spell_leaf(leaf: s.Value) -> str:
    match leaf:
        case str():
            return repr(leaf[:_PREVIEW_LENGTH])
        case None | int() | float():
            return repr(leaf)
        case s.EscapedText():
            return f"'{leaf.escaped[:_PREVIEW_LENGTH]}'"
        case s.BigInt():
            return f"0x{leaf.digits[:_PREVIEW_LENGTH]}".replace("0x-", "-0x")
        case s.Bytes():
            start = leaf.data[:_PREVIEW_LENGTH]
            return f"bytearray({start!r})" if leaf.mutable else repr(start)
        case s.TensorLeaf():
            return "<tensor>"
        case s.ArrayLeaf():
            return "<array>"
        case s.LongBytes():
            return "<bytes>"
        case s.ArrayType():
            return f"numpy.dtype({leaf.code!r})"
        case s.ArrayScalar():
            return _spell_scalar(leaf)
    return spell_argument(leaf)  # type: ignore[arg-type]


def _spell_scalar(scalar: s.ArrayScalar) -> str:
    import numpy as np

    try:
        (number,) = np.frombuffer(scalar.data, scalar.dtype.code)
        return repr(number)
    except (TypeError, ValueError, SystemError):  # It is empty, or it is no value of its dtype.
        return f"<{scalar.dtype.code} scalar>"


class Child(NamedTuple):
    step: str | None  # in a dotted path; None if it stands for its container
    value: s.Value


def children(containers: Sequence[s.Container], container: s.Container) -> Iterator[Child]:
    """A container's items, and then its attributes."""
    for index, item in enumerate(container.items):
        if container.keys:
            yield Child(_spell_key(containers, container.keys[index]), item)
        else:
            yield Child(None if container.kind == "tensor_with_attributes" else str(index), item)
    if isinstance(container.extra, s.Reference):
        yield Child(None, container.extra)


def _spell_key(containers: Sequence[s.Container], key: s.Value) -> str:
    return key[:_LONGEST_PATH] if isinstance(key, str) else spell_value(containers, key)


def join_path(path: str | None, step: str | None) -> str | None:
    """The root's path is None."""
    if step is None or path is None:
        return path if step is None else step
    return f"{path}.{step}"[:_LONGEST_PATH]


def name_leaves(state: s.State) -> list[Weight]:
    """A name for each tensor and array, wherever it stands. `state` must be verified.

    The name is its dotted path. Where two paths are spelled alike, the later gets a number.
    """
    holds_data: list[bool] = []
    for container in state.containers:
        values = container.tagged_values()
        holds_data.append(any(_holds_data(value, holds_data) for value in values))
    leaves: list[s.StoredLeaf] = []

    def paths(path: str | None, value: s.Value) -> Iterator[str]:
        if isinstance(value, s.Reference):
            for child in children(state.containers, state.containers[value.row]):
                if _holds_data(child.value, holds_data):
                    yield from paths(join_path(path, child.step), child.value)
        elif isinstance(value, s.StoredLeaf):
            leaves.append(value)
            yield "state" if path is None else path

    names = _distinct(list(limited_text("the names of the tensors", paths(None, state.root))))
    return [
        Weight(name, "tensor" if type(leaf) is s.TensorLeaf else "array", leaf.tensor)
        for name, leaf in zip(names, leaves, strict=True)
    ]


def _holds_data(value: s.Value, containers_do: Sequence[bool]) -> bool:
    if type(value) is s.Reference:
        return containers_do[value.row]
    return type(value) in s.STORED_LEAF_TYPES


def _distinct(paths: list[str]) -> list[str]:
    taken = set(paths)
    numbers: dict[str, int] = {}
    names = []
    for path in paths:
        name = path
        if path in numbers:
            while name in taken:
                numbers[path] += 1
                name = f"{path}#{numbers[path]}"
            taken.add(name)
        numbers.setdefault(path, 1)
        names.append(name)
    return names
