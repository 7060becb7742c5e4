"""Guesses which of a base's storages each changed storage started from.

A wrong guess costs only time: a difference is kept only where it is the smaller form.
"""

import itertools
from collections import Counter, deque
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from torchcask.schema.manifest import Manifest

# So many weights of one shape in one layer are compared by name. That keeps the search linear.
_MOST_COMPARED = 64


class Label(NamedTuple):
    """What the first weight on a storage tells of it."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def kind(self) -> Hashable:
        """An embedding that has gained rows is still of the same kind."""
        return self.dtype, self.shape[1:]

    @property
    def layer(self) -> Hashable:
        return self.kind, tuple(part for part in self.name.split(".") if part.isdigit())

    def tails(self) -> Iterator[Hashable]:
        """Its name, and then that without each further prefix, down to two parts."""
        parts = self.name.split(".")[-_MOST_COMPARED:]
        for start in range(max(len(parts) - 1, 1)):
            yield self.layer, tuple(parts[start:])


def labels_of(manifest: Manifest) -> dict[int, Label]:
    """By row, for the storages that have bytes and a weight."""
    labels: dict[int, Label] = {}
    for weight in manifest.weights:
        for view in manifest.views(weight.tensor):
            storage = manifest.storages[view.storage]
            if storage.size and storage.device != "meta":
                labels.setdefault(view.storage, Label(weight.name, view.dtype, view.shape))
    return labels


def find_partners(
    changed: Mapping[int, Label], base: Mapping[int, Label], taken: set[int]
) -> dict[int, int]:
    """By name if any name is near, and otherwise by order, among those that are not `taken`."""
    by_name = {(label.name, label.kind): row for row, label in base.items()}
    by_tail: dict[Hashable, list[int]] = {}
    by_layer: dict[Hashable, list[int]] = {}
    for row, label in base.items():
        by_layer.setdefault((label.layer, label.shape), []).append(row)
        for tail in label.tails():
            by_tail.setdefault(tail, []).append(row)

    partners = {}
    for row, label in changed.items():
        partner = by_name.get((label.name, label.kind))
        if partner is None:
            # Wrappers such as DDP's and torch.compile's add prefixes. peft also adds inner parts.
            with_tail = next((by_tail[tail] for tail in label.tails() if tail in by_tail), [])
            in_layer = by_layer.get((label.layer, label.shape), [])
            partner = _nearest(label, {each: base[each] for each in _some(with_tail, in_layer)})
        if partner is not None:
            partners[row] = partner

    spare: dict[Hashable, deque[int]] = {}
    for row in sorted(base.keys() - taken - set(partners.values())):
        spare.setdefault((base[row].dtype, base[row].shape), deque()).append(row)
    for row, label in changed.items():
        alike = spare.get((label.dtype, label.shape))
        if row not in partners and alike:
            partners[row] = alike.popleft()
    return partners


def _some(*rows: list[int]) -> Iterator[int]:
    return itertools.chain(*(each[:_MOST_COMPARED] for each in rows))


def _nearest(label: Label, others: Mapping[int, Label]) -> int | None:
    """The one whose name has the most parts in common with this one, if only one has."""
    parts = set(label.name.split("."))
    shared = Counter({row: len(parts & {*other.name.split(".")}) for row, other in others.items()})
    best = shared.most_common(2)
    is_tie = len(best) == 2 and best[0][1] == best[1][1]
    return best[0][0] if best and best[0][1] and not is_tie else None
