"""Collects and names the tensors and objects of a TorchScript module that is being saved.

A `path` is an attribute path from the root module, such as `encoder.cache[0]`. It is None for a
constant in a graph.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from msgspec.structs import replace

from torchcask.errors import UnsupportedError
from torchcask.operators.traits import addresses_storage
from torchcask.schema.arguments import Argument
from torchcask.schema.contents import Contents
from torchcask.schema.manifest import Role
from torchcask.schema.script import Object, Reference, Script, Shapes
from torchcask.tensors.encoding import Home
from torchcask.tensors.packed import is_packed, unpack
from torchcask.tensors.weights import WeightTable
from torchcask.values.arguments import encode_argument


def item_path(path: str | None, key: object) -> str | None:
    # In a weight's name, a dot would stand for a submodule.
    return f"{path}[{str(key).replace('.', '_')}]" if path else None


class ScriptTable:
    """Each method that adds something returns the reference to it.

    Attributes:
        objects: The modules and other objects, each after those that it holds.
        weights: The name, role and tensor of each weight.
    """

    def __init__(self) -> None:
        self.objects: list[Object] = []
        self.weights: list[tuple[str, Role, torch.Tensor]] = []
        self._table = WeightTable(())
        self._named_rows: set[int] = set()  # the tensors that are among `weights`
        # By the address of each packed object, which is kept so that no other gets that address.
        self._packed: dict[int, tuple[str, Any]] = {}

    def add_object(self, type_index: int, values: Iterable[Argument]) -> str:
        self.objects.append(Object(type_index, tuple(values)))
        return str(Reference("object", len(self.objects) - 1))

    def tensor(self, tensor: torch.Tensor, path: str | None, role: Role = "constant") -> str:
        name = path or f"_embedded.{len(self.weights)}"
        row = self._table.tensors.add(tensor, f"weight {name!r}")
        # A parameter or buffer is listed under each of its names, and a constant only once.
        if role != "constant" or row not in self._named_rows:
            self.weights.append((name, role if path else "embedded", tensor))
            self._named_rows.add(row)
        return str(Reference("tensor", row))

    def packed(self, packed: Any, path: str | None, type_of: Callable[[Any], int]) -> str:
        """Adds the weights of a quantized layer. `type_of` gives the row of its type."""
        address = hash(packed)
        if address not in self._packed:
            values: list[Argument] = []
            for name, value in unpack(packed).items():
                inner = path and f"{path}.{name}"
                if is_packed(value):
                    values.append(self.packed(value, inner, type_of))
                elif isinstance(value, torch.Tensor):
                    values.append(self.tensor(value, inner))
                else:
                    values.append(encode_argument(value))
            self._packed[address] = (self.add_object(type_of(packed), values), packed)
        return self._packed[address][0]

    def finish(self, script: Script, shapes: Shapes, home: Home | None = None) -> Contents:
        rows = self._table.add_program("forward", "script", self.weights)
        contents = self._table.finish(home)
        for name, row in rows.items():
            if not self._table.tensors.is_intact(row):
                _refuse_addressing(script, name)
        return replace(contents, programs=[script], details=[shapes])


def _refuse_addressing(script: Script, trimmed: str) -> None:
    """Values flow through attributes and calls here, so any such operator may meet any weight."""
    for operator in filter(addresses_storage, script.operators):
        raise UnsupportedError(
            f"{operator.name} could address the storage of weight {trimmed!r}, of which only the "
            "bytes that weights see are stored. Clone that weight."
        )
