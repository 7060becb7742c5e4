"""The rules for a TorchScript module. Its interpreter checks no counts, so we do."""

import graphlib
from collections.abc import Container

from torchcask import limits
from torchcask.errors import InvalidError, placed
from torchcask.limits import check_limit
from torchcask.schema.arguments import Argument, List, Text
from torchcask.schema.manifest import Entry, Manifest
from torchcask.schema.script import (
    NAMED,
    SUBGRAPH_CALLS,
    Block,
    ItemShapes,
    Method,
    Script,
    ScriptType,
    Shapes,
    Statement,
)
from torchcask.schema.signatures import parse_signature
from torchcask.schema.verifier import (
    require,
    verify_argument,
    verify_device,
    verify_dtype,
    verify_index,
    verify_operators,
)

_NOTHING = ScriptType("None")
_ITEM_COUNTS = {"List": 1, "Optional": 1, "Future": 1, "Await": 1, "Enum": 1, "Dict": 2}


class _References(Container[str]):
    def __init__(self, script: Script, tensors: int, objects: int) -> None:
        self._script, self._counts = script, {"tensor": tensors, "object": objects}

    def __contains__(self, reference: object) -> bool:
        kind, _, rest = str(reference).partition(":")
        number, dot, member = rest.partition(".")
        if not (number.isascii() and number.isdigit() and len(number) < 10):
            return False
        if kind != "member":
            return not dot and int(number) < self._counts.get(kind, 0)
        found = self._script.types[int(number) :][:1]
        return bool(found) and found[0].kind == "Enum" and member in found[0].constants


def verify_script(script: Script, tensors: int) -> None:
    verify_operators(script.operators)
    _verify_types(script)
    require(script.objects, "it holds no module")
    counts: list[int] = []
    for index, each in enumerate(script.objects):
        verify_index(each.type, script.types, "type")
        found = script.types[each.type]
        is_object = found.kind in ("Class", "Module") and len(found.fields) == len(each.values)
        require(is_object, "an object does not fit its type")
        verify_argument(List(each.values), _References(script, tensors, index))
        # Python wraps a shared submodule once for each way to it.
        inner = [int(v[7:]) for v in each.values if isinstance(v, str) and v.startswith("object:")]
        counts.append(1 + sum(counts[child] for child in inner))
        check_limit("the number of submodules", counts[-1], limits.MAX_SUBMODULES)
    require(script.root.kind == "Module", "its last object is not a module")
    references = _References(script, tensors, 0)
    calls: dict[tuple[int, str], set[tuple[int, str]]] = {}
    for index, found in enumerate(script.types):
        verify_argument(List(tuple(found.constants.values())), references)
        for method in found.methods:
            with placed(f"method {found.name}.{method.name}"):
                calls[index, method.name] = _verify_method(script, index, method, references)
    try:
        depth: dict[tuple[int, str], int] = {}
        for key in graphlib.TopologicalSorter(calls).static_order():
            depth[key] = 1 + max((depth[callee] for callee in calls[key]), default=0)
            check_limit("the depth of calls", depth[key], limits.MAX_PATH_DEPTH)
    except graphlib.CycleError:
        raise InvalidError("a method calls itself") from None


def _verify_types(script: Script) -> None:
    sizes: list[int] = []
    depths: list[int] = []
    for index, found in enumerate(script.types):
        parts = [*found.items, *(field.type for field in found.fields)]
        for part in parts:
            verify_index(part, index, "earlier type")
        count = None if found.kind in ("Tuple", "Union") else _ITEM_COUNTS.get(found.kind, 0)
        require(count in (None, len(found.items)), f"a {found.kind} has {len(found.items)} items")
        depths.append(1 + max((depths[part] for part in parts), default=0))
        sizes.append(1 if found.kind in ("Class", "Module") else 1 + sum(sizes[p] for p in parts))
        check_limit("the nesting of a type", depths[-1], limits.MAX_PATH_DEPTH)
        check_limit("the size of a type", sizes[-1], limits.MAX_TYPE_SIZE)
        if found.kind in NAMED:
            _verify_names(found)
        else:
            require(not (found.fields or found.methods), f"a {found.kind} has members")


def _verify_names(found: ScriptType) -> None:
    check_limit("the length of a type's name", len(found.name), limits.MAX_NAME_LENGTH)
    root, *path = found.name.split(".")
    named = root == "__torch__" and path and all(path) and path[-1].isidentifier()
    require(named and path[:2] != ["torch", "classes"], f"{found.name!r} is not a type's name")
    for names in ([f.name for f in found.fields], [m.name for m in found.methods]):
        distinct = len(set(names)) == len(names)
        require(
            distinct and all(n and "." not in n for n in names), f"{found.name} has a bad member"
        )


def _verify_method(
    script: Script, owner: int, method: Method, references: _References
) -> set[tuple[int, str]]:
    """Returns the methods that it calls."""
    declared = [parameter.type for parameter in method.parameters]
    for index in (*declared, method.returns):
        verify_index(index, script.types, "type")
    for parameter in method.parameters:
        verify_argument(List(parameter.default or ()), references)
    body = method.body
    require((body is None) == ("Interface" in script.types[owner].kind), "it has no body")
    if body is None:
        return set()
    require(body.inputs[:1] == (owner,), "its first input is not its object")
    require(
        len(body.inputs) == 1 + len(declared) and len(body.outputs) == 1,
        "it does not fit its signature",
    )
    checker = _Checker(script, references)
    checker.block(body, set(), 0)
    return checker.calls


class _Checker:
    def __init__(self, script: Script, references: _References) -> None:
        self._script, self._references = script, references
        self._types: list[int] = []
        self.calls: set[tuple[int, str]] = set()

    def _define(self, types: tuple[int, ...]) -> range:
        for index in types:
            verify_index(index, self._script.types, "type")
        self._types += types
        return range(len(self._types) - len(types), len(self._types))

    def block(self, block: Block, visible: set[int], depth: int) -> None:
        check_limit("the nesting of blocks", depth, limits.MAX_PATH_DEPTH)
        own = list(self._define(block.inputs))
        visible.update(own)
        for statement in block.statements:
            verify_index(statement.operator, self._script.operators, "operator")
            name = self._script.operators[statement.operator].name
            require(visible.issuperset(statement.inputs), "a value is used before it is defined")
            outputs = self._define(statement.outputs)
            for inner in statement.blocks:
                self.block(inner, set() if name in SUBGRAPH_CALLS else visible, depth + 1)
            for attribute in statement.attributes.values() if statement.attributes else ():
                verify_argument(attribute, self._references)
            if not self._fits(statement, name):
                raise InvalidError(f"a {name} has the wrong inputs, outputs or blocks")
            own += outputs
            visible.update(outputs)
        require(visible.issuperset(block.outputs), "a value is used before it is defined")
        visible.difference_update(own)

    def _fits(self, statement: Statement, name: str) -> bool:
        ins, outs = len(statement.inputs), len(statement.outputs)
        blocks = [(len(block.inputs), len(block.outputs)) for block in statement.blocks]
        types = self._script.types
        first = types[self._types[statement.inputs[0]]] if ins else _NOTHING
        made = types[statement.outputs[0]] if outs == 1 else _NOTHING
        attributes = statement.attributes or {}
        match name.partition(".")[0].removeprefix("prim::"):
            case "If":
                return ins == 1 and blocks == [(0, outs)] * 2
            case "Loop":
                return ins == outs + 2 and blocks == [(outs + 1, outs + 1)]
            case "fork" | "awaitable":
                return outs == 1 and blocks == [(ins, 1)]
            case _ if blocks:
                return False
            case "Constant":
                return (ins, outs) == (0, 1) and "value" in attributes
            case "GetAttr" | "SetAttr" as kind:
                field = next(
                    (f for f in first.fields if Text(f.name) == attributes.get("name")), None
                )
                counts = (1, 1) if kind == "GetAttr" else (2, 0)
                if field is None or (ins, outs) != counts or first.kind == "NamedTuple":
                    return False
                # An object's slots are found by its declared type.
                return made.kind not in ("Class", "Module") or statement.outputs[0] == field.type
            case "CallMethod":
                return outs == 1 and self._calls(statement, first, attributes.get("name"))
            case "Enter" | "Exit" as kind:
                return (ins, outs) == (1, 1) and self._calls(
                    statement, first, Text(f"__{kind.lower()}__"), False
                )
            case "CreateObject":
                return ins == 0 and made.kind == "Class"
            case "TupleConstruct":
                return made.kind in ("Tuple", "NamedTuple") and ins == len(
                    made.items or made.fields
                )
            case "TupleUnpack":
                return (
                    ins == 1
                    and first.kind in ("Tuple", "NamedTuple")
                    and outs == len(first.items or first.fields)
                )
            case "ListConstruct":
                return made.kind == "List"
            case "DictConstruct":
                return made.kind == "Dict" and ins % 2 == 0
            case "ListUnpack":
                return ins == 1 and first.kind == "List"
            case "ConstantChunk":
                has_dim = isinstance(attributes.get("dim"), int)
                return ins == 1 and has_dim and attributes.get("chunks") == outs
            case "TupleSlice":
                begin, end = attributes.get("beg"), attributes.get("end")
                size = len(first.items or first.fields)
                return (
                    isinstance(begin, int)
                    and isinstance(end, int)
                    and 0 <= begin <= end <= size
                    and (ins, outs) == (1, 1)
                )
            case "isinstance":
                return (ins, outs) == (1, 1) and self._lists_types(attributes.get("types"))
        schema = self._script.operators[statement.operator].schema
        if schema is None:
            return outs == 1
        signature = parse_signature(schema)
        enough = (
            ins >= len(signature.parameters)
            if signature.variadic
            else ins == len(signature.parameters)
        )
        return enough and (
            outs == len(signature.returns) or (signature.returns == ("...",) and outs == 1)
        )

    def _calls(
        self, statement: Statement, owner: ScriptType, name: Argument, counted: bool = True
    ) -> bool:
        method = next((m for m in owner.methods if Text(m.name) == name), None)
        if method is None:
            return False
        self.calls.add((self._types[statement.inputs[0]], method.name))
        return not counted or len(statement.inputs) == 1 + len(method.parameters)

    def _lists_types(self, listed: Argument) -> bool:
        count = len(self._script.types)
        return isinstance(listed, List) and all(
            type(t) is int and 0 <= t < count for t in listed.items
        )


def verify_shapes(shapes: Shapes, script: Script) -> None:
    for index, shape in enumerate(shapes.shapes):
        if isinstance(shape, ItemShapes):
            for item in shape.items:
                verify_index(item, index, "earlier shape")
            continue
        verify_dtype(shape.dtype or "bool")
        verify_device(shape.device or "cpu")
        check_limit("the rank of a tensor", len(shape.shape or ()), limits.MAX_RANK)
        numbers = [n for n in (*(shape.shape or ()), *(shape.stride or ())) if n is not None]
        require(all(0 <= number < 2**63 for number in numbers), "a shape is impossible")
    bodies = [body for _, _, body in script.bodies()]
    require(len(bodies) == len(shapes.methods), "the shapes are those of other methods")
    for body, rows in zip(bodies, shapes.methods, strict=True):
        require(len(rows) in (0, len(body.value_types())), "the shapes are those of other values")
        for row in rows:
            verify_index(row, shapes.shapes, "shape")


def verify_entry(script: Script, _: Entry, manifest: Manifest) -> None:
    """`verify_script`, for a script in a file."""
    verify_script(script, len(manifest.tensors))
