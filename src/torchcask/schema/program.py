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
    """A tensor subclass, with the inner tensors and the context that it flattens to."""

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
    """The type of a tensor, or the outer type of a tensor subclass. None for anything else."""
    if isinstance(value, SubclassType):
        return value.outer
    if isinstance(value, TensorType):
        return value
    return None


# The structure of inputs and outputs

TreeKind = Literal[
    "leaf", "tuple", "list", "size", "deque", "dict", "ordered_dict", "default_dict",
    "namedtuple", "class",
]  # fmt: skip


class Tree(Section, frozen=True):
    """The structure of a pytree: how flat values nest in containers."""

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
        has_attributes = "dict" not in self.kind
        steps = []
        for key in keys:
            if has_attributes and isinstance(key, Text) and key.text.isidentifier():
                steps.append(f".{key.text}")
            else:
                steps.append(f"[{spell_argument(key)}]")
        return steps

    def leaf_paths(self, path: str) -> list[str]:
        """The path to each leaf, such as `x['mask'][0]`, given the `path` to this container."""
        if self.kind == "leaf":
            return [path]
        paths = []
        for child, step in zip(self.children, self.steps(), strict=True):
            paths += child.leaf_paths(path + step)
        return paths

    def count_leaves(self) -> int:
        if self.kind == "leaf":
            return 1
        return sum(child.count_leaves() for child in self.children)


# Graphs


class Operator(Row, frozen=True):
    """An operator's name, `namespace::name[.overload]`, and the schema that it was saved with."""

    name: str
    schema: str | None = None

    @property
    def namespace(self) -> str:
        return self.name.partition("::")[0]


# The `operator` of a node that fetches the graph attribute named by its one argument.
FETCH = -1


class Node(Row, frozen=True):
    """A call of one row of the program's `operators`. Its result has the node's name."""

    name: str
    operator: int
    args: tuple[Argument, ...] = ()
    kwargs: dict[str, Argument] | None = None

    def arguments(self) -> tuple[Argument, ...]:
        """The positional arguments, and then the values of the keyword arguments."""
        if self.kwargs:
            return (*self.args, *self.kwargs.values())
        return self.args


class Embedded(Section, frozen=True, tag="tensor"):
    """A graph attribute that is a tensor. It is stored as the weight of this name."""

    weight: str


class Structure(Section, frozen=True, tag="structure"):
    """A graph attribute that is the structure of a pytree, which `flat_apply` takes."""

    tree: Tree


class Function(Section, frozen=True, tag="function"):
    """A graph attribute that is an operator, which `flat_apply` calls."""

    operator: int


class Graph(Section, frozen=True, tag="graph"):
    inputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    output: Argument
    attributes: "dict[str, Graph | Embedded | Structure | Function]" = {}

    def walk(self, path: str = "") -> "Iterator[tuple[str, Graph]]":
        """This graph and all subgraphs, depth first, each with its attribute path."""
        yield path, self
        # Sorted, because the keys of a JSON object have no order.
        for name in sorted(self.attributes):
            attribute = self.attributes[name]
            if isinstance(attribute, Graph):
                yield from attribute.walk(f"{path}.{name}" if path else name)

    def map_nodes(self, change: Callable[[Node], Node]) -> "Graph":
        """This graph with `change` applied to each node, also to those of its subgraphs."""
        attributes = dict(self.attributes)
        for name, attribute in self.attributes.items():
            if isinstance(attribute, Graph):
                attributes[name] = attribute.map_nodes(change)
        return Graph(
            inputs=self.inputs,
            nodes=tuple(map(change, self.nodes)),
            output=self.output,
            attributes=attributes,
        )


GraphAttribute = Graph | Embedded | Structure | Function


# The signature


class Port(Row, frozen=True):
    """A value where it enters or leaves a graph or a module."""

    kind: Literal["tensor", "int", "float", "bool", "token", "constant"]
    name: str
    value: Argument = None  # of a constant


class Input(Row, frozen=True):
    """One of the graph's inputs. The role `transient` is that of a non-persistent buffer."""

    role: Literal["user", "parameter", "buffer", "transient", "constant", "token"]
    port: Port
    target: str | None = None  # the name of the weight that feeds it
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

    def input_paths(self) -> list[str]:
        """How each of the flat inputs is reached from the call's arguments."""
        return [path for name, tree in self.parameters() for path in tree.leaf_paths(name)]

    def parameters(self) -> list[tuple[str, Tree]]:
        """Each argument's name and structure: the positional ones, then the keyword ones."""
        positional, keywords = self.inputs.children
        count = len(positional.children)
        names = list(self.parameter_names or ())[:count]
        names += [f"arg_{index}" for index in range(len(names), count)]
        names += [key.text for key in keywords.keys if isinstance(key, Text)]
        trees = (*positional.children, *keywords.children)
        return list(zip(names, trees, strict=True))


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

    def weight_inputs(self) -> dict[str, str]:
        """For each input of the graph that is a weight, the name of that weight."""
        inputs = zip(self.graph.inputs, self.inputs, strict=True)
        return {name: each.target for name, each in inputs if each.is_weight and each.target}

    def nodes(self) -> Iterator[Node]:
        """The nodes of the graph and of all its subgraphs."""
        for _, graph in self.graph.walk():
            yield from graph.nodes

    def devices(self) -> set[str]:
        """The devices that the nodes name, or that the example inputs were on."""
        devices = set()
        for node in self.nodes():
            for argument in node.arguments():
                for leaf in leaves(argument):
                    if isinstance(leaf, Device):
                        devices.add(leaf.name)
        for each in self.inputs:
            tensor = tensor_type(each.type)
            if tensor is not None:
                devices.add(tensor.device)
        return devices
