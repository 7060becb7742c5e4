"""What other formats cannot hold, as their warnings say it."""

from collections.abc import Iterable

from torchcask.errors import listed
from torchcask.schema.manifest import STATE_DICT_ROLES, Manifest, Weight


def describe_ties(manifest: Manifest, weights: Iterable[Weight]) -> list[str]:
    names: dict[int, list[str]] = {}  # by storage
    for weight in weights:
        for storage in {view.storage for view in manifest.views(weight.tensor)}:
            names.setdefault(storage, []).append(weight.name)
    return [f"the tie between {listed(group)}" for group in names.values() if len(group) > 1]


def all_but_state(manifest: Manifest) -> list[str]:
    """What a format of only state loses, apart from the metadata."""
    losses = []
    if manifest.programs:
        losses.append("the program: it holds weights only")
        others = [each.name for each in manifest.weights if each.role not in STATE_DICT_ROLES]
        if others:
            losses.append(f"what is not in the state dict: {listed(others)}")
    if manifest.files:
        losses.append(f"the attached files: {listed(file.name for file in manifest.files)}")
    return losses
