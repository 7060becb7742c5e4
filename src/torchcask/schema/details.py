"""What tools want to know about an exported program, and running it does not need."""

from typing import Literal

from torchcask.schema.arguments import Argument, Float, Global, Row, Section
from torchcask.schema.program import Convention, Type


class Symbol(Row, frozen=True):
    """A symbolic size or number. Both bounds are included, and None is unbounded."""

    kind: Literal["int", "float"]
    sign: Literal["positive", "nonnegative", "any"]
    lower: int | Float | None
    upper: int | Float | None
    hint: int | Float | None = None  # a value that passes the guards; none if it comes from data
    is_size: bool = False


class ModuleFrame(Row, frozen=True):
    """The innermost entry of an `nn_module_stack`. `parent` is the row of the entry around it."""

    parent: int | None
    key: str
    path: str
    cls: str


class SourceFrame(Row, frozen=True):
    """The innermost source location of a stack trace. `parent` is the row of its caller."""

    parent: int | None
    file: str  # a path from its import root
    line: int
    function: str


class Step(Row, frozen=True):
    """One step from a node's result to a size or number inside it."""

    kind: Literal["item", "method", "divide", "inner", "to_int"]
    key: int | str | None = None


# The `module` of a node whose stack of modules is empty.
NO_MODULE = -1


class Note(Row, frozen=True):
    """The metadata of one FX node. The integers are rows of the tables in `Details`."""

    type: int | None = None
    module: int | None = None
    source: int | None = None
    torch_fn: tuple[str, str] | None = None
    meta: dict[str, Argument] | None = None
    source_fns: tuple[tuple[str, str | Global], ...] | None = None
    binds: dict[str, tuple[Step, ...]] | None = None  # the symbols that the node reads from data


class GraphNotes(Section, frozen=True):
    """The metadata of one graph's nodes, and in `meta` that of its graph module."""

    notes: tuple[Note, ...]  # for each input, each node, and then the output
    output_name: str = "output"
    meta: dict[str, Argument] = {}


class ModuleCall(Row, frozen=True):
    """A submodule, with its calling convention if export was asked to preserve that."""

    path: str
    convention: Convention | None = None


class Details(Section, frozen=True):
    dialect: Literal["TRAINING", "ATEN"]
    symbols: dict[str, Symbol]
    types: tuple[Type, ...]
    modules: tuple[ModuleFrame, ...]
    sources: tuple[SourceFrame, ...]
    graphs: tuple[GraphNotes, ...]  # in the order of `Graph.walk`
    module_calls: tuple[ModuleCall, ...]  # all but the root's
