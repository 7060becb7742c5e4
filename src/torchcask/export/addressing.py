"""Refuses a graph that reaches past a weight into bytes of its storage that are not stored."""

from collections.abc import Mapping

from torchcask.errors import UnsupportedError
from torchcask.schema import program as p
from torchcask.schema.arguments import Argument, List, leaves
from torchcask.schema.signatures import parse_signature
from torchcask.tensors.encoding import TensorTable
from torchcask.tensors.storages import addresses_storage

# These can return a view of an argument, though their schemas do not say so.
_QUIET_VIEWS = (
    "unsafe_", "_unsafe_view", "dropout", "type_as", "einsum", "atleast_", "broadcast_tensors",
    "meshgrid", "data", "lift", "sum_to_size", "to_dense", "cartesian_prod", "conj_physical",
)  # fmt: skip


def check_addressing(program: p.Program, rows: Mapping[str, int], table: TensorTable) -> None:
    """`rows` are the tensors of the program's weights."""
    trimmed = {name for name, row in rows.items() if not table.is_intact(row)}
    if trimmed:
        inputs = zip(program.graph.inputs, program.inputs, strict=True)
        direct = {
            name: each.target for name, each in inputs if each.target in trimmed and each.target
        }
        _Search(program, rows, table, trimmed).visit(program.graph, direct, direct)


class _Search:
    def __init__(
        self, program: p.Program, rows: Mapping[str, int], table: TensorTable, trimmed: set[str]
    ) -> None:
        self._operators, self._rows = program.operators, rows
        self._table, self._trimmed = table, trimmed

    def visit(self, graph: p.Graph, direct: Mapping[str, str], views: Mapping[str, str]) -> None:
        """`views` leads from each value that may be a view of a trimmed weight to that weight."""
        views, fetched = dict(views), {}
        for node in graph.nodes:
            if node.operator == p.FETCH:
                attribute = graph.attributes[node.args[0].text]  # type: ignore[union-attr]
                if isinstance(attribute, p.Graph):
                    fetched[node.name] = attribute
                    self.visit(attribute, {}, {})
                elif isinstance(attribute, p.Embedded) and attribute.weight in self._trimmed:
                    views[node.name] = attribute.weight
                continue
            used = [leaf for leaf in leaves(List(node.arguments())) if isinstance(leaf, str)]
            weight = next(
                (views[name] for name in self._aliased(node, used) if name in views), None
            )
            if weight is None:
                continue
            views[node.name] = weight
            name = self._operators[node.operator].name
            by_keyword = any(key.endswith("_storage_offset") for key in node.kwargs or ())
            if by_keyword or (addresses_storage(name) and not self._is_kept(node, direct)):
                raise UnsupportedError(
                    f"node {node.name!r} ({name}) addresses the storage of weight {weight!r}, of "
                    "which only the bytes that weights see are stored. Clone that weight, or "
                    "register the whole storage as a buffer."
                )
            for inner in filter(None, map(fetched.get, used)):
                self.visit(inner, {}, dict.fromkeys(inner.inputs, weight))

    def _aliased(self, node: p.Node, used: list[str]) -> list[str]:
        """The values whose storage the node may address, or its result may share."""
        operator = self._operators[node.operator]
        quiet = any(part in operator.name.partition("::")[2] for part in _QUIET_VIEWS)
        if not operator.schema or quiet or addresses_storage(operator.name):
            return used
        signature = parse_signature(operator.schema)
        given = signature.bind(node)
        aliased = List(tuple(given.get(each.name) for each in signature.parameters if each.alias))
        return [leaf for leaf in leaves(aliased) if isinstance(leaf, str)]

    def _is_kept(self, node: p.Node, direct: Mapping[str, str]) -> bool:
        """Whether it is an `as_strided` of a weight itself that stays within the stored bytes."""
        operator = self._operators[node.operator]
        if (
            operator.name not in ("aten::as_strided", "aten::as_strided_copy")
            or not operator.schema
        ):
            return False
        given = parse_signature(operator.schema).bind(node)
        source, offset = given["self"], given.get("storage_offset")
        shape, stride = _integers(given["size"]), _integers(given["stride"])
        if not isinstance(source, str) or source not in direct or shape is None or stride is None:
            return False
        return isinstance(offset, int | None) and self._table.keeps(
            self._rows[direct[source]], shape, stride, offset
        )


def _integers(argument: Argument) -> tuple[int, ...] | None:
    found = list(leaves(argument))
    integers = tuple(leaf for leaf in found if isinstance(leaf, int))
    return integers if len(integers) == len(found) else None
