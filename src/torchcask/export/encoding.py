"""Exported programs to a file's contents."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch.export import ExportedProgram

from torchcask.errors import UnsupportedError, placed
from torchcask.export.building import Capture, FileBuilder, Tensors, build_program
from torchcask.export.graphs import GraphEncoder
from torchcask.export.guards import without_bases
from torchcask.export.notes import NoteEncoder
from torchcask.export.signature import encode_convention, encode_input, encode_output, user_values
from torchcask.export.symbols import SymbolEncoder
from torchcask.export.types import encode_type
from torchcask.schema import program as p
from torchcask.schema.contents import Contents
from torchcask.schema.details import ModuleCall


def encode_programs(
    programs: Mapping[str, ExportedProgram], opset_version: Mapping[str, int] | None
) -> Contents:
    builder = FileBuilder(programs)
    for name, ep in programs.items():
        with placed(f"program {name!r}") if len(programs) > 1 else nullcontext():
            capture, tensors = _capture(ep, opset_version)
            builder.add(name, build_program(capture), tensors)
            capture.notes.warn()
    return builder.finish()


def _capture(
    ep: ExportedProgram, opset_version: Mapping[str, int] | None
) -> tuple[Capture, Tensors]:
    symbols = SymbolEncoder()
    notes = NoteEncoder(symbols)
    graphs = GraphEncoder(notes)
    root, *calls = ep.module_call_graph
    if root.signature is None:
        raise UnsupportedError("it has no calling convention. Export it again.")
    with placed("the inputs and outputs"):
        convention = encode_convention(root.signature)
    inputs = _encode_inputs(ep, symbols)
    outputs = _encode_outputs(ep, symbols)
    weights = {each.port.name for each in inputs if each.is_weight}
    graph = graphs.encode(ep.graph_module, "", weights)
    ranges = symbols.ranges(ep.range_constraints)
    if opset_version is None:  # A program from `load_exported` remembers its own.
        opset_version = getattr(ep, "opset_version", None)
    capture = Capture(
        opset_version=opset_version,
        operators=graphs.operators.rows,
        inputs=inputs,
        outputs=outputs,
        convention=convention,
        ranges=ranges,
        guards=without_bases(ep._guards_code, user_values(ep)),
        graph=graph,
        dialect="ATEN" if ep.dialect == "ATEN" else "TRAINING",
        symbols=symbols.symbols(ep.range_constraints),
        notes=notes,
        graph_notes=graphs.described,
        module_calls=[
            ModuleCall(call.fqn, call.signature and encode_convention(call.signature))
            for call in calls
        ],
    )
    return capture, Tensors(ep.state_dict, ep.constants, graphs.embedded)


def _check_counts(in_graph: int, in_signature: int) -> None:
    if in_graph != in_signature:
        raise UnsupportedError("its graph was edited, and its signature was not. Make them agree.")


def _encode_inputs(ep: ExportedProgram, symbols: SymbolEncoder) -> tuple[p.Input, ...]:
    placeholders = ep.graph.find_nodes(op="placeholder")
    specs = ep.graph_signature.input_specs
    _check_counts(len(placeholders), len(specs))
    inputs = []
    for node, spec in zip(placeholders, specs, strict=True):
        stored = encode_input(spec, None)
        if stored.role == "user":
            with placed(f"input {node.name!r}"):
                value = getattr(spec.arg, "value", node.meta.get("val"))
                stored = encode_input(spec, encode_type(value, symbols))
        inputs.append(stored)
    return tuple(inputs)


def _encode_outputs(ep: ExportedProgram, symbols: SymbolEncoder) -> tuple[p.Output, ...]:
    results: Any = ep.graph.output_node().args[0]
    specs = ep.graph_signature.output_specs
    _check_counts(len(results), len(specs))
    outputs = []
    for result, spec in zip(results, specs, strict=True):
        value = result.meta.get("val") if isinstance(result, torch.fx.Node) else result
        try:
            outputs.append(encode_output(spec, encode_type(value, symbols)))
        except UnsupportedError:  # An output's type only describes it, and may be left out.
            outputs.append(encode_output(spec, None))
    return tuple(outputs)
