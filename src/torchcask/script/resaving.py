"""A TorchScript module that `load` returned, back to a file's contents."""

from collections.abc import Mapping
from typing import cast

from msgspec.structs import replace

from torchcask.archive.store import Store
from torchcask.schema.contents import Contents
from torchcask.schema.script import Script, Shapes
from torchcask.script.encoding import encode_script
from torchcask.script.module import LoadedScriptModule


def encode_script_module(
    module: LoadedScriptModule, origin: Store, opset_version: Mapping[str, int] | None
) -> Contents:
    """Its attributes and submodules may have changed, so it is encoded like any other."""
    name = origin.first_program()
    stored = cast("Script", origin.program(name))
    if opset_version is None:
        opset_version = stored.opset_version
    contents = encode_script(module, opset_version)
    were_restored = any(cast("Shapes", contents.details[0]).methods)
    if were_restored:
        return contents
    script = cast("Script", contents.programs[0])
    shapes = _with_input_shapes(script, stored, cast("Shapes", origin.details(name)))
    return replace(contents, details=[shapes])


def _with_input_shapes(script: Script, stored: Script, shapes: Shapes) -> Shapes:
    """Shapes for `script` in which the root's inputs have those that they were traced with."""
    traced = {
        method.name: rows[: len(body.inputs)]
        for (owner, method, body), rows in zip(stored.bodies(), shapes.methods, strict=True)
        if owner is stored.root and rows
    }
    methods: list[tuple[int | None, ...]] = []
    for owner, method, body in script.bodies():
        inputs = traced.get(method.name, ()) if owner is script.root else ()
        others = len(body.value_types()) - len(inputs) if inputs else 0
        methods.append((*inputs, *[None] * others))
    return Shapes(shapes.shapes, tuple(methods))
