"""The packages whose classes a file names."""

from collections.abc import Iterable, Iterator

from torchcask.schema.arguments import CONTAINERS, Global, Member, Settings
from torchcask.schema.manifest import Subclass
from torchcask.schema.program import Tree


def packages_named_in(values: Iterable[object]) -> set[str]:
    """`values` are tensors' forms, pytrees or arguments. Python's and torch's own do not count."""
    names = {cls.module.partition(".")[0] for value in values for cls in _classes(value)}
    return names - {"torch", "builtins"}


def _classes(value: object) -> Iterator[Global]:
    parts: Iterable[object] = ()
    if isinstance(value, Global):
        yield value
    elif isinstance(value, Member):
        yield value.enum
    elif isinstance(value, Settings):
        parts = (value.cls, *value.items)
    elif isinstance(value, CONTAINERS):
        parts = value.items
    elif isinstance(value, Subclass):
        parts = (value.cls, value.context)
    elif isinstance(value, Tree):
        parts = (value.cls, *value.keys, *value.children)
    for part in parts:
        yield from _classes(part)
