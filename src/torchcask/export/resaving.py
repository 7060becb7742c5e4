"""A module that `load` made of exported programs, back to a file's contents. Nothing is traced."""

from collections.abc import Mapping
from typing import cast

import torch
from msgspec.structs import replace

from torchcask.archive.store import Store
from torchcask.errors import UnsupportedError
from torchcask.export.addressing import check_addressing
from torchcask.operators.linking import opsets
from torchcask.runtime.module import LoadedModule
from torchcask.runtime.plan import Plan
from torchcask.runtime.retarget import retarget_type
from torchcask.schema import manifest as m
from torchcask.schema.contents import Contents
from torchcask.schema.details import Details
from torchcask.schema.program import Program, TensorType
from torchcask.tensors.encoding import TensorTable
from torchcask.values.names import HOOK_TABLES


def encode_loaded_module(
    module: LoadedModule, origin: Store, opset_version: Mapping[str, int] | None
) -> Contents:
    plan = module._torchcask
    stored = plan.manifest
    _refuse_code(module)
    table = TensorTable()
    weights = []
    for weight, tensor in zip(stored.weights, plan.slots.get(module), strict=True):
        row = table.add(tensor, f"weight {weight.name!r}")
        _check_shape(weight, tensor, stored)
        weights.append(replace(weight, tensor=row))
    contents = table.finish(weights)
    manifest = replace(contents.manifest, programs=stored.programs, modules=_modules(module))
    programs = []
    details = []
    for entry in stored.programs:
        program = plan.retargeted(cast("Program", origin.program(entry.name)))
        if opset_version is not None:
            program = replace(program, opset_version=opsets(opset_version))
        rows = {name: weights[index].tensor for name, index in entry.weights.items()}
        check_addressing(program, rows, table)
        described = _retargeted(cast("Details", origin.details(entry.name)), plan)
        programs.append(program)
        details.append(_with_weight_types(described, program, rows, manifest))
    return Contents(manifest, contents.payloads, programs, details)


def _refuse_code(module: LoadedModule) -> None:
    """A file without it would give other results than the module does."""
    has_hook = any(getattr(module, hooks) for hooks in HOOK_TABLES)
    if has_hook or "forward" in vars(module):
        what = "a hook" if has_hook else "a replaced forward"
        raise UnsupportedError(
            f"the module has {what}, and a file holds no Python code. Remove it; or, to keep its "
            "work, save torch.export.export(module, args)."
        )


def _check_shape(weight: m.Weight, tensor: torch.Tensor, stored: m.Manifest) -> None:
    """Assigning to a tensor's `data` passes by the module's own checks."""
    shape = stored.tensors[weight.tensor].form.shape
    if weight.role == "parameter" and tuple(tensor.shape) != shape:
        raise UnsupportedError(
            f"weight {weight.name!r} has the shape {list(tensor.shape)}, and the graph was made "
            f"for {list(shape)}. Change the original model, and export it again."
        )


def _modules(root: LoadedModule) -> tuple[m.Module, ...]:
    """The table of modules, with each flag that is not what a load would set by itself."""
    plan = root._torchcask
    default = plan.slots.root.mode.is_training
    return tuple(
        replace(stored, training=None if live.training == default else live.training)
        for stored, live in zip(plan.manifest.modules, plan.slots.modules(root), strict=True)
    )


def _retargeted(details: Details, plan: Plan) -> Details:
    types = (retarget_type(each, plan.devices, plan.dtypes) for each in details.types)
    return replace(details, types=tuple(types))


def _with_weight_types(
    details: Details, program: Program, rows: Mapping[str, int], manifest: m.Manifest
) -> Details:
    """torch traces a program again from the types of its inputs, so those must be the weights'."""
    types = list(details.types)
    main, *inner = details.graphs
    notes = list(main.notes)
    for index, each in enumerate(program.inputs):
        row = notes[index].type
        if not each.is_weight or each.target is None or row is None:
            continue
        old = types[row]
        tensor = manifest.tensors[rows[each.target]]
        if isinstance(old, TensorType) and isinstance(tensor.form, m.View):
            new = replace(
                old,
                dtype=tensor.form.dtype,
                device=manifest.storages[tensor.form.storage].device,
                requires_grad=tensor.requires_grad,
            )
            if old.shape == tensor.form.shape:
                new = replace(new, stride=tensor.form.stride)
            if new != old:
                notes[index] = replace(notes[index], type=len(types))
                types.append(new)
    return replace(details, types=tuple(types), graphs=(replace(main, notes=tuple(notes)), *inner))
