"""Puts exported programs together as a file, whether they come from torch's objects or a .pt2."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from msgspec.structs import replace

from torchcask import compat
from torchcask.export.addressing import check_addressing
from torchcask.export.guards import encode_guards
from torchcask.export.hints import without_example_values
from torchcask.export.notes import NoteEncoder
from torchcask.operators.linking import opsets
from torchcask.schema import program as p
from torchcask.schema.contents import Contents
from torchcask.schema.details import Details, GraphNotes, ModuleCall, Symbol
from torchcask.schema.modules import module_table
from torchcask.tensors.encoding import Home
from torchcask.tensors.weights import LiveWeight, WeightTable
from torchcask.values.names import check_name


class Capture(NamedTuple):
    """What is found in one program's source."""

    opset_version: Mapping[str, int] | None
    operators: Sequence[p.Operator]
    inputs: tuple[p.Input, ...]
    outputs: tuple[p.Output, ...]
    convention: p.Convention
    ranges: tuple[p.Range, ...]
    guards: Sequence[str]  # in torch's notation
    graph: p.Graph
    dialect: Literal["TRAINING", "ATEN"]
    symbols: dict[str, Symbol]
    notes: NoteEncoder  # with the tables that the graphs' notes refer to
    graph_notes: Mapping[int, GraphNotes]  # by the id of the graph
    module_calls: Sequence[ModuleCall]


class Built(NamedTuple):
    program: p.Program
    details: Details


def build_program(capture: Capture) -> Built:
    program = p.Program(
        opset_version=opsets(capture.opset_version),
        torch_version=compat.TORCH_VERSION,
        operators=tuple(capture.operators),
        inputs=capture.inputs,
        outputs=capture.outputs,
        convention=capture.convention,
        ranges=capture.ranges,
        guards=encode_guards(capture.guards, capture.convention),
        graph=capture.graph,
    )
    details = Details(
        dialect=capture.dialect,
        symbols=without_example_values(capture.symbols, program),
        types=tuple(capture.notes.types.rows),
        modules=tuple(capture.notes.modules.rows),
        sources=tuple(capture.notes.sources.rows),
        graphs=tuple(capture.graph_notes[id(graph)] for _, graph in capture.graph.walk()),
        module_calls=tuple(capture.module_calls),
    )
    return Built(program, details)


class Tensors(NamedTuple):
    """A program's tensors by name, as torch groups them. A script object may be among them."""

    state_dict: Mapping[str, Any]
    constants: Mapping[str, Any]  # with the non-persistent buffers
    embedded: Mapping[str, Any]

    def with_roles(self, program: p.Program) -> Iterator[LiveWeight]:
        roles: dict[str | None, Any] = {each.target: each.role for each in program.inputs}
        for name, tensor in self.state_dict.items():
            is_parameter = isinstance(tensor, torch.nn.Parameter) and roles.get(name) != "buffer"
            yield LiveWeight(name, "parameter" if is_parameter else "buffer", tensor)
        for name, tensor in self.constants.items():
            if name not in self.state_dict:
                yield LiveWeight(name, roles.get(name, "constant"), tensor)
        for name, tensor in self.embedded.items():
            yield LiveWeight(name, "embedded", tensor)


class FileBuilder:
    def __init__(self, names: Iterable[str]) -> None:
        """`names` are those of all the programs that will be added."""
        self._weights = WeightTable(names)
        self._built: list[Built] = []
        self._rows: list[dict[str, int]] = []  # of each program's tensors, by its names for them

    def add(self, name: str, built: Built, tensors: Tensors) -> None:
        if name != "forward":
            check_name(name, "program")
        rows = self._weights.add_program(name, "export", tensors.with_roles(built.program))
        for weight in rows:
            check_name(weight, "weight")
        self._built.append(built)
        self._rows.append(rows)

    def finish(self, home: Home | None = None) -> Contents:
        contents = self._weights.finish(home)
        for built, rows in zip(self._built, self._rows, strict=True):
            check_addressing(built.program, rows, self._weights.tensors)
        details = [built.details for built in self._built]
        modules = module_table((weight.name for weight in contents.manifest.weights), details)
        return replace(
            contents,
            manifest=replace(contents.manifest, modules=modules),
            programs=[built.program for built in self._built],
            details=details,
        )
