"""A stored program to an `ExportedProgram`."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from msgspec.structs import replace
from torch.export import ExportedProgram
from torch.export.exported_program import ModuleCallEntry
from torch.export.graph_signature import ExportGraphSignature

from torchcask.archive.reading import Archive
from torchcask.errors import CaskError, InvalidError, UsageError
from torchcask.export.graphs import GraphDecoder
from torchcask.export.guards import decode_guards
from torchcask.export.loaded import LoadedProgram, name_sources, verifier_for
from torchcask.export.names import check_path, check_quotable
from torchcask.export.notes import NoteDecoder
from torchcask.export.signature import decode_convention, decode_input, decode_output
from torchcask.export.symbols import SymbolDecoder
from torchcask.operators.linking import check_opsets, link_program
from torchcask.operators.policy import Policy
from torchcask.runtime.loading import device_changes
from torchcask.runtime.retarget import retarget, retarget_type
from torchcask.schema.details import Details
from torchcask.schema.manifest import Entry, Manifest
from torchcask.schema.program import Program, tensor_type
from torchcask.tensors.loading import DeviceLike, Placement, chosen_device, loading_tensors


def decode_stored(
    archive: Archive,
    name: str | None,
    device: DeviceLike,
    allow: Iterable[str],
    opsets: Mapping[str, int] | None,
) -> ExportedProgram:
    names = list(archive.programs)
    if name is None and len(names) > 1:
        raise UsageError(f"it holds several programs. Name one of: {', '.join(map(repr, names))}.")
    entry = archive.entry(names[0] if name is None else name)
    program = archive.program(entry.name)
    details = archive.details(entry.name) if isinstance(program, Program) else None
    if not (isinstance(program, Program) and isinstance(details, Details)):
        raise UsageError("it holds a TorchScript module, not an exported program. Use `load`.")
    return decode_program(archive, entry, program, details, device, allow, opsets)


def decode_program(
    archive: Archive,
    entry: Entry,
    program: Program,
    details: Details,
    device: DeviceLike,
    allow: Iterable[str],
    opsets: Mapping[str, int] | None,
) -> ExportedProgram:
    """`archive` has the weights, which `entry` names."""
    manifest, device = archive.manifest, chosen_device(device)
    check_opsets(program.opset_version, program.operators, opsets)
    policy = Policy(allow)
    policy.expect(program.operators)
    program, ops = link_program(program, policy)
    _check_names(entry, details)
    _check_weights(manifest, entry, program, details)
    if devices := device_changes(manifest, [program], device):
        program = retarget(program, devices, {})
        details = replace(
            details, types=tuple(retarget_type(t, devices, {}) for t in details.types)
        )
    weights = {name: manifest.weights[index] for name, index in entry.weights.items()}
    rows = [weight.tensor for weight in weights.values()]
    with loading_tensors(
        archive, rows, Placement(device, devices), False, program.operators
    ) as built:
        pass
    tensors = {name: built[weight.tensor] for name, weight in weights.items()}
    state = {n: t for n, t in tensors.items() if weights[n].role in ("parameter", "buffer")}
    constants = {n: t for n, t in tensors.items() if weights[n].role in ("transient", "constant")}
    try:
        return _assemble(program, details, ops, tensors, state, constants)
    except CaskError:
        raise
    except Exception as error:  # sympy, FX and torch's verifier each have their own
        fault = f"{type(error).__name__}: {str(error)[:500]}"
        raise InvalidError(f"torch does not accept the program ({fault})") from error


def _check_names(entry: Entry, details: Details) -> None:
    for name in entry.weights:
        check_path(name, "weight")
    for path in {frame.path for frame in details.modules} | {c.path for c in details.module_calls}:
        check_quotable(path, "module")


def _check_weights(manifest: Manifest, entry: Entry, program: Program, details: Details) -> None:
    for each, note in zip(program.inputs, details.graphs[0].notes, strict=False):
        expected = None if note.type is None else tensor_type(details.types[note.type])
        if each.is_weight and each.target and expected:
            found = manifest.tensors[manifest.weights[entry.weights[each.target]].tensor].form
            sizes = [
                s if isinstance(s, int) else n
                for s, n in zip(expected.shape, found.shape, strict=False)
            ]
            if len(expected.shape) != len(found.shape) or tuple(sizes) != found.shape:
                raise InvalidError(
                    f"weight {each.target!r} has the shape {list(found.shape)}, and the graph was "
                    f"made for {list(expected.shape)}"
                )


def _assemble(
    program: Program,
    details: Details,
    ops: list[Any],
    tensors: dict[str, torch.Tensor],
    state: dict[str, Any],
    constants: dict[str, Any],
) -> ExportedProgram:
    symbols = SymbolDecoder(details.symbols)
    graphs = GraphDecoder(
        ops, NoteDecoder(details, symbols), iter(details.graphs), tensors.__getitem__
    )
    root, graph, meta = graphs.decode(program.graph)
    signature = ExportGraphSignature(
        list(map(decode_input, program.inputs)), list(map(decode_output, program.outputs))
    )
    calls = [("", program.convention), *((c.path, c.convention) for c in details.module_calls)]
    ranges = symbols.ranges(program.ranges)
    ep = LoadedProgram(
        root,
        graph,
        signature,
        state,
        ranges,
        [
            ModuleCallEntry(path, decode_convention(stored) if stored else None)
            for path, stored in calls
        ],
        constants=constants,
        verifiers=[verifier_for(details.dialect)],
    )
    from_data = {
        symbols.symbols[name] for name, each in details.symbols.items() if each.hint is None
    }
    inline = {symbol: bounds for symbol, bounds in ranges.items() if symbol in from_data}
    ep.graph_module.meta.update(meta, inline_constraints=inline)
    ep._guards_code = decode_guards(program.guards, program.convention)
    ep.opset_version = program.opset_version
    name_sources(ep)
    return ep
