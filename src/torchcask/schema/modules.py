"""Makes the manifest's table of modules for exported programs."""

from collections.abc import Iterable

from msgspec.structs import replace

from torchcask.schema.details import Details
from torchcask.schema.manifest import Module, ModuleTree


def module_table(weights: Iterable[str], programs: Iterable[Details]) -> tuple[Module, ...]:
    """The modules that hold weights of these names. Each has its class, if the programs agree."""
    tree = ModuleTree()
    tree.add_owners(weights)
    classes: dict[int | None, set[str]] = {}
    for details in programs:
        for frame in details.modules:
            classes.setdefault(tree.find(frame.path), set()).add(frame.cls)
    for row, names in classes.items():
        if row is not None and len(names) == 1:
            tree.modules[row] = replace(tree.modules[row], cls=names.pop())
    return tuple(tree.modules)
