"""From a stored model to `ExportedProgram`s, by loading it and letting torch export that."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from torchcask.archive.store import Store
from torchcask.errors import CaskError, UnsupportedError
from torchcask.modules.loading import load_model
from torchcask.modules.usages import Arguments, find_usage, make_call, stand_in_call
from torchcask.runtime.options import LoadOptions
from torchcask.schema.model import Model, Usage, Value


def export_model(
    store: Store, names: Sequence[str | None], options: LoadOptions
) -> list[ExportedProgram]:
    """Each program is that of a method's first example, in the model's stored modes."""
    model = cast("Model", store.program(store.first_program()))
    usages = [find_usage(model, name) for name in names]
    root = load_model(store, options)
    programs = [_export_usage(root, usage, options.device) for usage in usages]
    for program in programs:
        vars(program)["opset_version"] = model.opset_version
    return programs


def _export_usage(root: nn.Module, usage: Usage, device: str | None) -> ExportedProgram:
    # Export takes a size of 1 to be fixed.
    arguments = stand_in_call(usage, least=2, device=device)
    types = pytree.tree_leaves(make_call(usage, lambda _, value: value))
    free = [
        [dim for dim, size in enumerate(value.shape) if isinstance(size, str)]
        if isinstance(value, Value)
        else []
        for value in types
    ]
    return export_method(root, usage.path, arguments, free)


def export_method(
    root: nn.Module, path: str, arguments: Arguments, free: Sequence[Iterable[int]]
) -> ExportedProgram:
    """`path` leads to the method. `free` has the dimensions that may vary, for each flat input."""
    owner, _, method = path.rpartition(".")
    module = root.get_submodule(owner)
    if method != "forward":
        module = _with_forward(module, method)
    shapes: Any = torch.export.ShapesCollection()
    for tensor, dims in zip(pytree.tree_leaves(arguments), free, strict=True):
        if isinstance(tensor, torch.Tensor):
            shapes[tensor] = dict.fromkeys(dims, torch.export.Dim.AUTO)
    try:
        return torch.export.export(module, *arguments, dynamic_shapes=shapes)
    except CaskError:
        raise
    except Exception as error:  # Export has dozens of classes of its own.
        cause = str(error).strip().partition("\n")[0][:300]
        raise UnsupportedError(f"torch cannot export {path} ({cause}). Use `load`.") from error


def _with_forward(module: nn.Module, method: str) -> nn.Module:
    """A twin with the same weights under the same names, whose `forward` is that method."""
    cls = type(module)
    twin: Any = object.__new__(type(cls.__name__, (cls,), {"forward": getattr(cls, method)}))
    vars(twin).update(vars(module))
    return cast("nn.Module", twin)
