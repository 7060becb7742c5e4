"""The weights that share memory, which other formats part."""

from collections.abc import Iterable

from torchcask.errors import listed
from torchcask.schema.manifest import Manifest, Weight


def describe_ties(manifest: Manifest, weights: Iterable[Weight]) -> list[str]:
    names: dict[int, list[str]] = {}  # by storage
    for weight in weights:
        for storage in {view.storage for view in manifest.views(weight.tensor)}:
            names.setdefault(storage, []).append(weight.name)
    return [f"the tie between {listed(group)}" for group in names.values() if len(group) > 1]
