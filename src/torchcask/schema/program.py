"""An exported program: all that is needed to run it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, Union

from torchcask.schema.arguments import (
    Argument,
    Device,
    Float,
    Global,
    OptionName,
    Row,
    Section,
    Text,
    leaves,
    spell_argument,
)
from torchcask.schema.expressions import Expression

# The types of values


class TensorType(Row, frozen=True, tag="tensor"):
    dtype: str
    shape: tuple[Expression, ...]
    stride: tuple[Expression, ...]
    device: str = "cpu"
    requires_grad: bool = False
    offset: Expression = 0
    layout: OptionName = "strided"
    conjugate: bool = False
    negative: bool = False


class SubclassType(Row, frozen=True, tag="subclass"):
    outer: TensorType
    cls: Global
    names: tuple[str, ...]
    items: "tuple[Type, ...]"
    context: Argument


class SymbolicType(Row, frozen=True, tag="symbolic"):
    kind: Literal["int", "float", "bool"]
    expression: Expression


class ConstantType(Row, frozen=True, tag="constant"):
    value: Argument


class SequenceType(Row, frozen=True, tag="sequence"):
    kind: Literal["tuple", "list"]
    items: "tuple[Type, ...]"


Type = Union[TensorType, SubclassType, SymbolicType, ConstantType, SequenceType]  # noqa: UP007


def tensor_type(value: Type | None) -> TensorType | None:
    """The type as a tensor's, if it is one."""
    value = value.outer if isinstance(value, SubclassType) else value
    return value if isinstance(value, TensorType) else None


# The structure of inputs and outputs

TreeKind = Literal[
    "leaf", "tuple", "list", "size", "deque", "dict", "ordered_dict", "default_dict",
    "namedtuple", "class",
]  # fmt: skip


class Tree(Section, frozen=True):
    """How flat values nest in containers."""

    kind: TreeKind = "leaf"
    children: "tuple[Tree, ...]" = ()
    keys: tuple[Argument, ...] = ()  # of a dict; the field names of a namedtuple or class
    cls: Global | None = None  # of a namedtuple or class; the factory of a default dict
    registered_as: str | None = None  # a class's serialized name in torch's pytree registry
    context: Argument = None  # what a class needs to rebuild itself; a deque's maximum length
    absent: tuple[str, ...] = ()  # a class's fields that are None

    def steps(self) -> list[str]:
        """How each child is reached from this container, in Python's notation."""
        keys: Sequence[Argument] = self.keys or range(len(self.children))
        dotted = "dict" not in self.kind
        return [
            f".{key.text}"
            if dotted and isinstance(key, Text) and key.text.isidentifier()
            else f"[{spell_argument(key)}]"
            for key in keys
        ]

    def leaf_paths(self, path: str) -> list[str]:
        pairs = zip(self.children, self.steps(), strict=True)
        found = [leaf for child, step in pairs for leaf in child.leaf_paths(path + step)]
        return [path] if self.kind == "leaf" else found

    def count_leaves(self) -> int:
        return 1 if self.kind == "leaf" else sum(child.count_leaves() for child in self.children)


# Graphs


class Operator(Row, frozen=True):
    """`namespace::name[.overload]`, with its schema when it was saved, if it has one."""

    name: str
    schema: str | None = None

    @property
    def namespace(self) -> str:
        return self.name.partition("::")[0]


# The `operator` of a node that fetches the graph attribute named by its one argument.
FETCH = -1


class Node(Row, frozen=True):
    name: str
    operator: int
    args: tuple[Argument, ...] = ()
    kwargs: dict[str, Argument] | None = None

    def arguments(self) -> tuple[Argument, ...]:
        return (*self.args, *self.kwargs.values()) if self.kwargs else self.args


class Embedded(Section, frozen=True, tag="tensor"):
    weight: str


class Structure(Section, frozen=True, tag="structure"):
    """A tree, as `flat_apply` takes it."""

    tree: Tree


class Function(Section, frozen=True, tag="function"):
    """An operator, as `flat_apply` takes it."""

    operator: int


class Graph(Section, frozen=True, tag="graph"):
    inputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    output: Argument
    attributes: "dict[str, Graph | Embedded | Structure | Function]" = {}

    def walk(self, path: str = "") -> "Iterator[tuple[str, Graph]]":
        """This graph and all inside it, with their paths. By name, as JSON's keys have no order."""
        yield path, self
        for name in sorted(self.attributes):
            if isinstance(attribute := self.attributes[name], Graph):
                yield from attribute.walk(f"{path}.{name}" if path else name)

    def map_nodes(self, change: Callable[[Node], Node]) -> "Graph":
        """This graph with each node changed, also those of the graphs inside it."""
        attributes = {
            name: attribute.map_nodes(change) if isinstance(attribute, Graph) else attribute
            for name, attribute in self.attributes.items()
        }
        return Graph(self.inputs, tuple(map(change, self.nodes)), self.output, attributes)


# The signature


class Port(Row, frozen=True):
    """A value where it enters or leaves a graph or a module."""

    kind: Literal["tensor", "int", "float", "bool", "token", "constant"]
    name: str
    value: Argument = None  # of a constant


class Input(Row, frozen=True):
    role: Literal["user", "parameter", "buffer", "transient", "constant", "token"]
    port: Port
    target: str | None = None  # the weight
    type: Type | None = None  # of a user's input
    persistent: bool | None = None  # strict export leaves it on a constant, where it does nothing

    @property
    def is_weight(self) -> bool:
        return self.role not in ("user", "token")


OutputRole = Literal[
    "user", "loss", "buffer_mutation", "parameter_mutation", "input_mutation",
    "parameter_gradient", "input_gradient", "token",
]  # fmt: skip
MUTATIONS = ("buffer_mutation", "parameter_mutation", "input_mutation")


class Output(Row, frozen=True):
    role: OutputRole
    port: Port
    target: str | None = None  # the weight or input that it overwrites, or is the gradient of
    type: Type | None = None

    @property
    def is_returned(self) -> bool:
        return self.role != "token" and self.role not in MUTATIONS


class Convention(Section, frozen=True):
    """How a module is called."""

    inputs: Tree  # a tuple: the positional arguments, then the keyword arguments
    outputs: Tree
    parameter_names: tuple[str, ...] | None = None
    input_ports: tuple[Port, ...] = ()
    output_ports: tuple[Port, ...] = ()

    def parameters(self) -> list[tuple[str, Tree]]:
        """Each argument's name and structure: the positional ones, then the keyword ones."""
        positional, keywords = self.inputs.children
        known = (self.parameter_names or ())[: len(positional.children)]
        names = [*known, *(f"arg_{at}" for at in range(len(known), len(positional.children)))]
        names += [key.text for key in keywords.keys if isinstance(key, Text)]
        return list(zip(names, (*positional.children, *keywords.children), strict=True))


class Range(Row, frozen=True):
    """The bounds of a size, both included. None is unbounded."""

    expression: Expression
    lower: int | Float | None
    upper: int | Float | None


class Program(Section, frozen=True):
    opset_version: dict[str, int]
    torch_version: str
    operators: tuple[Operator, ...]
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    convention: Convention
    ranges: tuple[Range, ...]
    guards: tuple[Expression, ...]
    graph: Graph

    def user_inputs(self) -> list[Input]:
        return [each for each in self.inputs if each.role == "user"]

    def nodes(self) -> Iterator[Node]:
        """Those of the graphs inside too."""
        return (node for _, graph in self.graph.walk() for node in graph.nodes)

    def devices(self) -> set[str]:
        """Those that the graph names, or that its inputs were on."""
        found = (leaf for node in self.nodes() for arg in node.arguments() for leaf in leaves(arg))
        inputs = (tensor_type(each.type) for each in self.inputs)
        named = {leaf.name for leaf in found if isinstance(leaf, Device)}
        return named | {tensor.device for tensor in inputs if tensor}
