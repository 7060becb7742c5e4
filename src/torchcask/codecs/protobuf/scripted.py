"""A TorchScript method's body as a `GraphProto`, and back. Its values are named by number."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from onnx import AttributeProto, GraphProto

from torchcask.codecs.protobuf.attributes import decode_attributes, encode_attribute
from torchcask.codecs.protobuf.operators import DOMAIN, Name, name_of, onnx_names, set_name
from torchcask.codecs.protobuf.value_infos import opaque_type, tensor_type
from torchcask.errors import InvalidError
from torchcask.schema.script import Block, Script, Shapes, TensorShape

_OUTPUT: Name = (DOMAIN, "Output", "")


class BodyEncoder:
    def __init__(self, script: Script) -> None:
        self._names = onnx_names(script.operators)
        self._types = [opaque_type(script.spell(index)[:200]) for index in range(len(script.types))]
        for index, proto in enumerate(self._types):
            proto.denotation = str(index)

    def encode(self, proto: GraphProto, block: Block, numbers: Iterator[int] | None = None) -> None:
        numbers = numbers or itertools.count()
        proto.name = "main"
        for index in block.inputs:
            proto.input.add(name=f"%{next(numbers)}", type=self._types[index])
        for statement in block.statements:
            node = proto.node.add(input=[f"%{number}" for number in statement.inputs])
            set_name(node, self._names[statement.operator])
            for index in statement.outputs:
                node.output.append(f"%{next(numbers)}")
                proto.value_info.add(name=node.output[-1], type=self._types[index])
            if not (node.input or node.output):  # which ONNX does not allow
                node.output.append("")
            for name, value in (statement.attributes or {}).items():
                encode_attribute(node, name, value)
            for at, inner in enumerate(statement.blocks):
                self.encode(
                    node.attribute.add(name=f"#block{at}", type=AttributeProto.GRAPH).g,
                    inner,
                    numbers,
                )
        name = "#output"
        node = proto.node.add(input=[f"%{number}" for number in block.outputs], output=[name])
        set_name(node, _OUTPUT)
        proto.output.add(name=name, type=opaque_type("results"))


def decode_block(proto: GraphProto, operators: dict[Name, int]) -> list[Any]:
    """The block in the form that JSON would give it."""
    types = {info.name: info.type.denotation for info in reversed(proto.value_info)}
    statements, outputs = [], []
    for node in proto.node:
        inputs = [int(name[1:]) for name in node.input]
        if name_of(node) == _OUTPUT:
            outputs = inputs
            continue
        if name_of(node) not in operators:
            raise InvalidError("a node calls an operator that is not in the table")
        plain = [each for each in node.attribute if each.type != AttributeProto.GRAPH]
        blocks = [
            decode_block(each.g, operators)
            for each in node.attribute
            if each.type == AttributeProto.GRAPH
        ]
        made = [int(types[name]) for name in node.output if name]
        statements.append(
            [operators[name_of(node)], inputs, made, dict(decode_attributes(plain)) or None, blocks]
        )
    return [[int(info.type.denotation) for info in proto.input], statements, outputs]


def main_method(methods: Sequence[tuple[bool, str]]) -> int | None:
    """Which body is the model's graph, given whether each is the root's, and its name."""
    own = [at for at, (is_root, _) in enumerate(methods) if is_root]
    return next((at for at in own if methods[at][1] == "forward"), own[0] if own else None)


def describe_values(proto: GraphProto, shapes: Shapes, body: int) -> None:
    """Adds the traced shapes of one method's values."""
    for number, row in enumerate(shapes.methods[body]):
        shape = None if row is None else shapes.shapes[row]
        if isinstance(shape, TensorShape) and shape.dtype and shape.shape is not None:
            proto.value_info.add(name=f"%{number}", type=tensor_type(shape.dtype, shape.shape))
