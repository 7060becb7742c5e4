"""Lets torch export a method of a loaded module, for the inputs of one call."""

import copy
from collections.abc import Sequence

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from torchcask.api.loading import load_module
from torchcask.archive.store import Store
from torchcask.calling.calls import Call, call_of, failure_cause, invoke
from torchcask.calling.inputs import Given
from torchcask.errors import CaskError, InputError, UnsupportedError
from torchcask.modules.exporting import export_method
from torchcask.runtime.options import LoadOptions
from torchcask.schema.script import Script
from torchcask.transpile.state import assigned_attribute, attribute_values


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
    program = store.program(store.first_program())
    if isinstance(program, Script) and options.device != "meta":
        _refuse_changing_state(program, load_module(store, options), calls)
    root = load_module(store, options)
    programs = [_export(root, call) for call in calls]
    for each in programs:
        vars(each)["opset_version"] = program.opset_version
    return programs


def _refuse_changing_state(script: Script, root: torch.nn.Module, calls: Sequence[Call]) -> None:
    """Export would give a program that repeats the first call for ever. `root` is used up."""
    for call in copy.deepcopy(calls):
        assigned = assigned_attribute(script, call.method)
        if assigned is not None:
            raise _state_refusal(call, assigned)
        before = attribute_values(root)
        try:
            with torch.random.fork_rng(devices=()):
                invoke(root, call)
        except CaskError:
            raise
        except Exception as error:  # An operator may raise anything.
            cause = failure_cause(error)
            raise InputError(f"{call.method} failed ({cause}). Check its inputs.") from error
        for name, value in attribute_values(root).items():
            if value != before.get(name):
                raise _state_refusal(call, name)


def _state_refusal(call: Call, attribute: str) -> UnsupportedError:
    return UnsupportedError(
        f"{call.method} changes the attribute {attribute!r}, and an exported program keeps only "
        "what it writes into its buffers. Keep the cask, and load it with jit=False."
    )


def _export(root: torch.nn.Module, call: Call) -> ExportedProgram:
    """Every size that the code leaves free is free. If export cannot follow them, none is."""
    arguments = (tuple(call.args), call.kwargs)
    ranks = [getattr(leaf, "ndim", 0) for leaf in pytree.tree_leaves(arguments)]
    try:
        return export_method(root, call.method, arguments, [range(rank) for rank in ranks])
    except UnsupportedError:
        return export_method(root, call.method, arguments, [()] * len(ranks))
