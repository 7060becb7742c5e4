"""What differs between the weights of two files, name by name."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from torchcask.archive.store import Store
from torchcask.cli.summary import describe_weights
from torchcask.cli.tensor_diff import Pair, compare_views
from torchcask.records.interface import Progress
from torchcask.schema.manifest import Manifest, View

_COMPARED_FACTS = ("role", "dtype", "shape", "device", "tied_to", "shares_memory_with")


class _Weight(NamedTuple):
    manifest: Manifest
    row: int  # of its tensor
    facts: Mapping[str, Any]


def weight_differences(old: Store, new: Store, progress: Progress) -> Iterator[str]:
    before = _weights(old.manifest)
    after = _weights(new.manifest)
    parts = {name: _pairs(before[name], after[name]) for name in before.keys() & after.keys()}
    every = [pair for pairs in parts.values() for pair in pairs or () if pair]
    changes = dict(compare_views(old, new, every, progress))
    for name, weight in (before | after).items():
        if name in parts:
            found = [*_changed_facts(before[name], weight), *_changed_data(parts[name], changes)]
            if found:
                yield f"{name}: {'; '.join(found)}"
        else:
            change = "removed" if name in before else "added"
            yield f"{name}: {change}, {weight.facts['dtype']}{weight.facts['shape']}"


def _weights(manifest: Manifest) -> dict[str, _Weight]:
    pairs = zip(manifest.weights, describe_weights(manifest), strict=True)
    return {weight.name: _Weight(manifest, weight.tensor, facts) for weight, facts in pairs}


def _changed_facts(old: _Weight, new: _Weight) -> Iterator[str]:
    for key in _COMPARED_FACTS:
        if old.facts[key] != new.facts[key]:
            yield f"{key.replace('_', ' ')} {_shown(old.facts[key])} -> {_shown(new.facts[key])}"
    is_parameter = old.manifest.tensors[old.row].parameter
    are_states = old.manifest.state and new.manifest.state  # A program's roles say it already.
    if are_states and is_parameter != new.manifest.tensors[new.row].parameter:
        yield "Parameter -> Tensor" if is_parameter else "Tensor -> Parameter"
    if _settings(old.manifest, old.row) != _settings(new.manifest, new.row):
        yield "its kind, settings or requires_grad changed"


def _shown(fact: object) -> object:
    return "nothing" if fact is None else fact


def _changed_data(pairs: list[Pair | None] | None, changes: Mapping[Pair, str]) -> Iterator[str]:
    if pairs is None:
        yield "its parts have other shapes"
        return
    for index, pair in enumerate(pairs):
        if pair and pair in changes:
            yield changes[pair] if len(pairs) == 1 else f"part {index}: {changes[pair]}"


def _settings(manifest: Manifest, row: int) -> object:
    """All of a tensor but its elements, its dtype and its shape."""
    tensor = manifest.tensors[row]
    if isinstance(tensor.form, View):
        return tensor.requires_grad
    parts = [_settings(manifest, part) for part in tensor.form.parts]
    return tensor.requires_grad, parts, repr(replace(tensor.form, dtype="", shape=(), parts=()))


def _pairs(old: _Weight, new: _Weight) -> list[Pair | None] | None:
    """Each part of two tensors, where both have data. None if the parts do not correspond."""
    old_views = old.manifest.views(old.row)
    new_views = new.manifest.views(new.row)
    if [view.shape for view in old_views] != [view.shape for view in new_views]:
        # A plain tensor's new shape is told among its facts.
        return [] if len(old_views) == len(new_views) == 1 else None
    pairs: list[Pair | None] = []
    for pair in map(Pair, old_views, new_views):
        old_device = old.manifest.storages[pair.old.storage].device
        new_device = new.manifest.storages[pair.new.storage].device
        pairs.append(None if "meta" in (old_device, new_device) else pair)
    return pairs
