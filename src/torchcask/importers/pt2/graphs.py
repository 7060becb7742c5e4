"""A `.pt2`'s graphs.

A node there may have several outputs. In FX and in the schema it has one, which `getitem` nodes
take apart, so reading adds those nodes.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from msgspec.structs import replace

from torchcask.errors import UnknownOperatorError, UnsupportedError, placed
from torchcask.export.notes import NoteEncoder
from torchcask.export.symbols import SymbolEncoder
from torchcask.importers.pt2.json_types import Json, JsonObject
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

# For each kind of argument that is a list, the kind of its items.
_LISTS = {
    "as_tensors": "as_tensor", "as_nested_tensors": "as_tensors", "as_ints": "as_int",
    "as_int_lists": "as_ints", "as_floats": "as_float", "as_float_lists": "as_floats",
    "as_strings": "as_string", "as_bools": "as_bool", "as_sym_ints": "as_sym_int",
    "as_sym_floats": "as_sym_float", "as_sym_bools": "as_sym_bool",
    "as_optional_tensors": "as_optional_tensor",
}  # fmt: skip
_NUMBER_KINDS: tuple[Literal["int", "float", "bool"], ...] = ("int", "float", "bool")
_NONE = p.ConstantType(None)
# The `kind` of a node's input says how it was passed. Older files leave it out.
_POSITIONAL = 1
_KEYWORD = 2

# The steps from a node's result to a symbol in it.
_Path = tuple[Step, ...]


def plain_argument(kind: str, value: Json) -> a.Argument:
    """Reads any argument but a graph, an operator or a dict."""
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
        case "as_layout":
            return a.Option(LAYOUTS[value])
        case "as_memory_format":
            return a.Option(MEMORY_FORMATS[value])
        case "as_device":
            return a.Device(device_name(value))
    what = "a native script object" if kind == "as_custom_obj" else f"an argument {kind[:80]!r}"
    raise UnsupportedError(f"it uses {what}, which cannot be stored. Export it without.")


class GraphReader:
    """Reads the graphs of one program.

    Attributes:
        sizes: The reader of the program's symbolic sizes.
        operators: The operators that the graphs call.
        notes: The tables that the nodes' metadata refers to.
        described: Each graph's metadata, by the `id` of the graph that `read` made.
    """

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.operators: Table[p.Operator] = Table()
        self.notes = NoteEncoder(SymbolEncoder())
        self.described: dict[int, GraphNotes] = {}
        self._operator_rows: dict[str, int] = {}
        self._seen_symbols: set[str] = set()

    def types(self, graph: JsonObject) -> dict[str, p.Type]:
        """The type of each of a graph's values, by its name."""
        types: dict[str, p.Type] = {}
        for name, meta in graph["tensor_values"].items():
            types[name] = self.sizes.tensor(meta)
        for kind in _NUMBER_KINDS:
            for name, stored in graph.get(f"sym_{kind}_values", {}).items():
                size = self.sizes.size(stored)
                if isinstance(size, int | a.Float):
                    types[name] = p.ConstantType(size)
                else:
                    types[name] = p.SymbolicType(kind, size)
        return types

    def operator(self, target: str) -> int:
        """The row of the operator that a node's `target` names."""
        if target not in self._operator_rows:
            self._operator_rows[target] = self.operators.add(_find_operator(target))
        return self._operator_rows[target]

    def note(self, value: p.Type, metadata: Mapping[str, str] | None = None) -> Note:
        """The note of a node with this type and metadata. A graph's input has no metadata."""
        note = Note() if metadata is None else self.notes.encode(_meta(metadata))
        # A `.pt2` does not say which node reads a symbol from data. It is the first that has it.
        binds = {}
        for symbol, path in _bare_symbols(value):
            is_from_data = metadata is not None and symbol not in self.sizes.hints
            if is_from_data and symbol not in self._seen_symbols:
                binds[symbol] = path
            self._seen_symbols.add(symbol)
        type_row = self.notes.types.add(value, key=repr(value))
        return replace(note, type=type_row, binds=binds or None)

    def read(self, graph: JsonObject, names: list[str] | None = None, depth: int = 0) -> p.Graph:
        """Reads a graph and its subgraphs.

        `names` are those of the inputs. The graph itself has none for an input that is a constant.
        """
        check_limit("the nesting of graphs", depth, MAX_NESTING)
        body = _Body(self, graph, depth)
        inputs = _plain_arguments(graph["inputs"])
        if not names:
            names = [each if isinstance(each, str) else body.fresh_name("arg") for each in inputs]
        input_notes = [self.note(body.type_of(each)) for each in inputs]
        for node in graph["nodes"]:
            with placed(f"node {node.get('name') or node['target']!r:.200}"):
                body.add(node)
        results = _plain_arguments(graph["outputs"])
        output = results[0] if graph.get("is_single_tensor_return") else a.Tuple(results)
        body.drop_unused_getitems(output)
        made = p.Graph(
            inputs=tuple(names), nodes=tuple(body.nodes), output=output, attributes=body.attributes
        )
        self.described[id(made)] = GraphNotes(
            notes=(*input_notes, *body.notes, Note()), output_name=body.fresh_name("output")
        )
        return made


class _Body:
    """The nodes of one graph as they are read, each with its note."""

    def __init__(self, reader: GraphReader, graph: JsonObject, depth: int) -> None:
        self.nodes: list[p.Node] = []
        self.notes: list[Note] = []
        self.attributes: dict[str, p.GraphAttribute] = {}
        self._reader = reader
        self._depth = depth
        self._types = reader.types(graph)
        self._taken_names = set(self._types)
        self._added_getitems: set[str] = set()

    def fresh_name(self, wanted: str) -> str:
        name = wanted
        if name in self._taken_names:
            name = f"{wanted}_{len(self._taken_names)}"
        while name in self._taken_names:
            name += "_"
        self._taken_names.add(name)
        return name

    def type_of(self, value: a.Argument) -> p.Type:
        if isinstance(value, str):
            return self._types.get(value, _NONE)
        if isinstance(value, a.List):
            return p.SequenceType("list", tuple(map(self.type_of, value.items)))
        if isinstance(value, a.Tuple):
            return p.SequenceType("tuple", tuple(map(self.type_of, value.items)))
        return p.ConstantType(value)

    def add(self, node: JsonObject) -> None:
        row = self._reader.operator(node["target"])
        operator = self._reader.operators.rows[row]
        args = []
        kwargs = {}
        for each in node["inputs"]:
            if _is_positional(each, operator):
                args.append(self._argument(each["arg"]))
            else:
                kwargs[each["name"]] = self._argument(each["arg"])
        result = _result(node, operator)
        if isinstance(result, str):
            name = result
        else:
            name = self.fresh_name(node.get("name") or _name_stem(operator))
        self._append(p.Node(name, row, tuple(args), kwargs or None), result, node["metadata"])

    def drop_unused_getitems(self, output: a.Argument) -> None:
        """Removes the added `getitem` nodes that neither a node nor the `output` uses."""
        arguments = [output]
        for node in self.nodes:
            arguments += node.arguments()
        used = set(a.value_names(arguments))
        unused = self._added_getitems - used
        kept = [index for index, node in enumerate(self.nodes) if node.name not in unused]
        self.nodes = [self.nodes[index] for index in kept]
        self.notes = [self.notes[index] for index in kept]

    def _argument(self, union: JsonObject) -> a.Argument:
        kind, value = variant(union)
        match kind:
            case "as_operator":
                return a.OperatorRef(self._reader.operator(value))
            case "as_graph":
                return self._fetch_subgraph(value)
            case "as_string_to_argument":
                entries: list[a.Argument] = []
                for key, item in value.items():
                    entries += [a.Text(key), self._argument(item)]
                return a.Dict(tuple(entries))
        return plain_argument(kind, value)

    def _fetch_subgraph(self, subgraph: JsonObject) -> str:
        """Makes a subgraph an attribute, adds a node that fetches it, and returns that node."""
        attribute = subgraph["name"]
        if attribute not in self.attributes:
            self.attributes[attribute] = self._reader.read(subgraph["graph"], depth=self._depth + 1)
        name = self.fresh_name(attribute)
        self.nodes.append(p.Node(name, p.FETCH, (a.Text(attribute),)))
        self.notes.append(self._reader.notes.encode({"nn_module_stack": {}}))
        return name

    def _append(self, node: p.Node, result: a.Argument, metadata: Mapping[str, str]) -> None:
        """Appends a node, and a `getitem` for each value or list that its `result` holds."""
        self.nodes.append(node)
        self.notes.append(self._reader.note(self.type_of(result), metadata))
        if not isinstance(result, a.List | a.Tuple):
            return
        for index, item in enumerate(result.items):
            if not isinstance(item, str | a.List):
                continue
            name = item if isinstance(item, str) else self.fresh_name("getitem")
            self._added_getitems.add(name)
            getitem = p.Node(name, self._reader.operator("_operator.getitem"), (node.name, index))
            self._append(getitem, item, metadata)


def _plain_arguments(unions: list[JsonObject]) -> tuple[a.Argument, ...]:
    return tuple(plain_argument(*variant(union)) for union in unions)


def _find_operator(target: str) -> p.Operator:
    """The operator that a target names: one that is registered, or else one with an upgrader."""
    names = _operator_names(target)
    for name in names:
        found = decode_operator(name)
        if found:
            return p.Operator(name, found.schema)
    old_schema = upgraded_schema(names[0])
    if old_schema:
        return p.Operator(names[0], old_schema)
    advice = import_advice(names[0].partition("::")[0])
    raise UnknownOperatorError(f"it calls {target[:200]}, which is not registered. {advice}")


def _operator_names(target: str) -> list[str]:
    """The names that a target may have in the schema."""
    if target.startswith("#"):  # `#namespace:name` is an operator that has a handler
        return [target.removeprefix("#").replace(":", "::", 1)]
    if target.startswith("torch.ops."):
        name = target.removeprefix("torch.ops.").replace(".", "::", 1)
        return [name.removesuffix(".default")]
    function = target.rpartition(".")[2]
    return [f"python::{function}", f"torch::{function}"]


def _is_positional(argument: JsonObject, operator: p.Operator) -> bool:
    kind = argument.get("kind")
    if kind == _POSITIONAL or not argument["name"]:
        return True
    # Where the file does not say, only a plain function takes its named arguments by position.
    return kind != _KEYWORD and operator.namespace in ("python", "torch")


def _result(node: JsonObject, operator: p.Operator) -> a.Argument:
    """What a node returns in FX: one of its outputs, a tuple of them, or None."""
    outputs = _plain_arguments(node["outputs"])
    is_higher_order = operator.namespace == "higher_order"
    if not outputs and not is_higher_order:
        return None
    if len(outputs) != 1:
        return a.Tuple(outputs)
    # A higher-order operator may return a tuple that holds just one value.
    returns_tuple = is_higher_order and node.get("is_hop_single_tensor_return") is False
    if returns_tuple and isinstance(outputs[0], str):
        return a.Tuple(outputs)
    return outputs[0]


def _name_stem(operator: p.Operator) -> str:
    """What to call a node of this operator: `aten::split.Tensor` gives `split`."""
    _, _, name = operator.name.partition("::")
    return re.sub(r"\W", "_", name.partition(".")[0])


def _bare_symbols(value: p.Type, path: _Path = ()) -> Iterator[tuple[str, _Path]]:
    """Each number, size or stride in a type that is just one symbol, with the path to it."""
    if isinstance(value, p.SymbolicType) and isinstance(value.expression, str):
        yield value.expression, path
    elif isinstance(value, p.SequenceType):
        for index, item in enumerate(value.items):
            yield from _bare_symbols(item, (*path, Step("item", index)))
    elif isinstance(value, p.TensorType):
        for method, sizes in (("size", value.shape), ("stride", value.stride)):
            for dim, size in enumerate(sizes):
                if isinstance(size, str):
                    yield size, (*path, Step("method", method), Step("item", dim))


def _meta(metadata: Mapping[str, str]) -> dict[str, Any]:
    """A node's metadata as FX has it.

    A `.pt2` joins names with commas and semicolons and escapes neither. An entry that is ambiguous
    for that reason is left out.
    """
    module_stack = {}
    for entry in metadata.get("nn_module_stack", "").split(";"):
        match entry.split(","):
            case [key, path, cls]:
                module_stack[key] = (path, cls)
    meta: dict[str, Any] = {"nn_module_stack": module_stack}
    if "stack_trace" in metadata:
        meta["stack_trace"] = metadata["stack_trace"]
    torch_fn = metadata.get("torch_fn", "").split(";")
    if len(torch_fn) == 2:
        meta["torch_fn"] = torch_fn
    if "source_fn_stack" in metadata:
        meta["source_fn_stack"] = []
        for entry in metadata["source_fn_stack"].split(";"):
            name, _, function = entry.partition(",")
            meta["source_fn_stack"].append((name, function))
    if "custom" in metadata:
        meta["custom"] = json.loads(metadata["custom"])
    return meta
