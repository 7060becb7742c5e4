"""A TorchScript module as drawings: one for each method, with its calls written out."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

from torchcask.archive.store import Store
from torchcask.cli.spelling import operator_name, spell_type
from torchcask.cli.view.boxes import Box, Boxes, Drawing, Group, label_of
from torchcask.limits import MAX_DRAWN_NODES, check_limit
from torchcask.schema.arguments import Argument, Text, spell_argument
from torchcask.schema.script import (
    Block,
    Method,
    Object,
    Script,
    Shapes,
    Statement,
    TensorShape,
    parse_reference,
)

_LONGEST_CONSTANT = 80


def drawings(store: Store, name: str) -> Iterator[Drawing]:
    script = cast("Script", store.program(name))
    shapes = cast("Shapes", store.details(name))
    weights: dict[str, str] = {}
    for weight in store.manifest.weights:
        weights.setdefault(f"tensor:{weight.tensor}", weight.name)
    for method in sorted(script.root.methods, key=lambda method: method.name != "forward"):
        yield _Unfolded(script, shapes, weights).draw(method)


class _Value(NamedTuple):
    """What is known of a TorchScript value: it is a box's result, or else it is fixed."""

    boxes: tuple[int, ...] = ()
    fixed: Argument = None
    text: str = ""


class _Body(NamedTuple):
    block: Block
    shape_rows: Sequence[int | None]


class _Frame(NamedTuple):
    """One call of a method."""

    values: list[_Value]  # by number
    shape_rows: Sequence[int | None]
    group: int


def _sources(values: list[_Value]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(box for value in values for box in value.boxes))


class _Unfolded:
    def __init__(self, script: Script, shapes: Shapes, weights: dict[str, str]) -> None:
        self._script = script
        self._shapes = shapes
        self._weights = weights  # each one's name, by its reference
        self._bodies = {
            (id(owner), method.name): _Body(body, rows)
            for (owner, method, body), rows in zip(script.bodies(), shapes.methods, strict=True)
        }
        self._steps = itertools.count()
        self._groups: list[Group] = []
        self._boxes = Boxes()

    def draw(self, method: Method) -> Drawing:
        script = self._script
        rows = self._bodies[id(script.root), method.name].shape_rows
        values = [_Value(fixed=f"object:{len(script.objects) - 1}")]
        for number, each in enumerate(method.parameters, start=1):
            values.append(_Value((len(self._boxes),), text=each.name))
            spelled = self._type(each.type, rows, number)
            self._boxes.append(Box("input", each.name, each.name, spelled))
        result = self._call(method.name, values, None)
        sources = result.boxes if result else ()
        self._boxes.append(
            Box("output", "out", "out", script.spell(method.returns), inputs=sources)
        )
        return Drawing(method.name, self._groups, self._boxes)

    def _type(self, declared: int, shape_rows: Sequence[int | None], number: int) -> str:
        row = shape_rows[number] if shape_rows else None
        shape = None if row is None else self._shapes.shapes[row]
        return spell_type(shape) if isinstance(shape, TensorShape) else self._script.spell(declared)

    def _object(self, value: _Value) -> Object | None:
        reference = parse_reference(value.fixed)
        if reference and reference.kind == "object":
            return self._script.objects[reference.number]
        return None

    def _call(self, name: str, inputs: list[_Value], parent: int | None) -> _Value | None:
        """None if it is not known which object's method this is."""
        this = self._object(inputs[0])
        if this is None:
            return None
        owner = self._script.types[this.type]
        body = self._bodies.get((id(owner), name))
        if body is None:
            return None
        frame = _Frame(list(inputs), body.shape_rows, group=len(self._groups))
        self._groups.append(Group(parent, inputs[0].text, owner.name))
        self._block(body.block, frame)
        return frame.values[body.block.outputs[0]]

    def _block(self, block: Block, frame: _Frame) -> None:
        for statement in block.statements:
            check_limit("the number of nodes to draw", next(self._steps), MAX_DRAWN_NODES)
            inputs = [frame.values[number] for number in statement.inputs]
            known = self._without_box(statement, inputs, frame.group)
            if known is None:
                self._with_box(statement, inputs, frame)
            else:
                frame.values.append(known)

    def _with_box(self, statement: Statement, inputs: list[_Value], frame: _Frame) -> None:
        values = frame.values
        # A statement's outputs are numbered before its blocks, and drawn after them.
        outputs = range(len(values), len(values) + len(statement.outputs))
        values += [_Value()] * len(outputs)
        for inner in statement.blocks:
            values += [_Value(_sources(inputs), text="carried")] * len(inner.inputs)
            self._block(inner, frame)
            inputs += [values[number] for number in inner.outputs]
        types = [
            self._type(declared, frame.shape_rows, number)
            for declared, number in zip(statement.outputs, outputs, strict=True)
        ]
        operator = self._script.operators[statement.operator]
        references = [value.fixed for value in inputs if isinstance(value.fixed, str)]
        box = Box(
            kind="node",
            name=f"v{len(self._boxes)}",
            label=label_of(operator),
            type=", ".join(types),
            module=frame.group,
            inputs=_sources(inputs),
            weights=tuple(self._weights[each] for each in references if each in self._weights),
            code=f"{operator_name(operator)}({', '.join(value.text for value in inputs)})",
        )
        for number in outputs:
            values[number] = _Value((len(self._boxes),), text=box.name)
        self._boxes.append(box)

    def _without_box(self, statement: Statement, inputs: list[_Value], group: int) -> _Value | None:
        """The result of a constant, an attribute or a call, none of which is worth a box."""
        attributes = statement.attributes or {}
        member = attributes.get("name")
        name = member.text if isinstance(member, Text) else ""
        match self._script.operators[statement.operator].name:
            case "prim::Constant":
                value = attributes["value"]
                return _Value(fixed=value, text=spell_argument(value)[:_LONGEST_CONSTANT])
            case "prim::ListConstruct":
                if not any(value.boxes or isinstance(value.fixed, str) for value in inputs):
                    text = f"[{', '.join(value.text for value in inputs)}]"
                    return _Value(text=text[:_LONGEST_CONSTANT])
            case "prim::GetAttr":
                return self._attribute(inputs[0], name)
            case "prim::CallMethod":
                return self._call(name, inputs, group)
        return None

    def _attribute(self, owner: _Value, name: str) -> _Value | None:
        this = self._object(owner)
        if this is not None:
            names = self._script.types[this.type].value_names()
            for own_name, value in zip(names, this.values, strict=True):
                if own_name == name:
                    return _Value(fixed=value, text=f"{owner.text}.{name}".lstrip("."))
        return None
