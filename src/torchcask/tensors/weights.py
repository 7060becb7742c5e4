"""Names the weights of one or several programs."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import torch
from msgspec.structs import replace

from torchcask.schema.contents import Contents
from torchcask.schema.manifest import Entry, Role, Weight
from torchcask.tensors.encoding import Home, TensorTable


class LiveWeight(NamedTuple):
    name: str  # that its program uses
    role: Role
    tensor: torch.Tensor


class WeightTable:
    """One namespace for all programs. A name that is taken by another tensor moves aside."""

    def __init__(self, program_names: Iterable[str]) -> None:
        self.tensors = TensorTable()
        self._programs = set(program_names)
        self._weights: list[Weight] = []
        self._rows: dict[str, int] = {}  # of `_weights`, by name
        self._modules: set[str] = set()  # the paths above those names
        self._entries: list[Entry] = []

    def add_program(
        self,
        name: str,
        kind: Literal["export", "script"],
        weights: Iterable[tuple[str, Role, torch.Tensor]],
    ) -> dict[str, int]:
        """Returns the tensor's row for each name that the program uses."""
        rows = {}
        for local, role, tensor in weights:
            weight = Weight(local, role, self.tensors.add(tensor, f"weight {local!r}"))
            rows[local] = self._add(weight, name)
        self._entries.append(Entry(name, kind, rows))
        return {local: self._weights[row].tensor for local, row in rows.items()}

    def _add(self, weight: Weight, program: str) -> int:
        name = weight.name
        prefix = program
        while not self._is_free(name):
            if name in self._rows and self._is_same(self._weights[self._rows[name]], weight):
                return self._rows[name]
            prefix += "_"
            name = f"{prefix}weights.{weight.name}"
        self._modules |= _paths_above(name)
        self._rows[name] = len(self._weights)
        self._weights.append(replace(weight, name=name))
        return self._rows[name]

    def _is_free(self, name: str) -> bool:
        is_taken = name in self._rows or name in self._modules or name in self._programs
        return not is_taken and not _paths_above(name) & self._rows.keys()

    def _is_same(self, one: Weight, other: Weight) -> bool:
        return one.role == other.role and self.tensors.same(one.tensor, other.tensor)

    def finish(self, home: Home | None = None) -> Contents:
        """A file with the weights and the programs' entries, and as yet without the programs."""
        contents = self.tensors.finish(self._weights, home)
        return replace(contents, manifest=replace(contents.manifest, programs=tuple(self._entries)))


def _paths_above(name: str) -> set[str]:
    parts = name.split(".")
    return {".".join(parts[:end]) for end in range(1, len(parts))}
