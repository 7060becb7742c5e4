"""All that the traces so far have shown."""

import copy

import msgspec
import torch
from msgspec.structs import replace
from torch import nn

from torchcask.schema.model import Method
from torchcask.schema.program import Operator
from torchcask.tracing.inventory import Attribute
from torchcask.tracing.merging import ConflictError, merge, pruned
from torchcask.tracing.recorder import Trace

_key = msgspec.json.Encoder().encode


class ModuleConflictError(Exception):
    def __init__(self, module: nn.Module) -> None:
        self.module = module


class Findings:
    """Never changed, so that an attempt that fails leaves no mark. Keys are the ids of modules."""

    def __init__(self) -> None:
        self.methods: dict[int, dict[str, Method]] = {}
        self.constants: dict[int, dict[str, torch.Tensor]] = {}
        self.operators: dict[str, Operator] = {}
        self.baked: frozenset[Attribute] = frozenset()
        self.needed: frozenset[Attribute] = frozenset()
        self.written: frozenset[Attribute] = frozenset()
        self.concerns: frozenset[str] = frozenset()
        self.thresholds: frozenset[tuple[int, int]] = frozenset()
        self.mode_readers: frozenset[int] = frozenset()
        self.untrainable: dict[int, str] = {}  # with the reason
        # Alike modules have equal traces, and these caches give them one object for their code.
        self._merged: dict[tuple[int, bytes], Method] = {}
        self._pruned: dict[int, Method] = {}
        self._interned: dict[bytes, Method] = {}

    def with_trace(self, trace: Trace) -> "Findings":
        new = copy.copy(self)
        new.methods = {key: dict(methods) for key, methods in self.methods.items()}
        for module, method in trace.calls:
            methods = new.methods.setdefault(id(module), {})
            try:
                methods[method.name] = self._merge(methods.get(method.name), method)
            except ConflictError:
                raise ModuleConflictError(module) from None
        owners = self.constants.keys() | trace.constants.keys()
        new.constants = {key: self.constants.get(key, {}) | trace.constants[key] for key in owners}
        new.operators = self.operators | trace.operators
        new.baked = self.baked | trace.baked
        new.needed = self.needed | trace.needed
        new.written = self.written | trace.written
        new.concerns = self.concerns | trace.concerns
        new.thresholds = self.thresholds | trace.thresholds
        new.mode_readers = self.mode_readers | trace.mode_readers
        return new

    def without_training(self, reasons: dict[int, str]) -> "Findings":
        new = copy.copy(self)
        new.untrainable = self.untrainable | reasons
        return new

    def _merge(self, old: Method | None, new: Method) -> Method:
        key = (id(old), _key(new))
        if key not in self._merged:
            if old:
                optional = tuple(dict.fromkeys(old.optional + new.optional))
                new = replace(old, body=merge(old.body, new.body), optional=optional)
            self._merged[key] = new
        return self._merged[key]

    def finished(self, method: Method) -> Method:
        """The method as it is stored. Equal ones are one object."""
        if id(method) not in self._pruned:
            lean = replace(method, body=pruned(method.body))
            self._pruned[id(method)] = self._interned.setdefault(_key(lean), lean)
        return self._pruned[id(method)]
