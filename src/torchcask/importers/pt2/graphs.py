"""A `.pt2`'s graphs. Its nodes have several outputs, where FX and we have `getitem` nodes."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from torchcask.errors import UnknownOperatorError, UnsupportedError, placed
from torchcask.export.notes import NoteEncoder
from torchcask.export.symbols import SymbolEncoder
from torchcask.importers.pt2.values import (
    DTYPES,
    LAYOUTS,
    MEMORY_FORMATS,
    Sizes,
    device_name,
    variant,
)
from torchcask.limits import MAX_NESTING, check_limit
from torchcask.operators.naming import decode_operator
from torchcask.operators.packages import import_advice
from torchcask.operators.upgraders import upgraded_schema
from torchcask.schema import arguments as a
from torchcask.schema import program as p
from torchcask.schema.details import GraphNotes, Note, Step
from torchcask.schema.table import Table
from torchcask.values.arguments import encode_argument

_LISTS = {
    "as_tensors": "as_tensor", "as_nested_tensors": "as_tensors", "as_ints": "as_int",
    "as_int_lists": "as_ints", "as_floats": "as_float", "as_float_lists": "as_floats",
    "as_strings": "as_string", "as_bools": "as_bool", "as_sym_ints": "as_sym_int",
    "as_sym_floats": "as_sym_float", "as_sym_bools": "as_sym_bool",
    "as_optional_tensors": "as_optional_tensor",
}  # fmt: skip
_NONE = p.ConstantType(None)


def plain_argument(kind: str, value: Any) -> a.Argument:
    """Any argument but a graph, an operator or a dict."""
    if kind in _LISTS:
        return a.List(tuple(plain_argument(_LISTS[kind], item) for item in value))
    match kind:
        case "as_none":
            return None
        case "as_tensor":
            return str(value["name"])
        case "as_name":
            return str(value)
        case "as_sym_int" | "as_sym_float" | "as_sym_bool" | "as_optional_tensor":
            return plain_argument(*variant(value))
        case "as_int" | "as_bool" | "as_string":
            return encode_argument(value)
        case "as_float":  # a number, or "NaN" and the like
            return a.encode_float(float(value))
        case "as_complex":
            return encode_argument(complex(float(value["real"]), float(value["imag"])))
        case "as_scalar_type":
            return a.DType(DTYPES[value])
        case "as_layout" | "as_memory_format":
            return a.Option((LAYOUTS if kind == "as_layout" else MEMORY_FORMATS)[value])
        case "as_device":
            return a.Device(device_name(value))
    what = "a native script object" if kind == "as_custom_obj" else f"an argument {kind[:80]!r}"
    raise UnsupportedError(f"it uses {what}, which cannot be stored. Export it without.")


class GraphReader:
    """Reads the graphs of one program."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.operators: Table[p.Operator] = Table()
        self.notes = NoteEncoder(SymbolEncoder())
        self.described: dict[int, GraphNotes] = {}  # by the id of the graph
        self._numbers: dict[str, int] = {}
        self._bound: set[str] = set()

    def types(self, graph: Mapping[str, Any]) -> dict[str, p.Type]:
        found: dict[str, p.Type] = {
            k: self.sizes.tensor(v) for k, v in graph["tensor_values"].items()
        }
        kind: Any
        for kind in ("int", "float", "bool"):
            for name, stored in graph.get(f"sym_{kind}_values", {}).items():
                size = self.sizes.size(stored)
                is_constant = isinstance(size, int | a.Float)
                found[name] = p.ConstantType(size) if is_constant else p.SymbolicType(kind, size)  # type: ignore[arg-type]
        return found

    def operator(self, target: str) -> int:
        if target not in self._numbers:
            if target.startswith("#"):  # a handler's
                names = [target[1:].replace(":", "::", 1)]
            elif target.startswith("torch.ops."):
                names = [
                    target.removeprefix("torch.ops.").replace(".", "::", 1).removesuffix(".default")
                ]
            else:
                names = [
                    f"{namespace}::{target.rpartition('.')[2]}" for namespace in ("python", "torch")
                ]
            found = [p.Operator(name, each[1]) for name in names if (each := decode_operator(name))]
            if not found and not (schema := upgraded_schema(names[0])):
                advice = import_advice(names[0].partition("::")[0])
                raise UnknownOperatorError(
                    f"it calls {target[:200]}, which is not registered. {advice}"
                )
            self._numbers[target] = self.operators.add(
                found[0] if found else p.Operator(names[0], schema)
            )
        return self._numbers[target]

    def note(self, value: p.Type, metadata: Mapping[str, str] | None = None) -> Note:
        note = Note() if metadata is None else self.notes.encode(_meta(metadata))
        binds = {}
        for symbol, path in _bare_symbols(value):
            if (
                symbol not in self._bound
                and symbol not in self.sizes.hints
                and metadata is not None
            ):
                binds[symbol] = path
            self._bound.add(symbol)
        return replace(note, type=self.notes.types.add(value, repr(value)), binds=binds or None)

    def read(
        self, graph: Mapping[str, Any], names: list[str] | None = None, depth: int = 0
    ) -> p.Graph:
        """`names` are those of the inputs, which the graph does not give its constant ones."""
        check_limit("the nesting of graphs", depth, MAX_NESTING)
        body = _Body(self, graph, depth)
        inputs = [plain_argument(*variant(each)) for each in graph["inputs"]]
        names = names or [each if isinstance(each, str) else body.fresh("arg") for each in inputs]
        notes = [self.note(body.type_of(each)) for each in inputs]
        for node in graph["nodes"]:
            with placed(f"node {node.get('name') or node['target']!r:.200}"):
                body.add(node)
        results = tuple(plain_argument(*variant(each)) for each in graph["outputs"])
        output = results[0] if graph.get("is_single_tensor_return") else a.Tuple(results)
        arguments = (output, *(argument for node in body.nodes for argument in node.arguments()))
        used = {leaf for leaf in a.leaves(a.List(arguments)) if isinstance(leaf, str)}
        kept = [
            at
            for at, node in enumerate(body.nodes)
            if node.name in used or node.name not in body.items
        ]
        notes += [*(body.notes[at] for at in kept), Note()]
        made = p.Graph(tuple(names), tuple(body.nodes[at] for at in kept), output, body.attributes)
        self.described[id(made)] = GraphNotes(tuple(notes), body.fresh("output"))
        return made


class _Body:
    def __init__(self, reader: GraphReader, graph: Mapping[str, Any], depth: int) -> None:
        self._reader, self._depth, self._types = reader, depth, reader.types(graph)
        self._taken = set(self._types)
        self.nodes: list[p.Node] = []
        self.notes: list[Note] = []
        self.items: set[str] = set()  # the nodes that only take a result apart
        self.attributes: dict[str, Any] = {}

    def fresh(self, wanted: str) -> str:
        name = wanted if wanted not in self._taken else f"{wanted}_{len(self._taken)}"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def type_of(self, value: a.Argument) -> p.Type:
        if isinstance(value, a.List | a.Tuple):
            kind: Any = "list" if isinstance(value, a.List) else "tuple"
            return p.SequenceType(kind, tuple(map(self.type_of, value.items)))
        return self._types.get(value, _NONE) if isinstance(value, str) else p.ConstantType(value)

    def _argument(self, union: Mapping[str, Any]) -> a.Argument:
        kind, value = variant(union)
        if kind == "as_operator":
            return a.OperatorRef(self._reader.operator(value))
        if kind == "as_string_to_argument":
            return a.Dict(
                tuple(part for k, v in value.items() for part in (a.Text(k), self._argument(v)))
            )
        if kind != "as_graph":
            return plain_argument(kind, value)
        if value["name"] not in self.attributes:
            self.attributes[value["name"]] = self._reader.read(
                value["graph"], None, self._depth + 1
            )
        self.nodes.append(p.Node(self.fresh(value["name"]), p.FETCH, (a.Text(value["name"]),)))
        self.notes.append(self._reader.notes.encode({"nn_module_stack": {}}))
        return self.nodes[-1].name

    def add(self, node: Mapping[str, Any]) -> None:
        operator = self._reader.operator(node["target"])
        name = self._reader.operators.rows[operator].name
        args, kwargs = [], {}
        for each in node["inputs"]:
            if (
                each.get("kind") == 1
                or not each["name"]
                or (each.get("kind") != 2 and name.startswith(("python::", "torch::")))
            ):
                args.append(self._argument(each["arg"]))
            else:
                kwargs[each["name"]] = self._argument(each["arg"])
        outputs = tuple(plain_argument(*variant(each)) for each in node["outputs"])
        is_wrapped = (
            name.startswith("higher_order::") and node.get("is_hop_single_tensor_return") is False
        )
        result: a.Argument = (
            a.Tuple(outputs) if outputs or name.startswith("higher_order::") else None
        )
        if len(outputs) == 1 and not (is_wrapped and isinstance(outputs[0], str)):
            result = outputs[0]
        stem = node.get("name") or re.sub(r"\W", "_", name.partition("::")[2].partition(".")[0])
        own = result if isinstance(result, str) else self.fresh(stem)
        self._emit(p.Node(own, operator, tuple(args), kwargs or None), result, node["metadata"])

    def _emit(self, node: p.Node, result: a.Argument, metadata: Mapping[str, str]) -> None:
        self.nodes.append(node)
        self.notes.append(self._reader.note(self.type_of(result), metadata))
        for at, item in enumerate(result.items if isinstance(result, a.List | a.Tuple) else ()):
            if isinstance(item, str | a.List):
                name = item if isinstance(item, str) else self.fresh("getitem")
                self.items.add(name)
                self._emit(
                    p.Node(name, self._reader.operator("_operator.getitem"), (node.name, at)),
                    item,
                    metadata,
                )


def _bare_symbols(
    value: p.Type, path: tuple[Step, ...] = ()
) -> Iterator[tuple[str, tuple[Step, ...]]]:
    if isinstance(value, p.SymbolicType) and isinstance(value.expression, str):
        yield value.expression, path
    elif isinstance(value, p.SequenceType):
        for at, item in enumerate(value.items):
            yield from _bare_symbols(item, (*path, Step("item", at)))
    elif isinstance(value, p.TensorType):
        for method, sizes in (("size", value.shape), ("stride", value.stride)):
            for at, size in enumerate(sizes):
                if isinstance(size, str):
                    yield size, (*path, Step("method", method), Step("item", at))


def _meta(metadata: Mapping[str, str]) -> dict[str, Any]:
    """Names are joined by commas and semicolons, unescaped: what is ambiguous is left out."""
    entries = [entry.split(",") for entry in metadata.get("nn_module_stack", "").split(";")]
    meta: dict[str, Any] = {"nn_module_stack": {e[0]: (e[1], e[2]) for e in entries if len(e) == 3}}
    if "stack_trace" in metadata:
        meta["stack_trace"] = metadata["stack_trace"]
    if len(pair := metadata.get("torch_fn", "").split(";")) == 2:
        meta["torch_fn"] = pair
    if "source_fn_stack" in metadata:
        meta["source_fn_stack"] = [
            entry.partition(",")[::2] for entry in metadata["source_fn_stack"].split(";")
        ]
    if "custom" in metadata:
        meta["custom"] = json.loads(metadata["custom"])
    return meta
