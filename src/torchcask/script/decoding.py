"""From an open file of a TorchScript module to a `ScriptModule`."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from torchcask.archive.reading import Archive
from torchcask.errors import CaskError, InvalidError, UnsupportedError, placed
from torchcask.operators.linking import check_opsets
from torchcask.operators.policy import Policy
from torchcask.runtime.attributes import check_name
from torchcask.runtime.loading import device_changes
from torchcask.schema import arguments as a
from torchcask.schema.arguments import Argument
from torchcask.schema.script import Script, Shapes
from torchcask.script.bodies import BodyDecoder, Target, link_script
from torchcask.script.classes import TypeDecoder
from torchcask.script.module import adopt, keep_on_meta
from torchcask.script.probes import C
from torchcask.script.shapes import ShapeDecoder
from torchcask.script.sharing import first_of_each_kind
from torchcask.tensors.loading import Placement, loading_tensors
from torchcask.values.arguments import decode_argument


def load_script(
    archive: Archive,
    device: str | None,
    dtype: torch.dtype | None,
    mmap: bool,
    policy: Policy,
    opsets: Mapping[str, int] | None,
    restore_shapes: bool,
) -> torch.nn.Module:
    if not torch.jit._state._enabled:
        raise UnsupportedError("it holds TorchScript, which PYTORCH_JIT=0 turns off. Unset that.")
    (name,) = archive.programs
    script, manifest = archive.program(name), archive.manifest
    assert isinstance(script, Script)
    check_opsets(script.opset_version, script.operators, opsets)
    policy.expect(script.operators)
    targets = link_script(script, policy)
    for stored in script.types:
        for field in stored.fields if stored.kind == "Module" else ():
            if field.role != "attribute" or script.types[field.type].kind.startswith("Module"):
                check_name(field.name, "attribute")
    shapes = archive.details(name) if restore_shapes else None
    devices = device_changes(manifest, [script], device)
    rows = range(len(manifest.tensors))
    builder = _Builder(script, targets, shapes if isinstance(shapes, Shapes) else None, devices)
    reading = loading_tensors(archive, rows, Placement(device, devices), mmap, script.operators)
    with contextlib.closing(builder):
        with reading as builder.tensors:
            # Sparse and quantized tensors are there only after the block, and a graph may hold one.
            is_early = len(builder.tensors) == len(rows)
            if is_early:
                builder.attempt(builder.declare)
        if not is_early:
            builder.attempt(builder.declare)
        module: torch.nn.Module = builder.attempt(builder.instantiate)
    if device == "meta" and (script.devices() or any(w.is_constant for w in manifest.weights)):
        keep_on_meta(module)
    return module if dtype is None else module.to(dtype)


class _Builder:
    def __init__(
        self,
        script: Script,
        targets: list[Target],
        shapes: Shapes | None,
        devices: Mapping[str, str],
    ) -> None:
        self._script, self._targets, self._shapes, self._devices = script, targets, shapes, devices
        methods = (id(method) for _, method, _ in script.bodies())
        self._rows = dict(zip(methods, shapes.methods, strict=True)) if shapes else {}
        self._first = first_of_each_kind(script, self._rows)
        self._decoder = TypeDecoder(script, self._first, self._value)
        self._types: list[Any] = []
        self._objects: list[Any] = []
        self.tensors: dict[int, torch.Tensor] = {}

    def close(self) -> None:
        """The decoder refers back to this object, and that cycle must not hold the weights."""
        vars(self._decoder).clear()
        vars(self).clear()

    def attempt(self, step: Any) -> Any:
        try:
            return step()
        except CaskError:
            raise
        except Exception as error:  # the compiler's checks, or a value that its type refuses
            fault = f"{type(error).__name__}: {str(error).strip()[:500]}"
            raise InvalidError(f"TorchScript does not accept the module ({fault})") from error

    def _value(self, argument: Argument) -> Any:
        if self._devices:
            argument = a.map_leaves(argument, self._moved)
        return decode_argument(argument, self._referred)

    def _moved(self, leaf: Argument) -> Argument:
        return (
            a.Device(self._devices.get(leaf.name, leaf.name))
            if isinstance(leaf, a.Device)
            else leaf
        )

    def _referred(self, reference: Argument) -> Any:
        if not isinstance(reference, str):
            return decode_argument(reference)
        kind, _, rest = reference.partition(":")
        if kind == "member":
            number, _, name = rest.partition(".")
            return self._decoder.member(int(number), name)
        return self.tensors[int(rest)] if kind == "tensor" else self._objects[int(rest)]

    def declare(self) -> None:
        """Makes the types, and gives their methods their bodies before anything can call them."""
        script = self._script
        self._types = self._decoder.declare_all()
        shapes = ShapeDecoder(self._shapes, self._devices) if self._shapes else None
        bodies = BodyDecoder(script.operators, self._targets, self._types, self._value, shapes)
        for index, (stored, jit_type) in enumerate(zip(script.types, self._types, strict=True)):
            for method in stored.methods if self._first[index] == index else ():
                if method.body:
                    graph = C._create_object_with_type(jit_type)._get_method(method.name).graph
                    with placed(f"method {stored.name}.{method.name}"):
                        bodies.fill(graph, method.body, self._rows.get(id(method), ()))

    def instantiate(self) -> Any:
        for each in self._script.objects:
            stored, jit_type = self._script.types[each.type], self._types[each.type]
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
