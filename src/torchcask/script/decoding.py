"""From an open file of a TorchScript module to a `ScriptModule`."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch

from torchcask.archive.store import Store
from torchcask.errors import CaskError, InvalidError, placed
from torchcask.operators.policy import Policy
from torchcask.runtime.options import LoadOptions
from torchcask.runtime.script_facts import has_all_constants
from torchcask.runtime.script_restrictions import RESTRICTIONS, Restrictions, restrictions_of
from torchcask.schema.arguments import Argument, move_devices
from torchcask.schema.program import Operator
from torchcask.schema.script import (
    Block,
    Method,
    Object,
    Parameter,
    Reference,
    Script,
    ScriptType,
    Shapes,
    Statement,
    parse_reference,
)
from torchcask.schema.script_sharing import first_of_each_kind
from torchcask.script.bodies import BodyDecoder, Target, link_script
from torchcask.script.classes import TypeDecoder
from torchcask.script.module import adopt
from torchcask.script.probes import C
from torchcask.script.shapes import ShapeDecoder
from torchcask.tensors.loading import loading_tensors
from torchcask.tensors.packed import pack
from torchcask.values.arguments import decode_argument


def load_script_module(store: Store, script: Script, options: LoadOptions) -> torch.nn.Module:
    manifest = store.manifest
    targets = link_script(script, options.policy)
    shapes = (
        cast("Shapes", store.details(store.first_program())) if options.restore_shapes else None
    )
    placement = options.placement(manifest, [script])
    rows = range(len(manifest.tensors))
    with contextlib.closing(_Builder(script, targets, shapes, placement.changes or {})) as builder:
        with loading_tensors(store, rows, placement) as builder.tensors:
            can_start = has_all_constants(script, manifest, builder.tensors)
            if can_start:
                builder.declare()
        if not can_start:
            builder.declare()
        module = builder.instantiate()
        _restrict(module, script, restrictions_of(script, manifest, builder.tensors, options))
    return module


def _restrict(root: torch.nn.Module, script: Script, restrictions: list[Restrictions]) -> None:
    pending = [(root, len(script.objects) - 1)]
    while pending:
        module, row = pending.pop()
        vars(module)[RESTRICTIONS] = restrictions[row]
        for name, child in script.submodules(row):
            pending.append((getattr(module, name), child))


@contextlib.contextmanager
def _torchs_refusals() -> Iterator[None]:
    try:
        yield
    except CaskError:
        raise
    except Exception as error:  # The compiler has failed a check, or a type has refused a value.
        fault = f"{type(error).__name__}: {str(error).strip()[:500]}"
        raise InvalidError(f"TorchScript does not accept the module ({fault})") from error


class _Builder:
    def __init__(
        self,
        script: Script,
        targets: list[Target],
        shapes: Shapes | None,
        devices: Mapping[str, str],
    ) -> None:
        self._script = script
        self._targets = targets
        self._shapes = shapes
        self._devices = devices
        methods = (id(method) for _, method, _ in script.bodies())
        self._shape_rows = dict(zip(methods, shapes.methods, strict=True)) if shapes else {}
        self._first = first_of_each_kind(script, self._shape_rows)
        self._decoder = TypeDecoder(script, self._first, self._value)
        self._types: list[Any] = []
        self._objects: dict[int, Any] = {}
        self.tensors: dict[int, torch.Tensor] = {}

    def close(self) -> None:
        """The decoder refers back to this object, and that cycle must not hold the weights."""
        vars(self._decoder).clear()
        vars(self).clear()

    def _value(self, argument: Argument) -> Any:
        return decode_argument(move_devices(argument, self._devices), self._referred)

    def _referred(self, argument: Argument) -> Any:
        match parse_reference(argument):
            case Reference("tensor", row):
                return self.tensors[row]
            case Reference("object", row):
                return self._objects[row]
            case Reference("member", row, name):
                return self._decoder.member(row, name)
        return decode_argument(argument)

    @_torchs_refusals()
    def declare(self) -> None:
        """Makes the types, and gives their methods their bodies before anything can call them."""
        script = self._script
        for row, each in enumerate(script.objects):
            stored = script.types[each.type]
            if stored.kind == "Packed":  # These come first, as a graph may hold one.
                self._objects[row] = pack(stored.name, list(map(self._value, each.values)))
        self._types = self._decoder.declare_all()
        shapes = ShapeDecoder(self._shapes, self._devices) if self._shapes else None
        bodies = BodyDecoder(script.operators, self._targets, self._types, self._value, shapes)
        for index, (stored, jit_type) in enumerate(zip(script.types, self._types, strict=True)):
            if self._first[index] != index:
                continue
            for method in stored.methods:
                if method.body:
                    graph = C._create_object_with_type(jit_type)._get_method(method.name).graph
                    with placed(f"method {stored.name}.{method.name}"):
                        bodies.fill(graph, method.body, self._shape_rows.get(id(method), ()))

    @_torchs_refusals()
    def instantiate(self) -> torch.nn.Module:
        for row, each in enumerate(self._script.objects):
            stored = self._script.types[each.type]
            jit_type = self._types[each.type]
            if stored.kind == "Packed":
                continue
            if stored.kind == "Module":
                with self._decoder.instantiating():
                    made = C._create_module_with_type(jit_type)
            else:
                made = C._create_object_with_type(jit_type)
            for field, value in zip(stored.fields, each.values, strict=True):
                made.setattr(field.name, self._value(value))
            self._objects[row] = made
        self._decoder.finish()
        return adopt(torch.jit._recursive.wrap_cpp_module(made))


def build_trivial_module() -> None:
    """Raises if this torch lacks a part of the JIT that a load uses."""
    body = Block(inputs=(1, 0), statements=(Statement(0, (1,), (0,)),), outputs=(2,))
    method = Method("forward", (Parameter("x", 0),), 0, body)
    script = Script(
        opset_version={},
        torch_version="",
        operators=(Operator("aten::relu", "aten::relu(Tensor self) -> Tensor"),),
        types=(ScriptType("Tensor"), ScriptType("Module", name="__torch__.M", methods=(method,))),
        objects=(Object(1, ()),),
    )
    with contextlib.closing(_Builder(script, link_script(script, Policy()), None, {})) as builder:
        builder.declare()
        builder.instantiate()
