"""Makes a script's modules and other objects, and gives them their attributes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from torchcask.errors import InputError, InvalidError
from torchcask.modules.layers import blank_module
from torchcask.runtime.options import LoadOptions
from torchcask.runtime.script_restrictions import RESTRICTIONS, restrictions_of
from torchcask.schema.arguments import Argument
from torchcask.schema.manifest import Manifest
from torchcask.schema.script import Object, Reference, Script
from torchcask.tensors.packed import pack
from torchcask.transpile.program import FLAT_WEIGHTS, Blueprint, Program


def build_tree(
    program: Program,
    manifest: Manifest,
    tensors: Mapping[int, torch.Tensor],
    integers: Mapping[Argument, int],
    options: LoadOptions,
) -> nn.Module:
    """Compiles the program, and returns the root. Only packing reads the tensors' data."""
    script = program.script
    made: dict[str, Any] = {str(Reference("tensor", row)): each for row, each in tensors.items()}
    _make_parameters(script, made)
    references = [str(Reference("object", row)) for row in range(len(script.objects))]
    # Packed weights come first, as the code may hold some.
    for reference, each in zip(references, script.objects, strict=True):
        stored = script.types[each.type]
        if stored.kind == "Packed":
            made[reference] = pack(stored.name, [program.value(v, made.get) for v in each.values])
    program.compile(made, integers)
    restrictions = restrictions_of(script, manifest, tensors, options)
    for reference, each, own in zip(references, script.objects, restrictions, strict=True):
        blueprint = program.blueprints.get(each.type)
        if blueprint is None:
            continue
        values = _values(blueprint, each, made)
        if blueprint.stored.kind == "Module":
            made[reference] = _module(blueprint, values)
            vars(made[reference])[RESTRICTIONS] = own
        else:
            made[reference] = object.__new__(blueprint.cls)
            vars(made[reference]).update(values)
    root: nn.Module = made[references[-1]]
    return root


def _make_parameters(script: Script, tensors: dict[str, Any]) -> None:
    """torch's loader gives plain tensors for parameters, and so a converted file has those."""
    for each in script.objects:
        for field, value in zip(script.types[each.type].fields, each.values, strict=False):
            if field.role == "parameter" and isinstance(value, str) and value in tensors:
                tensor = tensors[value]
                if not isinstance(tensor, nn.Parameter):
                    tensors[value] = nn.Parameter(tensor, tensor.requires_grad)


def _values(blueprint: Blueprint, stored: Object, made: Mapping[str, Any]) -> dict[str, Any]:
    program = blueprint.program
    values = {}
    for (name, field), argument in zip(blueprint.fields.items(), stored.values, strict=True):
        value = program.value(argument, made.get)
        convert = program.named_tuple_converter(field.type)
        try:
            values[name] = convert(value) if convert else value
        except InputError:
            raise InvalidError(f"the attribute {name!r} does not fit its type") from None
    return values


def _module(blueprint: Blueprint, values: Mapping[str, Any]) -> nn.Module:
    module = blank_module(blueprint.cls)
    module.__dict__["training"] = False  # A frozen module has no flag.
    for name, field in blueprint.fields.items():
        if blueprint.program.script.is_submodule(field):
            module._modules[name] = values[name]
        elif field.role == "parameter":
            module._parameters[name] = values[name]
        elif field.role == "buffer":
            module._buffers[name] = values[name]
        elif name != FLAT_WEIGHTS or not blueprint.derives_flat_weights:
            vars(module)[name] = values[name]
    return module
