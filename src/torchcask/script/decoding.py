"""From an open file of a TorchScript module to a `ScriptModule`."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch

from torchcask.archive.store import Store
from torchcask.errors import CaskError, InvalidError, UnsupportedError, placed
from torchcask.runtime.options import LoadOptions
from torchcask.schema import arguments as a
from torchcask.schema.arguments import Argument
from torchcask.schema.script import Reference, Script, Shapes, parse_reference
from torchcask.script.bodies import BodyDecoder, Target, link_script
from torchcask.script.classes import TypeDecoder
from torchcask.script.module import adopt, keep_on_meta
from torchcask.script.probes import C
from torchcask.script.shapes import ShapeDecoder
from torchcask.script.sharing import first_of_each_kind
from torchcask.tensors.loading import loading_tensors
from torchcask.values.arguments import decode_argument
from torchcask.values.names import check_name


def load_script(store: Store, options: LoadOptions) -> torch.nn.Module:
    if not torch.jit._state._enabled:
        raise UnsupportedError("it holds TorchScript, which PYTORCH_JIT=0 turns off. Unset that.")
    manifest = store.manifest
    name = store.first_program()
    script = cast("Script", store.program(name))
    options.expect([script])
    targets = link_script(script, options.policy)
    _check_names(script)
    shapes = cast("Shapes", store.details(name)) if options.restore_shapes else None
    placement = options.placement(manifest, [script])
    rows = range(len(manifest.tensors))
    with contextlib.closing(_Builder(script, targets, shapes, placement.changes or {})) as builder:
        with loading_tensors(store, rows, placement) as builder.tensors:
            # Sparse and quantized tensors are there only after the block, and a graph may hold one.
            has_all_tensors = len(builder.tensors) == len(rows)
            if has_all_tensors:
                builder.declare()
        if not has_all_tensors:
            builder.declare()
        module = builder.instantiate()
    has_constants = any(weight.is_constant for weight in manifest.weights)
    if options.device == "meta" and (script.devices() or has_constants):
        keep_on_meta(module)
    return module if options.dtype is None else module.to(options.dtype)


def _check_names(script: Script) -> None:
    """Of the weights and submodules, which become attributes of an `nn.Module`."""
    for stored in script.types:
        for field in stored.fields if stored.kind == "Module" else ():
            if script.is_submodule(field) or field.role != "attribute":
                check_name(field.name, "attribute")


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
        self._objects: list[Any] = []
        self.tensors: dict[int, torch.Tensor] = {}

    def close(self) -> None:
        """The decoder refers back to this object, and that cycle must not hold the weights."""
        vars(self._decoder).clear()
        vars(self).clear()

    def _value(self, argument: Argument) -> Any:
        if self._devices:
            argument = a.map_leaves(argument, self._moved)
        return decode_argument(argument, self._referred)

    def _moved(self, leaf: Argument) -> Argument:
        if isinstance(leaf, a.Device):
            return a.Device(self._devices.get(leaf.name, leaf.name))
        return leaf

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
        for each in self._script.objects:
            stored = self._script.types[each.type]
            jit_type = self._types[each.type]
            if stored.kind == "Module":
                with self._decoder.instantiating():
                    made = C._create_module_with_type(jit_type)
            else:
                made = C._create_object_with_type(jit_type)
            for field, value in zip(stored.fields, each.values, strict=True):
                made.setattr(field.name, self._value(value))
            self._objects.append(made)
        self._decoder.finish()
        return adopt(torch.jit._recursive.wrap_cpp_module(self._objects[-1]))
