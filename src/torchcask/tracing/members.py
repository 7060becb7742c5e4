"""Chooses which of a module's attributes a file keeps: its weights, and its settings."""

import re
from collections.abc import Iterator, Mapping, Set
from typing import NamedTuple

import torch
from torch import nn

from torchcask.modules.building import FUNCTION_SETTING
from torchcask.operators.functions import name_function
from torchcask.schema import arguments as a
from torchcask.schema import model as m
from torchcask.schema.manifest import Role
from torchcask.tracing.attributes import DERIVED, attribute_tables, is_setting
from torchcask.tracing.inventory import blueprint_of, class_of, layer_base
from torchcask.values.arguments import encode_argument
from torchcask.values.names import is_taken

_MOST_NUMBERS = 16  # in a tuple that is stored although no code needs it
_PATH = re.compile(r"[/\\]")


class Member(NamedTuple):
    name: str
    role: Role
    tensor: torch.Tensor


class Members(NamedTuple):
    """One module, and what the traces have shown of its attributes."""

    module: nn.Module
    is_traced: bool
    needed: Set[str]  # by the traced code
    asked: Set[str]  # of any module, by code that is not traced
    written: Set[str]  # by a call, and so perhaps left from an earlier one
    constants: Mapping[str, torch.Tensor]  # that its code has found elsewhere

    def instance(self, cls: int) -> m.Instance:
        module = self.module
        return m.Instance(
            cls,
            settings=dict(self._settings()),
            parameters=_order(module._parameters),
            buffers=_order(module._buffers),
            children=_order(module._modules),
        )

    def _settings(self) -> Iterator[tuple[str, a.Argument]]:
        module = self.module
        inherited = set(self.needed).difference(
            module._parameters, module._buffers, module._modules
        )
        values = vars(module) | {name: getattr(module, name, None) for name in sorted(inherited)}
        if m.HELD in self.needed:
            values[m.HELD] = True
        for name, value in values.items():
            if is_taken(name) or name in DERIVED or not self._keeps(name, value):
                continue
            if is_setting(value) and not callable(getattr(type(module), name, None)):
                yield name, encode_argument(value)
            elif name == FUNCTION_SETTING and not self.is_traced and name_function(value):
                yield name, a.Global(*str(name_function(value)).split(".", 1))

    def _keeps(self, name: str, value: object) -> bool:
        """A layer keeps all its plain values. Another module keeps its public numbers."""
        if name in self.needed:
            return True
        if self.is_traced and name in self.written:
            return False
        if name in self.asked or blueprint_of(self.module):
            return True
        if layer_base(class_of(self.module)) is not nn.Module:
            return not (isinstance(value, str) and _PATH.search(value))
        items = value if type(value) is tuple and len(value) <= _MOST_NUMBERS else (value,)
        are_numbers = all(type(item) in (bool, int, float, type(None)) for item in items)
        return are_numbers and not name.startswith("_")

    def weights(self) -> Iterator[Member]:
        module = self.module
        for name, parameter in module._parameters.items():
            if parameter is not None:
                yield Member(name, "parameter", parameter)
        for name, buffer in module._buffers.items():
            if buffer is not None:
                is_persistent = name not in module._non_persistent_buffers_set
                yield Member(name, "buffer" if is_persistent else "transient", buffer)
        may_be_asked = not self.is_traced or blueprint_of(module)
        for name, value in vars(module).items():
            is_read = name in self.needed or (may_be_asked and name in self.asked)
            if is_read and isinstance(value, torch.Tensor):
                yield Member(name, "constant", value if value.is_leaf else value.detach())
        for name, constant in self.constants.items():
            if name not in vars(module):
                yield Member(name, "constant", constant)


def _order(table: Mapping[str, object]) -> tuple[str, ...]:
    return tuple(table) if any(each is None for each in table.values()) else ()


def aliases_of(module: nn.Module, asked: Set[str]) -> dict[str, str]:
    """A wrapper may pass on attributes of what it wraps, as a LoRA layer does `weight`."""
    found: dict[str, str] = {}
    for name in sorted(set(asked).difference(*attribute_tables(module))):
        try:
            value = getattr(module, name)
        except Exception:  # A property may raise anything.
            continue
        for path, inner in module.named_modules():
            if path and any(
                name in each and each[name] is value for each in attribute_tables(inner)
            ):
                found.setdefault(name, path)
    return found
