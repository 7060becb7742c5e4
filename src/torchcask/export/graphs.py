"""FX graphs to the schema and back, node for node."""

import functools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from torchcask.errors import CaskError, InvalidError, UnsupportedError, placed
from torchcask.export.names import check_identifier, check_path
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


class GraphEncoder:
    def __init__(self, notes: NoteEncoder) -> None:
        self._notes = notes
        self.operators: Table[p.Operator] = Table()
        self.described: dict[int, GraphNotes] = {}  # by the id of the stored graph
        self.embedded: dict[str, torch.Tensor] = {}
        self._numbers: dict[int, tuple[int, Any]] = {}

    def encode(
        self, module: fx.GraphModule, path: str = "", weights: Container[str] = ()
    ) -> p.Graph:
        check_limit("the nesting of graphs", path.count("/"), MAX_NESTING)
        inputs, nodes, output = [], [], None
        attributes: dict[str, Any] = {}
        try:
            for node in module.graph.nodes:
                if node.op == "placeholder":
                    inputs.append(node)
                elif node.op == "output":
                    output = node
                else:
                    nodes.append((node, self._node(node, module, path, attributes)))
            result = output and encode_argument(output.args[0], self._other)
        except CaskError:
            with placed(f"node {node.name!r}"):
                raise
        if output is None:
            raise UnsupportedError("a graph has no output node. Export it again.")
        notes = [self._notes.encode(n.meta, n.name in weights) for n in inputs]
        notes += [self._notes.encode(n.meta) for n in (*(node for node, _ in nodes), output)]
        names = tuple(node.name for node in inputs)
        graph = p.Graph(names, tuple(stored for _, stored in nodes), result, attributes)
        meta = self._notes.plain(module.meta)
        self.described[id(graph)] = GraphNotes(tuple(notes), output.name, meta)
        return graph

    def _node(
        self, node: fx.Node, module: fx.GraphModule, path: str, attributes: dict[str, Any]
    ) -> p.Node:
        if node.op == "get_attr":
            name = str(node.target)
            if name not in attributes:
                value = functools.reduce(getattr, name.split("."), module)
                attributes[name] = self._attribute(value, f"{path}/{name}", node)
            return p.Node(node.name, p.FETCH, (Text(name),))
        if node.op != "call_function":
            raise UnsupportedError(f"it is a {node.op}. Give the result of torch.export.export.")
        args = tuple(
            [a.name if type(a) is fx.Node else encode_argument(a, self._other) for a in node.args]
        )
        kwargs = {k: encode_argument(v, self._other) for k, v in node.kwargs.items()}
        return p.Node(node.name, self._operator(node.target), args, kwargs or None)

    def _operator(self, op: Any) -> int:
        if id(op) not in self._numbers:
            self._numbers[id(op)] = self.operators.add(encode_operator(op)), op
        return self._numbers[id(op)][0]

    def _other(self, value: Any) -> Argument:
        if isinstance(value, fx.Node):
            return value.name
        if isinstance(value, torch._ops.OperatorBase) or handler_of(value):
            return OperatorRef(self._operator(value))
        return unstorable(value)

    def _attribute(self, value: Any, path: str, node: fx.Node) -> Any:
        if isinstance(value, fx.GraphModule):
            return self.encode(value, path)
        if isinstance(value, torch.Tensor):
            name = "_embedded" + path.replace("/", ".")
            self.embedded[name] = value
            return p.Embedded(name)
        if not isinstance(value, pytree.TreeSpec):
            return unstorable(value)
        function = getattr(getattr(value.context, "value", None), "func", None)
        if function is None:
            return p.Structure(encode_tree(value))
        if getattr(function, "__name__", "") == "_call_custom_autograd_function_in_pre_dispatch":
            function = _autograd_function(node)
        return p.Function(self._operator(function))


def _autograd_function(node: fx.Node) -> AutogradFunction:
    """The class is the first argument of the call, by its dotted name."""
    names = {user.args[2] for user in node.users}
    module, _, name = str(names.pop()).rpartition(".") if len(names) == 1 else ("", "", "")
    if cls := find_class(Global(module, name), torch.autograd.Function):
        return AutogradFunction(cls)
    raise UnsupportedError("it calls an autograd Function that has no name. Use a custom operator.")


class GraphDecoder:
    def __init__(
        self,
        ops: Sequence[Any],
        notes: NoteDecoder,
        described: Iterator[GraphNotes],
        weight: Callable[[str], torch.Tensor],
    ) -> None:
        self._ops, self._notes, self._described, self._weight = ops, notes, described, weight

    def decode(self, stored: p.Graph) -> tuple[torch.nn.Module, fx.Graph, Mapping[str, Any]]:
        """A module with the graph's attributes, the graph, and its module's metadata."""
        described = next(self._described)
        root, graph = torch.nn.Module(), fx.Graph()
        for name in sorted(stored.attributes):  # as `Graph.walk` goes
            *path, last = check_path(name, "graph attribute", fx.GraphModule).split(".")
            owner = root
            for part in path:
                owner = owner._modules.setdefault(part, torch.nn.Module())  # type: ignore[assignment]
            setattr(owner, last, self._attribute(stored.attributes[name]))
        values: dict[str, fx.Node] = {}

        def other(argument: Argument) -> Any:
            if isinstance(argument, str):
                return values[argument]
            return (
                self._ops[argument.index]
                if isinstance(argument, OperatorRef)
                else decode_argument(argument)
            )

        def add(name: str, op: str, target: Any, args: Any = (), kwargs: Any = None) -> None:
            node = values[name] = graph.create_node(
                op, target, args, kwargs, check_identifier(name, "node")
            )
            if node.name != name:  # FX steers clear of some names that export then gives
                node.name = graph._graph_namespace._obj_to_name[node] = name

        for name in stored.inputs:
            add(name, "placeholder", name)
        for node in stored.nodes:
            args = tuple([decode_argument(argument, other) for argument in node.args])
            if node.operator == p.FETCH:
                add(node.name, "get_attr", args[0])
            else:
                kwargs = {
                    check_identifier(k, "argument"): decode_argument(v, other)
                    for k, v in (node.kwargs or {}).items()
                }
                add(node.name, "call_function", self._ops[node.operator], args, kwargs)
        if described.output_name in values:
            raise InvalidError(f"the name {described.output_name!r} is taken")
        add(described.output_name, "output", "output", (decode_argument(stored.output, other),))
        for made, note in zip(values.values(), described.notes, strict=True):
            made.meta = self._notes.decode(note)
        return root, graph, {key: decode_argument(value) for key, value in described.meta.items()}

    def _attribute(self, attribute: p.Graph | p.Embedded | p.Structure | p.Function) -> Any:
        match attribute:
            case p.Embedded(weight):
                return self._weight(weight)
            case p.Structure(tree):
                return decode_tree(tree)
            case p.Function(operator):
                from torch._higher_order_ops.flat_apply import _ConstantFunction

                return pytree.tree_structure(_ConstantFunction(self._ops[operator]))
        root, graph, meta = self.decode(attribute)
        module = fx.GraphModule(root, graph)
        module.meta.update(meta)
        return module
