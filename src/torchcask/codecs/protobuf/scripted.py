"""A TorchScript method's body as a `GraphProto`, and back. Its values are named by number."""

import itertools
from collections.abc import Iterator, Sequence

from onnx import AttributeProto, GraphProto, NodeProto, TypeProto

from torchcask.codecs.protobuf.attributes import Json, decode_attributes, encode_attribute
from torchcask.codecs.protobuf.operators import OUTPUT, Name, name_of, onnx_names, set_name
from torchcask.codecs.protobuf.value_infos import opaque_type, tensor_type
from torchcask.errors import InvalidError
from torchcask.schema.script import Block, Script, Shapes, Statement, TensorShape

_OUTPUT_NAME = "#output"
_MAX_TYPE_NAME_LENGTH = 200


def _value_name(number: int) -> str:
    return f"%{number}"


class BodyEncoder:
    def __init__(self, script: Script) -> None:
        self._names = onnx_names(script.operators)
        self._types: list[TypeProto] = []
        for index in range(len(script.types)):
            # The name is for viewers. A load reads only the `denotation`, which is the type's row.
            proto = opaque_type(script.spell(index)[:_MAX_TYPE_NAME_LENGTH])
            proto.denotation = str(index)
            self._types.append(proto)

    def encode(self, proto: GraphProto, block: Block, numbers: Iterator[int] | None = None) -> None:
        """Encodes a block. An inner block goes on with the `numbers` of the method's values."""
        if numbers is None:
            numbers = itertools.count()
        proto.name = "main"
        for index in block.inputs:
            proto.input.add(name=_value_name(next(numbers)), type=self._types[index])
        for statement in block.statements:
            self._statement(proto, statement, numbers)
        node = proto.node.add(input=list(map(_value_name, block.outputs)), output=[_OUTPUT_NAME])
        set_name(node, OUTPUT)
        proto.output.add(name=_OUTPUT_NAME, type=opaque_type("results"))

    def _statement(self, proto: GraphProto, statement: Statement, numbers: Iterator[int]) -> None:
        node = proto.node.add(input=list(map(_value_name, statement.inputs)))
        set_name(node, self._names[statement.operator])
        for index in statement.outputs:
            name = _value_name(next(numbers))
            node.output.append(name)
            proto.value_info.add(name=name, type=self._types[index])
        if not (node.input or node.output):
            # ONNX refuses a node that has neither, and takes an empty name for an omitted output.
            node.output.append("")
        for name, value in (statement.attributes or {}).items():
            encode_attribute(node, name, value)
        for position, inner in enumerate(statement.blocks):
            attribute = node.attribute.add(name=f"#block{position}", type=AttributeProto.GRAPH)
            self.encode(attribute.g, inner, numbers)


def decode_block(proto: GraphProto, operators: dict[Name, int]) -> list[Json]:
    """The block in the form that JSON would give it."""
    # A value may have a second entry, with its traced shape. The first one has its type's row.
    types = {info.name: info.type.denotation for info in reversed(proto.value_info)}
    statements = []
    outputs = []
    for node in proto.node:
        inputs = [int(name[1:]) for name in node.input]
        operator = name_of(node)
        if operator == OUTPUT:
            outputs = inputs
            continue
        if operator not in operators:
            raise InvalidError("a node calls an operator that is not in the table")
        blocks, plain = _split_attributes(node)
        inner = [decode_block(block, operators) for block in blocks]
        output_types = [int(types[name]) for name in node.output if name]
        attributes = dict(decode_attributes(plain))
        statements.append([operators[operator], inputs, output_types, attributes or None, inner])
    input_types = [int(info.type.denotation) for info in proto.input]
    return [input_types, statements, outputs]


def _split_attributes(node: NodeProto) -> tuple[list[GraphProto], list[AttributeProto]]:
    """A node's blocks, and its other attributes."""
    blocks = []
    plain = []
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            blocks.append(attribute.g)
        else:
            plain.append(attribute)
    return blocks, plain


def main_method(methods: Sequence[tuple[bool, str]]) -> int | None:
    """Which body is the model's graph: the root module's `forward`, or else its first method.

    `methods` says of each body whether it is the root module's, and gives its method's name.
    """
    first = None
    for index, (is_root, name) in enumerate(methods):
        if is_root and name == "forward":
            return index
        if is_root and first is None:
            first = index
    return first


def describe_values(proto: GraphProto, shapes: Shapes, body: int) -> None:
    """Adds the traced shapes of one method's values, for viewers."""
    for number, row in enumerate(shapes.methods[body]):
        if row is None:
            continue
        traced = shapes.shapes[row]
        if isinstance(traced, TensorShape) and traced.dtype and traced.shape is not None:
            shown = tensor_type(traced.dtype, traced.shape)
            proto.value_info.add(name=_value_name(number), type=shown)
