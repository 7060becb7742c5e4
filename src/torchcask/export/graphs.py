"""FX graphs to the schema and back, node for node."""

import functools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils import _pytree as pytree

from torchcask.errors import CaskError, InvalidError, UnsupportedError, placed
from torchcask.export.names import check_identifier, check_path
from torchcask.export.native import NodeTarget
from torchcask.export.notes import NoteDecoder, NoteEncoder
from torchcask.limits import MAX_NESTING, check_limit
from torchcask.operators.handlers import handler_of
from torchcask.operators.naming import AutogradFunction, encode_operator
from torchcask.schema import program as p
from torchcask.schema.arguments import Argument, Global, OperatorRef, Text
from torchcask.schema.details import GraphNotes
from torchcask.schema.table import Table
from torchcask.values.arguments import decode_argument, encode_argument, unstorable
from torchcask.values.classes import find_class
from torchcask.values.trees import decode_tree, encode_tree

# The function through which export calls a `torch.autograd.Function`.
_AUTOGRAD_FUNCTION_CALLER = "_call_custom_autograd_function_in_pre_dispatch"


class GraphEncoder:
    """Encodes the graphs of one program.

    Attributes:
        operators: The operators that the graphs call.
        described: Each graph's metadata, by the `id` of the encoded graph.
        embedded: The tensors that are attributes of graphs, by their names as weights.
    """

    def __init__(self, notes: NoteEncoder) -> None:
        self.operators: Table[p.Operator] = Table()
        self.described: dict[int, GraphNotes] = {}
        self.embedded: dict[str, torch.Tensor] = {}
        self._notes = notes
        self._rows_by_id: dict[int, int] = {}
        self._targets: list[NodeTarget] = []  # kept alive, so that no other object gets their ids

    def encode(
        self, module: fx.GraphModule, path: str = "", weights: Container[str] = ()
    ) -> p.Graph:
        """Encodes a graph and its subgraphs.

        Args:
            module: The graph, with its attributes.
            path: The names of the attributes that lead to a subgraph, each after a `/`.
            weights: The names of the inputs that are weights.
        """
        check_limit("the nesting of graphs", path.count("/"), MAX_NESTING)
        inputs: list[fx.Node] = []
        calls: list[fx.Node] = []
        output: fx.Node | None = None
        stored_nodes: list[p.Node] = []
        attributes: dict[str, p.GraphAttribute] = {}
        try:
            for node in module.graph.nodes:
                if node.op == "placeholder":
                    inputs.append(node)
                elif node.op == "output":
                    output = node
                else:
                    calls.append(node)
                    stored_nodes.append(self._node(node, module, path, attributes))
            result = None if output is None else encode_argument(output.args[0], self._reference)
        except CaskError:
            # Entering `placed` for each node would slow every save.
            with placed(f"node {node.name!r}"):
                raise
        if output is None:
            raise UnsupportedError("a graph has no output node. Export it again.")
        graph = p.Graph(
            inputs=tuple(node.name for node in inputs),
            nodes=tuple(stored_nodes),
            output=result,
            attributes=attributes,
        )
        notes = [self._notes.encode(node.meta, is_weight=node.name in weights) for node in inputs]
        notes += [self._notes.encode(node.meta) for node in (*calls, output)]
        self.described[id(graph)] = GraphNotes(
            notes=tuple(notes), output_name=output.name, meta=self._notes.plain(module.meta)
        )
        return graph

    def _node(
        self,
        node: fx.Node,
        module: fx.GraphModule,
        path: str,
        attributes: dict[str, p.GraphAttribute],
    ) -> p.Node:
        """Encodes a node. An attribute that it fetches is added to `attributes`."""
        if node.op == "get_attr":
            name = str(node.target)
            if name not in attributes:
                value = functools.reduce(getattr, name.split("."), module)
                attributes[name] = self._attribute(value, f"{path}/{name}", node)
            return p.Node(node.name, p.FETCH, (Text(name),))
        if node.op != "call_function":
            raise UnsupportedError(f"it is a {node.op}. Give the result of torch.export.export.")
        args: list[Argument] = []
        for argument in node.args:
            if type(argument) is fx.Node:  # most arguments are, and this spares them a call
                args.append(argument.name)
            else:
                args.append(encode_argument(argument, self._reference))
        kwargs = {key: encode_argument(each, self._reference) for key, each in node.kwargs.items()}
        return p.Node(node.name, self._operator(node.target), tuple(args), kwargs or None)

    def _operator(self, target: NodeTarget) -> int:
        if id(target) not in self._rows_by_id:
            self._rows_by_id[id(target)] = self.operators.add(encode_operator(target))
            self._targets.append(target)
        return self._rows_by_id[id(target)]

    def _reference(self, value: object) -> Argument:
        """Encodes an argument that is a node or an operator."""
        if isinstance(value, fx.Node):
            return value.name
        if isinstance(value, torch._ops.OperatorBase) or handler_of(value):
            return OperatorRef(self._operator(value))
        return unstorable(value)

    def _attribute(self, value: Any, path: str, node: fx.Node) -> p.GraphAttribute:
        if isinstance(value, fx.GraphModule):
            return self.encode(value, path)
        if isinstance(value, torch.Tensor):
            name = "_embedded" + path.replace("/", ".")
            self.embedded[name] = value
            return p.Embedded(name)
        if not isinstance(value, pytree.TreeSpec):
            unstorable(value)  # which raises
        # `flat_apply` is given its function as a pytree whose context is a `_ConstantFunction`.
        constant = getattr(value.context, "value", None)
        function = getattr(constant, "func", None)
        if function is None:
            return p.Structure(encode_tree(value))
        if getattr(function, "__name__", "") == _AUTOGRAD_FUNCTION_CALLER:
            function = _autograd_function(node)
        return p.Function(self._operator(function))


def _autograd_function(node: fx.Node) -> AutogradFunction:
    """The class that the users of `node` call.

    Each is a `flat_apply`, whose third argument is the class's dotted name.
    """
    names = {user.args[2] for user in node.users}
    if len(names) == 1:
        module, _, name = str(names.pop()).rpartition(".")
        cls = find_class(Global(module, name), torch.autograd.Function)
        if cls:
            return AutogradFunction(cls)
    raise UnsupportedError("it calls an autograd Function that has no name. Use a custom operator.")


class DecodedGraph(NamedTuple):
    """What a `GraphModule` is made from."""

    root: torch.nn.Module  # holds the graph's attributes
    graph: fx.Graph
    meta: Mapping[str, Any]


class GraphDecoder:
    """Decodes the graphs of one program."""

    def __init__(
        self,
        ops: Sequence[NodeTarget],
        notes: NoteDecoder,
        described: Iterator[GraphNotes],
        weight: Callable[[str], torch.Tensor],
    ) -> None:
        """`described` gives the graphs' metadata in the order of `Graph.walk`."""
        self._ops = ops
        self._notes = notes
        self._described = described
        self._weight = weight

    def decode(self, stored: p.Graph) -> DecodedGraph:
        described = next(self._described)
        root = self._root(stored)
        builder = _GraphBuilder(self._ops)
        for name in stored.inputs:
            builder.add_input(name)
        for node in stored.nodes:
            builder.add_node(node)
        builder.add_output(described.output_name, stored.output)
        for made, note in zip(builder.nodes.values(), described.notes, strict=True):
            made.meta = self._notes.decode(note)
        meta = {key: decode_argument(value) for key, value in described.meta.items()}
        return DecodedGraph(root, builder.graph, meta)

    def _root(self, stored: p.Graph) -> torch.nn.Module:
        """A module that has the graph's attributes, each at its attribute path."""
        root = torch.nn.Module()
        # Subgraphs take their metadata from `described`, so they go in the order of `Graph.walk`.
        for path in sorted(stored.attributes):
            check_path(path, "graph attribute", fx.GraphModule)
            *submodules, name = path.split(".")
            owner: Any = root
            for submodule in submodules:
                owner = owner._modules.setdefault(submodule, torch.nn.Module())
            setattr(owner, name, self._attribute(stored.attributes[path]))
        return root

    def _attribute(self, attribute: p.GraphAttribute) -> object:
        match attribute:
            case p.Embedded(weight):
                return self._weight(weight)
            case p.Structure(tree):
                return decode_tree(tree)
            case p.Function(operator):
                # Few programs need this private module, and importing it registers an operator.
                from torch._higher_order_ops.flat_apply import _ConstantFunction

                return pytree.tree_structure(_ConstantFunction(self._ops[operator]))
        subgraph = self.decode(attribute)
        module = fx.GraphModule(subgraph.root, subgraph.graph)
        module.meta.update(subgraph.meta)
        return module


class _GraphBuilder:
    """Builds one FX graph, whose nodes get exactly the stored names."""

    def __init__(self, ops: Sequence[NodeTarget]) -> None:
        self.graph = fx.Graph()
        self.nodes: dict[str, fx.Node] = {}
        self._ops = ops

    def add_input(self, name: str) -> None:
        self._create(name, "placeholder", name)

    def add_node(self, node: p.Node) -> None:
        args = tuple([decode_argument(argument, self._resolve) for argument in node.args])
        if node.operator == p.FETCH:
            self._create(node.name, "get_attr", args[0])
            return
        kwargs = {}
        for key, argument in (node.kwargs or {}).items():
            check_identifier(key, "argument")
            kwargs[key] = decode_argument(argument, self._resolve)
        self._create(node.name, "call_function", self._ops[node.operator], args, kwargs)

    def add_output(self, name: str, result: Argument) -> None:
        if name in self.nodes:
            raise InvalidError(f"the name {name!r} is taken")
        self._create(name, "output", "output", (decode_argument(result, self._resolve),))

    def _create(
        self,
        name: str,
        op: str,
        target: NodeTarget,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> None:
        check_identifier(name, "node")
        node = self.graph.create_node(op, target, args, kwargs, name)
        if node.name != name:
            # FX avoids the names of builtins, such as `input`, but export gives them to nodes.
            node.name = name
            self.graph._graph_namespace._obj_to_name[node] = name
        self.nodes[name] = node

    def _resolve(self, argument: Argument) -> object:
        """Decodes an argument that is a node or an operator."""
        if isinstance(argument, str):
            return self.nodes[argument]
        if isinstance(argument, OperatorRef):
            return self._ops[argument.index]
        return decode_argument(argument)
