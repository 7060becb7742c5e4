"""Stored programs to `ExportedProgram`s."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch.export import ExportedProgram
from torch.export.exported_program import ModuleCallEntry
from torch.export.graph_signature import ExportGraphSignature

from torchcask.archive.store import Store
from torchcask.errors import CaskError, InvalidError, UsageError, listed
from torchcask.export.graphs import GraphDecoder
from torchcask.export.guards import decode_guards
from torchcask.export.loaded import LoadedProgram, name_sources, verifier_for
from torchcask.export.names import check_path, check_quotable
from torchcask.export.notes import NoteDecoder
from torchcask.export.signature import decode_convention, decode_input, decode_output
from torchcask.export.symbols import SymbolDecoder
from torchcask.operators.linking import link_program
from torchcask.runtime.options import LoadOptions
from torchcask.runtime.retarget import retarget, retarget_type
from torchcask.schema.details import Details
from torchcask.schema.manifest import STATE_DICT_ROLES, Entry, Manifest, Weight
from torchcask.schema.program import Program, tensor_type
from torchcask.tensors.loading import load_tensors


class Stored(NamedTuple):
    entry: Entry
    program: Program
    details: Details


def stored_program(store: Store, name: str | None) -> Stored:
    """Without a name, the file's only program."""
    if name is None:
        names = [entry.name for entry in store.manifest.programs]
        if len(names) > 1:
            raise UsageError(f"it holds several programs. Name one of: {listed(names, 50)}.")
        name = store.first_program()
    program = store.program(name)
    assert isinstance(program, Program)  # The other kinds are exported anew.
    details = store.details(name)
    assert isinstance(details, Details)
    return Stored(store.entry(name), program, details)


def decode_programs(
    store: Store, chosen: Sequence[Stored], options: LoadOptions
) -> list[ExportedProgram]:
    """`store` has the weights. A tensor that several of the programs use is loaded once."""
    manifest = store.manifest
    programs = [stored.program for stored in chosen]
    options.expect(programs)
    linked = [link_program(program, options.policy) for program in programs]
    for stored in chosen:
        _check_names(stored)
        _check_weights(stored, manifest)
    placement = options.placement(manifest, programs)
    devices = placement.changes or {}
    used = [_weights_of(stored.entry, manifest) for stored in chosen]
    rows = [weight.tensor for weights in used for weight in weights.values()]
    tensors = load_tensors(store, rows, placement)
    decoded = []
    for stored, fitted, weights in zip(chosen, linked, used, strict=True):
        program = retarget(fitted.program, devices, {})
        details = _on_devices(stored.details, devices)
        try:
            decoded.append(_assemble(program, details, fitted.ops, _Weights(weights, tensors)))
        except CaskError:
            raise
        except Exception as error:  # sympy, FX and torch's verifier each have their own classes.
            fault = f"{type(error).__name__}: {str(error)[:500]}"
            raise InvalidError(f"torch does not accept the program ({fault})") from error
    return decoded


def _weights_of(entry: Entry, manifest: Manifest) -> dict[str, Weight]:
    return {name: manifest.weights[index] for name, index in entry.weights.items()}


def _on_devices(details: Details, devices: Mapping[str, str]) -> Details:
    if not devices:
        return details
    return replace(details, types=tuple(retarget_type(each, devices, {}) for each in details.types))


def _check_names(stored: Stored) -> None:
    for name in stored.entry.weights:
        check_path(name, "weight")
    for module in (*stored.details.modules, *stored.details.module_calls):
        check_quotable(module.path, "module")  # type: ignore[attr-defined]


def _check_weights(stored: Stored, manifest: Manifest) -> None:
    details = stored.details
    weights = _weights_of(stored.entry, manifest)
    for each, note in zip(stored.program.inputs, details.graphs[0].notes, strict=False):
        expected = None if note.type is None else tensor_type(details.types[note.type])
        if not (each.is_weight and each.target and expected):
            continue
        shape = manifest.tensors[weights[each.target].tensor].form.shape
        fits = len(expected.shape) == len(shape) and all(
            size == found or not isinstance(size, int)
            for size, found in zip(expected.shape, shape, strict=True)
        )
        if not fits:
            raise InvalidError(
                f"weight {each.target!r} has the shape {list(shape)}, and the graph was made for "
                f"{list(expected.shape)}"
            )


class _Weights(NamedTuple):
    stored: Mapping[str, Weight]  # by the program's names
    tensors: Mapping[int, torch.Tensor]  # by row

    def named(self, name: str) -> torch.Tensor:
        return self.tensors[self.stored[name].tensor]

    def with_roles(self, *roles: str) -> dict[str, Any]:
        return {name: self.named(name) for name, each in self.stored.items() if each.role in roles}


def _assemble(
    program: Program, details: Details, ops: list[Any], weights: _Weights
) -> ExportedProgram:
    symbols = SymbolDecoder(details.symbols)
    graphs = GraphDecoder(ops, NoteDecoder(details, symbols), iter(details.graphs), weights.named)
    root, graph, meta = graphs.decode(program.graph)
    signature = ExportGraphSignature(
        input_specs=list(map(decode_input, program.inputs)),
        output_specs=list(map(decode_output, program.outputs)),
    )
    calls = [ModuleCallEntry("", decode_convention(program.convention))]
    for call in details.module_calls:
        convention = decode_convention(call.convention) if call.convention else None
        calls.append(ModuleCallEntry(call.path, convention))
    ranges = symbols.ranges(program.ranges)
    ep = LoadedProgram(
        root=root,
        graph=graph,
        graph_signature=signature,
        state_dict=weights.with_roles(*STATE_DICT_ROLES),
        range_constraints=ranges,
        module_call_graph=calls,
        constants=weights.with_roles("transient", "constant"),
        verifiers=[verifier_for(details.dialect)],
    )
    unbacked = {
        symbols.symbols[name] for name, each in details.symbols.items() if each.hint is None
    }
    inline = {symbol: bounds for symbol, bounds in ranges.items() if symbol in unbacked}
    ep.graph_module.meta.update(meta, inline_constraints=inline)
    ep._guards_code = decode_guards(program.guards, program.convention)
    ep.opset_version = program.opset_version
    name_sources(ep)
    return ep
