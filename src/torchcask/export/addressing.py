"""Refuses a graph that reaches past a weight into bytes of its storage that are not stored.

A weight is *trimmed* if it views part of a larger storage, of which only that part is saved.
"""

from collections.abc import Mapping

from torchcask.errors import UnsupportedError
from torchcask.operators import traits
from torchcask.schema import program as p
from torchcask.schema.arguments import Argument, leaves, value_names
from torchcask.schema.signatures import parse_signature
from torchcask.tensors.encoding import TensorTable

# Maps the name of a value in a graph to the name of a trimmed weight.
_WeightsByValue = Mapping[str, str]


def check_addressing(program: p.Program, rows: Mapping[str, int], table: TensorTable) -> None:
    """Raises if the program may read bytes that are not stored.

    `rows` gives the row in `table` for the name of each of the program's weights.
    """
    trimmed = {name for name, row in rows.items() if not table.is_intact(row)}
    if not trimmed:
        return
    weights = {name: each for name, each in program.weight_inputs().items() if each in trimmed}
    _Search(program, rows, table, trimmed).visit(program.graph, weights, views=weights)


class _Search:
    """Follows the views of the trimmed weights through a program."""

    def __init__(
        self, program: p.Program, rows: Mapping[str, int], table: TensorTable, trimmed: set[str]
    ) -> None:
        self._operators = program.operators
        self._rows = rows
        self._table = table
        self._trimmed = trimmed

    def visit(self, graph: p.Graph, weights: _WeightsByValue, views: _WeightsByValue) -> None:
        """Checks one graph, whose inputs may be trimmed `weights`, or `views` of them."""
        views = dict(views)
        subgraphs: dict[str, p.Graph] = {}
        for node in graph.nodes:
            if node.operator == p.FETCH:
                attribute = graph.attributes[node.args[0].text]  # type: ignore[union-attr]
                if isinstance(attribute, p.Graph):
                    subgraphs[node.name] = attribute
                    self.visit(attribute, weights={}, views={})
                elif isinstance(attribute, p.Embedded) and attribute.weight in self._trimmed:
                    views[node.name] = attribute.weight
                continue
            weight = next((views[name] for name in self._aliased(node) if name in views), None)
            if weight is None:
                continue
            views[node.name] = weight
            self._check_call(node, weight, weights)
            # A higher-order operator may pass the view to any input of its subgraphs.
            for name in value_names(node.arguments()):
                if name in subgraphs:
                    subgraph = subgraphs[name]
                    self.visit(subgraph, weights={}, views=dict.fromkeys(subgraph.inputs, weight))

    def _aliased(self, node: p.Node) -> list[str]:
        """The values whose storage the node may address, or its result may share."""
        operator = self._operators[node.operator]
        if traits.may_return_undeclared_view(operator) or traits.addresses_storage(operator):
            return value_names(node.arguments())
        return value_names(traits.aliased_arguments(operator, node))

    def _check_call(self, node: p.Node, weight: str, weights: _WeightsByValue) -> None:
        """Raises if the node, which is given a view of `weight`, may read outside that view."""
        operator = self._operators[node.operator]
        # `auto_functionalized_v2` rebuilds a view `x` from keywords such as `_x_storage_offset`.
        rebuilds_view = any(key.endswith("_storage_offset") for key in node.kwargs or ())
        if rebuilds_view or (
            traits.addresses_storage(operator) and not self._stays_in_stored_bytes(node, weights)
        ):
            raise UnsupportedError(
                f"node {node.name!r} ({operator.name}) addresses the storage of weight "
                f"{weight!r}, of which only the bytes that weights see are stored. Clone that "
                "weight, or register the whole storage as a buffer."
            )

    def _stays_in_stored_bytes(self, node: p.Node, weights: _WeightsByValue) -> bool:
        """Only an `as_strided` of a weight itself, with constant arguments, can be shown to."""
        operator = self._operators[node.operator]
        if operator.name not in ("aten::as_strided", "aten::as_strided_copy"):
            return False
        if not operator.schema:
            return False
        given = parse_signature(operator.schema).bind(node)
        source = given["self"]
        if not isinstance(source, str) or source not in weights:
            return False
        shape = _constant_integers(given["size"])
        stride = _constant_integers(given["stride"])
        offset = given.get("storage_offset")
        if shape is None or stride is None or not isinstance(offset, int | None):
            return False
        return self._table.keeps(self._rows[weights[source]], shape, stride, offset)


def _constant_integers(argument: Argument) -> tuple[int, ...] | None:
    """The items of a list of integers, or None if any of them is computed."""
    items = list(leaves(argument))
    integers = tuple(item for item in items if isinstance(item, int))
    return integers if len(integers) == len(items) else None
