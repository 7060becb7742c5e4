"""Programs as flat lists of boxes, each with its module and the boxes that feed it."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torchcask.archive.reading import Archive
from torchcask.cli.listing import operator_name, spell_call, spell_type
from torchcask.limits import MAX_DRAWN_NODES, MAX_TEXT_LENGTH, check_limit
from torchcask.schema import program as p
from torchcask.schema.arguments import Argument, List, Text, leaves, spell_argument
from torchcask.schema.details import NO_MODULE, Details, GraphNotes
from torchcask.schema.script import Block, Script, Shapes, Statement, TensorShape


class Box(NamedTuple):
    kind: str  # "input", "output" or "node"
    name: str
    label: str
    type: str
    module: int | None = None  # a row of the drawing's modules: parent, path and class
    inputs: tuple[int, ...] = ()
    weights: tuple[str, ...] = ()
    code: str = ""
    source: str = ""


class _Boxes(list[Box]):
    """Each box spells out names and types that the file holds once."""

    length = 0

    def append(self, box: Box) -> None:
        texts = (box.name, box.label, box.type, box.code, box.source, *box.weights)
        self.length += sum(map(len, texts))
        check_limit("the length of the drawing", self.length, MAX_TEXT_LENGTH)
        super().append(box)


def drawings(archive: Archive, name: str) -> Iterator[dict[str, Any]]:
    program, details = archive.program(name), archive.details(name)
    if isinstance(program, p.Program) and isinstance(details, Details):
        # torch makes up a module for the nodes that its passes add. Without a path it is no group.
        modules = [
            (
                frame.parent,
                "" if frame.path.startswith("_empty_nn_module") else frame.path,
                frame.cls,
            )
            for frame in details.modules
        ]
        for (path, graph), notes in zip(program.graph.walk(), details.graphs, strict=True):
            boxes = _exported(program, details, graph, notes, is_main=not path)
            yield {"name": f"{name}.{path}" if path else name, "modules": modules, "boxes": boxes}
    elif isinstance(program, Script) and isinstance(details, Shapes):
        names = {
            f"tensor:{weight.tensor}": weight.name for weight in reversed(archive.manifest.weights)
        }
        for method in sorted(program.root.methods, key=lambda method: method.name != "forward"):
            unfolded = _Unfolded(program, details, names)
            unfolded.draw(method.name)
            yield {"name": method.name, "modules": unfolded.modules, "boxes": unfolded.boxes}


def _exported(
    program: p.Program, details: Details, graph: p.Graph, described: GraphNotes, is_main: bool
) -> list[Box]:
    weights = {
        e.port.name: e.target for e in program.inputs if is_main and e.is_weight and e.target
    }
    types = list(map(spell_type, details.types))
    boxes = _Boxes()
    numbers: dict[str, int] = {}

    def used(argument: Argument) -> dict[str, Any]:
        names = dict.fromkeys(leaf for leaf in leaves(argument) if isinstance(leaf, str))
        return {
            "inputs": tuple(numbers[name] for name in names if name in numbers),
            "weights": tuple(weights[name] for name in names if name in weights),
        }

    values: list[str | p.Node] = [*graph.inputs, *graph.nodes]
    for node, note in zip(values, described.notes, strict=False):
        shown = "" if note.type is None or types[note.type] == "None" else types[note.type]
        if isinstance(node, str):
            if node not in weights:
                numbers[node] = len(boxes)
                boxes.append(Box("input", node, node, shown))
            continue
        label = "graph" if node.operator == p.FETCH else _short(program.operators[node.operator])
        place = None if note.source is None else details.sources[note.source]
        source = f"{place.file}:{place.line}" if place else ""
        facts = used(List(node.arguments()))
        facts.update(code=spell_call(node, program), source=source)
        module = None if note.module == NO_MODULE else note.module
        numbers[node.name] = len(boxes)
        boxes.append(Box("node", node.name, label, shown, module, **facts))
    names = iter(program.convention.outputs.leaf_paths("out") if is_main else ())
    for at, result in enumerate(leaves(graph.output)):
        output = program.outputs[at] if is_main and at < len(program.outputs) else None
        name = (
            next(names, "out")
            if output is None or output.is_returned
            else f"writes {output.target}"
        )
        shown = spell_type(output.type) if output else ""
        boxes.append(Box("output", name, name, shown, **used(result), code=spell_argument(result)))
    return boxes


def _short(operator: p.Operator) -> str:
    namespace, _, name = operator.name.partition("::")
    return (
        name.partition(".")[0]
        if namespace in ("aten", "prim", "python")
        else operator_name(operator)
    )


class _Value(NamedTuple):
    """What is known of a TorchScript value: it is a box's result, or else it is fixed."""

    boxes: tuple[int, ...] = ()
    fixed: Argument = None
    text: str = ""


def _sources(values: list[_Value]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(box for value in values for box in value.boxes))


class _Unfolded:
    """A method with the calls of its submodules written out."""

    def __init__(self, script: Script, shapes: Shapes, names: dict[str, str]) -> None:
        self._script, self._shapes, self._names = script, shapes, names
        pairs = zip(script.bodies(), shapes.methods, strict=True)
        self._bodies = {
            (id(owner), method.name): (body, rows) for (owner, method, body), rows in pairs
        }
        self._steps = itertools.count()
        self.modules: list[tuple[int | None, str, str]] = []
        self.boxes = _Boxes()

    def draw(self, name: str) -> None:
        script = self._script
        method = next(each for each in script.root.methods if each.name == name)
        rows = self._bodies[id(script.root), name][1]
        values = [_Value(fixed=f"object:{len(script.objects) - 1}")]
        for at, each in enumerate(method.parameters, start=1):
            values.append(_Value((len(self.boxes),), text=each.name))
            self.boxes.append(Box("input", each.name, each.name, self._type(each.type, rows, at)))
        result = self._call(name, values, None)
        sources = result.boxes if result else ()
        self.boxes.append(Box("output", "out", "out", script.spell(method.returns), None, sources))

    def _type(self, kind: int, rows: tuple[int | None, ...], number: int) -> str:
        row = rows[number] if rows else None
        shape = None if row is None else self._shapes.shapes[row]
        return spell_type(shape) if isinstance(shape, TensorShape) else self._script.spell(kind)

    def _object(self, value: _Value) -> Any:
        is_object = isinstance(value.fixed, str) and value.fixed.startswith("object:")
        return self._script.objects[int(str(value.fixed)[7:])] if is_object else None

    def _call(self, name: str, inputs: list[_Value], parent: int | None) -> _Value | None:
        this = self._object(inputs[0])
        if this is None or (key := (id(self._script.types[this.type]), name)) not in self._bodies:
            return None
        self.modules.append((parent, inputs[0].text, self._script.types[this.type].name))
        body, rows = self._bodies[key]
        values: list[_Value] = list(inputs)
        self._block(body, values, rows, len(self.modules) - 1)
        return values[body.outputs[0]]

    def _block(
        self, block: Block, values: list[_Value], rows: tuple[int | None, ...], module: int
    ) -> None:
        for each in block.statements:
            check_limit("the number of nodes to draw", next(self._steps), MAX_DRAWN_NODES)
            inputs = [values[number] for number in each.inputs]
            if (known := self._without_box(each, inputs, module)) is not None:
                values.append(known)
                continue
            first = len(values)
            values += [_Value()] * len(each.outputs)
            for inner in each.blocks:
                values += [_Value(_sources(inputs), text="carried")] * len(inner.inputs)
                self._block(inner, values, rows, module)
                inputs += [values[number] for number in inner.outputs]
            types = (self._type(kind, rows, first + at) for at, kind in enumerate(each.outputs))
            self.boxes.append(box := self._box(each, ", ".join(types), inputs, module))
            made = _Value((len(self.boxes) - 1,), text=box.name)
            values[first : first + len(each.outputs)] = [made] * len(each.outputs)

    def _box(self, each: Statement, shown: str, inputs: list[_Value], module: int) -> Box:
        operator, name = self._script.operators[each.operator], f"v{len(self.boxes)}"
        references = [value.fixed for value in inputs if isinstance(value.fixed, str)]
        weights = tuple(self._names[each] for each in references if each in self._names)
        code = f"{operator_name(operator)}({', '.join(value.text for value in inputs)})"
        return Box("node", name, _short(operator), shown, module, _sources(inputs), weights, code)

    def _without_box(self, each: Statement, inputs: list[_Value], module: int) -> _Value | None:
        """The result of a constant, an attribute or a call, none of which is worth a box."""
        kind, attributes = self._script.operators[each.operator].name, each.attributes or {}
        name = member.text if isinstance(member := attributes.get("name"), Text) else ""
        if kind == "prim::Constant":
            return _Value(fixed=attributes["value"], text=spell_argument(attributes["value"])[:80])
        if kind == "prim::ListConstruct" and not any(
            value.boxes or isinstance(value.fixed, str) for value in inputs
        ):
            return _Value(text=f"[{', '.join(value.text for value in inputs)}]"[:80])
        if kind == "prim::GetAttr" and (this := self._object(inputs[0])):
            fields = [field.name for field in self._script.types[this.type].fields]
            if name in fields:
                return _Value(
                    fixed=this.values[fields.index(name)],
                    text=f"{inputs[0].text}.{name}".lstrip("."),
                )
        return self._call(name, inputs, module) if kind == "prim::CallMethod" else None
