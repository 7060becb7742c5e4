"""Names the weights of one or several programs, and puts the manifest together."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import torch

from torchcask import compat
from torchcask.errors import UnsupportedError, UsageError
from torchcask.limits import MAX_NESTING, check_limit
from torchcask.schema.manifest import Entry, Manifest, Role, Weight
from torchcask.schema.program import Program
from torchcask.tensors.encoding import TensorTable
from torchcask.version import __version__


class WeightTable:
    """One namespace for all programs. A name that is taken by another tensor moves aside."""

    def __init__(self, program_names: Iterable[str]) -> None:
        self.tensors = TensorTable()
        self._programs = set(program_names)
        self._weights: list[Weight] = []
        self._places: dict[str, int] = {}
        self._modules: set[str] = set()
        self._entries: list[Entry] = []

    def add_program(
        self,
        name: str,
        kind: Literal["export", "script"],
        weights: Iterable[tuple[str, Role, torch.Tensor]],
    ) -> dict[str, int]:
        """Returns the tensor's row for each name that the program uses."""
        places = {}
        for local, role, tensor in weights:
            places[local] = self._place(name, Weight(local, role, self.tensors.add(tensor, local)))
        self._entries.append(Entry(name, kind, places))
        return {local: self._weights[place].tensor for local, place in places.items()}

    def _place(self, program: str, weight: Weight) -> int:
        name, aside = weight.name, program
        while True:
            parts = name.split(".")
            modules = {".".join(parts[:end]) for end in range(1, len(parts))}
            if name in self._places:
                there = self._weights[self._places[name]]
                if there.role == weight.role and self.tensors.same(there.tensor, weight.tensor):
                    return self._places[name]
            elif not (
                name in self._modules or name in self._programs or modules & self._places.keys()
            ):
                break
            aside += "_"
            name = f"{aside}weights.{weight.name}"
        self._modules |= modules
        self._places[name] = len(self._weights)
        self._weights.append(Weight(name, weight.role, weight.tensor))
        return self._places[name]

    def manifest(self, metadata: Mapping[str, Any] | None) -> Manifest:
        """Call `tensors.finish()` first."""
        return Manifest(
            __version__,
            compat.TORCH_VERSION,
            checked_metadata(metadata),
            tuple(self._entries),
            tuple(self._weights),
            tuple(self.tensors.tensors),
            tuple(self.tensors.storages),
        )


def program_weights(
    program: Program,
    state: Mapping[str, Any],
    constants: Mapping[str, Any],
    embedded: Mapping[str, Any] | None = None,
) -> Iterator[tuple[str, Role, Any]]:
    """An exported program's tensors with their roles. Its transient buffers are constants."""
    roles: dict[str | None, Any] = {each.target: each.role for each in program.inputs}
    for name, tensor in state.items():
        is_parameter = isinstance(tensor, torch.nn.Parameter) and roles.get(name) != "buffer"
        yield name, "parameter" if is_parameter else "buffer", tensor
    for name, tensor in constants.items():
        if name not in state:
            yield name, roles.get(name, "constant"), tensor
    for name, tensor in (embedded or {}).items():
        yield name, "embedded", tensor


def checked_metadata(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    if metadata is not None and not isinstance(metadata, Mapping):
        raise UsageError(f"metadata is a {type(metadata).__name__}. Give a dict.")
    plain: dict[str, Any] = _plain(metadata or {}, "metadata", 0)
    return plain


def _plain(value: Any, place: str, depth: int) -> Any:
    """`value` in JSON's own types."""
    check_limit("the nesting of the metadata", depth, MAX_NESTING)
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {str(k): _plain(v, f"{place}[{k!r}]", depth + 1) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, f"{place}[{at}]", depth + 1) for at, item in enumerate(value)]
    try:
        if not isinstance(value, Mapping):
            return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        pass
    raise UnsupportedError(
        f"{place} is {value!r:.80}, which JSON cannot hold. Use strings, finite numbers, booleans, "
        "None, lists, and dicts with string keys."
    )
