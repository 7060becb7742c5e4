"""From a stored model to `ExportedProgram`s, by loading it and letting torch export that."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from torchcask.archive.store import Store
from torchcask.errors import CaskError, UnsupportedError
from torchcask.modules.loading import load_model
from torchcask.modules.usages import find_usage, make_call, stand_in_call
from torchcask.runtime.options import LoadOptions
from torchcask.schema.model import Model, Usage, Value


def export_model(
    store: Store, names: Sequence[str | None], options: LoadOptions
) -> list[ExportedProgram]:
    """Each program is that of a method's first example, in the model's stored modes."""
    model = cast("Model", store.program(store.first_program()))
    usages = [find_usage(model, name) for name in names]
    root = load_model(store, options)
    programs = []
    for usage in usages:
        try:
            programs.append(_export(root, usage, options.device))
        except CaskError:
            raise
        except Exception as error:  # Export has dozens of classes of its own.
            cause = str(error).strip().partition("\n")[0][:300]
            raise UnsupportedError(
                f"torch cannot export {usage.path} ({cause}). Use `load`."
            ) from error
        vars(programs[-1])["opset_version"] = model.opset_version
    return programs


def _export(root: nn.Module, usage: Usage, device: str | None) -> ExportedProgram:
    path, _, method = usage.path.rpartition(".")
    module = root.get_submodule(path)
    if method != "forward":
        module = _with_forward(module, method)
    # Export takes a size of 1 to be fixed.
    args, kwargs = stand_in_call(usage, least=2, device=device)
    types = pytree.tree_leaves(make_call(usage, lambda _, value: value))
    shapes: Any = torch.export.ShapesCollection()
    for tensor, value in zip(pytree.tree_leaves((args, kwargs)), types, strict=True):
        if isinstance(value, Value):
            free = [dim for dim, size in enumerate(value.shape) if isinstance(size, str)]
            shapes[tensor] = dict.fromkeys(free, torch.export.Dim.AUTO)
    return torch.export.export(module, args, kwargs, dynamic_shapes=shapes)


def _with_forward(module: nn.Module, method: str) -> nn.Module:
    """A twin with the same weights under the same names, whose `forward` is that method."""
    cls = type(module)
    twin: Any = object.__new__(type(cls.__name__, (cls,), {"forward": getattr(cls, method)}))
    vars(twin).update(vars(module))
    return cast("nn.Module", twin)
