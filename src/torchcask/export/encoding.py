"""Exported programs to a file's contents."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch.export import ExportedProgram

from torchcask import compat
from torchcask.archive.contents import Contents
from torchcask.errors import UnsupportedError, placed
from torchcask.export.addressing import check_addressing
from torchcask.export.graphs import GraphEncoder
from torchcask.export.guards import encode_guards, without_bases
from torchcask.export.hints import without_example_values
from torchcask.export.notes import NoteEncoder
from torchcask.export.signature import encode_convention, encode_input, encode_output, user_values
from torchcask.export.symbols import SymbolEncoder
from torchcask.export.types import encode_type
from torchcask.operators.linking import opsets
from torchcask.runtime.attributes import check_name
from torchcask.schema import program as p
from torchcask.schema.details import Details, ModuleCall
from torchcask.tensors.weights import WeightTable, program_weights


def encode_programs(
    programs: Mapping[str, ExportedProgram],
    metadata: Mapping[str, Any] | None,
    opset_version: Mapping[str, int] | None,
) -> Contents:
    table = WeightTable(programs)
    encoded, rows = [], []
    for name, ep in programs.items():
        if name != "forward":
            check_name(name, "program")
        with placed(f"program {name!r}") if len(programs) > 1 else nullcontext():
            program, details, embedded = _encode_program(ep, opset_version)
            encoded.append((program, details))
            weights = program_weights(program, ep.state_dict, ep.constants, embedded)
            rows.append(table.add_program(name, "export", weights))
            for weight in rows[-1]:
                check_name(weight, "weight")
    table.tensors.finish()
    for (program, _), used in zip(encoded, rows, strict=True):
        check_addressing(program, used, table.tensors)
    manifest = table.manifest(metadata)
    return Contents(
        manifest, [e[0] for e in encoded], [e[1] for e in encoded], table.tensors.blocks
    )


def _encode_program(
    ep: ExportedProgram, opset_version: Mapping[str, int] | None
) -> tuple[p.Program, Details, dict[str, torch.Tensor]]:
    symbols = SymbolEncoder()
    notes = NoteEncoder(symbols)
    graphs = GraphEncoder(notes)
    root, *calls = ep.module_call_graph
    if root.signature is None:
        raise UnsupportedError("it has no calling convention. Export it again.")
    with placed("the inputs and outputs"):
        convention = encode_convention(root.signature)
    inputs, outputs = _encode_signature(ep, symbols)
    graph = graphs.encode(ep.graph_module, "", {e.port.name for e in inputs if e.is_weight})
    program = p.Program(
        opsets(opset_version if opset_version is not None else getattr(ep, "opset_version", None)),
        compat.TORCH_VERSION,
        tuple(graphs.operators.rows),
        inputs,
        outputs,
        convention,
        symbols.ranges(ep.range_constraints),
        encode_guards(without_bases(ep._guards_code, user_values(ep)), convention),
        graph,
    )
    details = Details(
        "ATEN" if ep.dialect == "ATEN" else "TRAINING",
        without_example_values(symbols.symbols(ep.range_constraints), program),
        tuple(notes.types.rows),
        tuple(notes.modules.rows),
        tuple(notes.sources.rows),
        tuple(graphs.described[id(each)] for _, each in graph.walk()),
        tuple(ModuleCall(c.fqn, c.signature and encode_convention(c.signature)) for c in calls),
    )
    notes.warn()
    return program, details, graphs.embedded


def _encode_signature(
    ep: ExportedProgram, symbols: SymbolEncoder
) -> tuple[tuple[p.Input, ...], tuple[p.Output, ...]]:
    placeholders = ep.graph.find_nodes(op="placeholder")
    results: Any = ep.graph.output_node().args[0]
    signature = ep.graph_signature
    counts = len(signature.input_specs), len(signature.output_specs)
    if (len(placeholders), len(results)) != counts:
        raise UnsupportedError("its graph was edited, and its signature was not. Make them agree.")
    inputs = []
    for node, spec in zip(placeholders, signature.input_specs, strict=True):
        stored = encode_input(spec, None)
        if stored.role == "user":
            with placed(f"input {node.name!r}"):
                value = getattr(spec.arg, "value", node.meta.get("val"))
                stored = encode_input(spec, encode_type(value, symbols))
        inputs.append(stored)
    outputs = []
    for result, output in zip(results, signature.output_specs, strict=True):
        value = result.meta.get("val") if isinstance(result, torch.fx.Node) else result
        try:
            outputs.append(encode_output(output, encode_type(value, symbols)))
        except UnsupportedError:  # the type only describes it
            outputs.append(encode_output(output, None))
    return tuple(inputs), tuple(outputs)
