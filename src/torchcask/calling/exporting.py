"""Lets torch export a method of a loaded module, for the inputs of one call."""

from collections.abc import Sequence

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from torchcask.api.loading import load_module
from torchcask.archive.store import Store
from torchcask.calling.calls import Call, call_of
from torchcask.calling.inputs import Given
from torchcask.errors import UnsupportedError
from torchcask.modules.exporting import export_method
from torchcask.runtime.options import LoadOptions


def export_script(
    store: Store, names: Sequence[str | None], options: LoadOptions
) -> list[ExportedProgram]:
    """Each program is that of a method, for the shapes that it was traced with."""
    with torch.random.fork_rng(devices=()):
        calls = [call_of(store, name, Given(), options.device) for name in names]
    return export_calls(store, calls, options)


def export_calls(
    store: Store, calls: Sequence[Call], options: LoadOptions
) -> list[ExportedProgram]:
    """The programs share their weights."""
    options.jit = False
    root = load_module(store, options)
    programs = [_export(root, call) for call in calls]
    for program in programs:
        vars(program)["opset_version"] = store.program(store.first_program()).opset_version
    return programs


def _export(root: torch.nn.Module, call: Call) -> ExportedProgram:
    """Every size that the code leaves free is free. If export cannot follow them, none is."""
    arguments = (tuple(call.args), call.kwargs)
    ranks = [getattr(leaf, "ndim", 0) for leaf in pytree.tree_leaves(arguments)]
    try:
        return export_method(root, call.method, arguments, [range(rank) for rank in ranks])
    except UnsupportedError:
        return export_method(root, call.method, arguments, [()] * len(ranks))
