"""A TorchScript module: its types, with their methods as graphs, and its objects.

In the arguments here, a bare string refers to a tensor (`tensor:3`, a row of the manifest's table),
an object (`object:0`) or a member of an enum (`member:5.MAX`, after the enum's type).
"""

import itertools
from collections.abc import Iterator
from typing import Literal

from torchcask.schema.arguments import Argument, Device, Row, Section, leaves
from torchcask.schema.program import Operator

# fmt: off
Kind = Literal[
    "Tensor", "int", "float", "complex", "number", "bool", "str", "None", "Any", "Device",
    "Generator", "Stream", "List", "Dict", "Optional", "Union", "Tuple", "Future", "NamedTuple",
    "Enum", "Class", "Module", "Interface", "ModuleInterface", "Await", "QScheme", "AnyList",
    "AnyTuple", "AnyEnum", "AnyClass",
]
# fmt: on
NAMED = ("NamedTuple", "Enum", "Class", "Module", "Interface", "ModuleInterface")
# The statements whose one block is a graph of its own, which sees no value from outside.
SUBGRAPH_CALLS = ("prim::fork", "prim::awaitable")


class Statement(Row, frozen=True):
    """Values are numbered through a method: a block's inputs; a node's outputs, then its blocks."""

    operator: int
    inputs: tuple[int, ...]  # values
    outputs: tuple[int, ...]  # their types
    attributes: dict[str, Argument] | None = None
    blocks: "tuple[Block, ...]" = ()


class Block(Row, frozen=True):
    inputs: tuple[int, ...]  # their types
    statements: tuple[Statement, ...]
    outputs: tuple[int, ...]  # values

    def walk(self) -> Iterator[Statement]:
        for statement in self.statements:
            yield statement
            for block in statement.blocks:
                yield from block.walk()

    def value_types(self) -> list[int]:
        """The type of each value, by its number."""
        types = list(self.inputs)
        for statement in self.statements:
            types += statement.outputs
            for block in statement.blocks:
                types += block.value_types()
        return types


class Parameter(Row, frozen=True):
    name: str
    type: int
    default: tuple[Argument] | None = None
    keyword_only: bool = False
    length: int | None = None  # of a list for which one number may stand


class Method(Section, frozen=True):
    name: str
    parameters: tuple[Parameter, ...]  # after `self`
    returns: int
    body: Block | None = None  # none in an interface


class Field(Row, frozen=True):
    name: str
    type: int
    role: Literal["attribute", "parameter", "buffer"] = "attribute"


class ScriptType(Section, frozen=True):
    """`items` and `fields` refer to earlier rows of the table; methods, to any."""

    kind: Kind
    items: tuple[int, ...] = ()  # of a container; the type of an enum's values
    name: str = ""
    fields: tuple[Field, ...] = ()
    constants: dict[str, Argument] = {}  # of a module; an enum's members
    methods: tuple[Method, ...] = ()


class Object(Row, frozen=True):
    type: int
    values: tuple[Argument, ...]  # one for each field. Objects among them are earlier ones.


class Script(Section, frozen=True):
    opset_version: dict[str, int]
    torch_version: str
    operators: tuple[Operator, ...]
    types: tuple[ScriptType, ...]
    objects: tuple[Object, ...]  # the last is the module

    @property
    def root(self) -> ScriptType:
        return self.types[self.objects[-1].type]

    def bodies(self) -> Iterator[tuple[ScriptType, Method, Block]]:
        return ((t, m, m.body) for t in self.types for m in t.methods if m.body)

    def devices(self) -> set[str]:
        """Those that its constants and attributes name."""
        values = [value for each in self.objects for value in each.values]
        values += [
            p.default[0] for t in self.types for m in t.methods for p in m.parameters if p.default
        ]
        for _, _, body in self.bodies():
            values += [v for each in body.walk() for v in (each.attributes or {}).values()]
        return {leaf.name for value in values for leaf in leaves(value) if isinstance(leaf, Device)}

    def spell(self, index: int) -> str:
        """A type as Python annotates it, cut short if it has hundreds of parts."""
        return "".join(itertools.islice(self._words(index), 400))

    def _words(self, index: int) -> Iterator[str]:
        found = self.types[index]
        if found.kind in NAMED:
            yield found.name.rpartition(".")[2]
            return
        yield found.kind
        for at, item in enumerate(found.items):
            yield ", " if at else "["
            yield from self._words(item)
        if found.items:
            yield "]"


class TensorShape(Row, frozen=True, tag="tensor"):
    """What tracing saw of a tensor. None is unknown."""

    dtype: str | None
    shape: tuple[int | None, ...] | None
    stride: tuple[int, ...] | None = None
    device: str | None = None
    requires_grad: bool = False


class ItemShapes(Row, frozen=True, tag="items"):
    """For each of a container type's `items`, an earlier row of the table or None."""

    items: tuple[int | None, ...]


class Shapes(Section, frozen=True):
    shapes: tuple[TensorShape | ItemShapes, ...]
    # For each of `Script.bodies`, each value's row; or nothing if none has one.
    methods: tuple[tuple[int | None, ...], ...]
