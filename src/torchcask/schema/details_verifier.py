"""The rules for an exported program's details."""

import re
from collections.abc import Sequence

from msgspec.structs import astuple

from torchcask.limits import MAX_PATH_DEPTH, MAX_TEXT_LENGTH, check_limit
from torchcask.schema.arguments import List
from torchcask.schema.details import NO_MODULE, Details, ModuleFrame, Note, SourceFrame
from torchcask.schema.expressions import terms
from torchcask.schema.program import Program
from torchcask.schema.verifier import (
    require,
    verify_argument,
    verify_convention,
    verify_index,
    verify_type,
)

_SYMBOL = re.compile(r"[A-Za-z_]\w{0,63}", re.ASCII)
# The characters that a printed frame has besides its fields, such as `File` and `line`.
_FRAME_OVERHEAD = 32


def verify_details(details: Details, program: Program) -> None:
    _verify_symbols(details, program)
    _verify_stacks(details.modules)
    _verify_stacks(details.sources)
    graphs = [graph for _, graph in program.graph.walk()]
    require(len(graphs) == len(details.graphs), "the details describe other graphs")
    for graph, described in zip(graphs, details.graphs, strict=True):
        count = len(graph.inputs) + len(graph.nodes) + 1
        require(len(described.notes) == count, "the details describe other nodes")
        verify_argument(List(tuple(described.meta.values())))
        for note in described.notes:
            _verify_note(note, details)
    for call in details.module_calls:
        if call.convention:
            verify_convention(call.convention)


def _verify_note(note: Note, details: Details) -> None:
    verify_index(note.type, details.types, "type")
    verify_index(note.source, details.sources, "source location")
    if note.module != NO_MODULE:
        verify_index(note.module, details.modules, "module")
    if note.meta:
        verify_argument(List(tuple(note.meta.values())))
    if note.binds:
        require(note.binds.keys() <= details.symbols.keys(), "a node binds no known symbol")


def _verify_symbols(details: Details, program: Program) -> None:
    for name, symbol in details.symbols.items():
        require(_SYMBOL.fullmatch(name), f"{name[:80]!r} is not the name of a symbol")
        verify_argument(List((symbol.lower, symbol.upper, symbol.hint)))
        if isinstance(symbol.hint, int):
            require(abs(symbol.hint) < 2**64, f"the symbol {name!r} has an impossible value")
    expressions = [each.expression for each in program.ranges]
    for value in details.types:
        expressions += verify_type(value)
    for expression in expressions:
        for term in terms(expression):
            if isinstance(term, str):
                require(term in details.symbols, f"the symbol {term[:80]!r} is not declared")


def _verify_stacks(frames: Sequence[ModuleFrame | SourceFrame]) -> None:
    """Stacks share their outer frames, so a small table can stand for a great deal of text."""
    depths: list[int] = []
    printed_lengths: list[int] = []
    for index, frame in enumerate(frames):
        verify_index(frame.parent, index, "earlier frame")
        depth = 0
        length = _FRAME_OVERHEAD + sum(len(str(field)) for field in astuple(frame))
        if frame.parent is not None:
            depth = depths[frame.parent] + 1
            length += printed_lengths[frame.parent]
        check_limit("the depth of a stack", depth, MAX_PATH_DEPTH)
        depths.append(depth)
        printed_lengths.append(length)
    check_limit("the length of the stacks", sum(printed_lengths), MAX_TEXT_LENGTH)
