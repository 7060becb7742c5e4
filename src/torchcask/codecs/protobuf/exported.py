"""An exported program's graph as a `GraphProto`, and back.

ONNX lets no inner graph reuse an outer one's names, so each level of nesting adds a `/` in front.
"""

from collections.abc import Sequence
from typing import Any

from onnx import AttributeProto, GraphProto, NodeProto

from torchcask.codecs.protobuf.attributes import decode_attributes, encode_attribute
from torchcask.codecs.protobuf.operators import DOMAIN, Name, name_of, onnx_names, set_name
from torchcask.codecs.protobuf.value_infos import tensor_type, value_type
from torchcask.errors import InvalidError
from torchcask.schema import program as p
from torchcask.schema.details import Details
from torchcask.schema.manifest import Entry, Manifest
from torchcask.schema.signatures import parse_signature

_FETCH: Name = (DOMAIN, "Fetch", "")
_ATTRIBUTE: Name = (DOMAIN, "Attribute", "")
_OUTPUT: Name = (DOMAIN, "Output", "")


def encode_program_graph(
    proto: GraphProto, program: p.Program, entry: Entry, manifest: Manifest
) -> None:
    _encode_graph(proto, program.graph, program.operators, "")
    for info, each in zip(proto.input, program.inputs, strict=True):
        if each.is_weight and each.target:
            form = manifest.tensors[manifest.weights[entry.weights[each.target]].tensor].form
            info.type.CopyFrom(tensor_type(form.dtype, form.shape))
        else:
            info.type.CopyFrom(value_type(each.type))
    del proto.output[:], proto.node[-1].output[:]
    for at, kind in enumerate([output.type for output in program.outputs] or [None]):
        proto.node[-1].output.append(f"#output{at}")
        proto.output.add(name=f"#output{at}", type=value_type(kind))


def _encode_graph(
    proto: GraphProto, graph: p.Graph, operators: Sequence[p.Operator], scope: str
) -> None:
    proto.name = "main"
    for name in graph.inputs:
        proto.input.add(name=scope + name)
    for name, attribute in graph.attributes.items():
        node = proto.node.add(name=name, output=[f"{scope}#attribute {name}"])
        set_name(node, _ATTRIBUTE)
        if isinstance(attribute, p.Graph):
            inner = node.attribute.add(name="graph", type=AttributeProto.GRAPH).g
            _encode_graph(inner, attribute, operators, scope + "/")
        else:
            encode_attribute(node, "value", attribute)
    names = onnx_names(operators)
    for each in graph.nodes:
        node = proto.node.add(name=each.name, output=[scope + each.name])
        if each.operator == p.FETCH:
            set_name(node, _FETCH)
            node.input.append(f"{scope}#attribute {each.args[0].text}")  # type: ignore[union-attr]
        else:
            set_name(node, names[each.operator])
            _encode_arguments(node, each, operators[each.operator].schema, scope)
    node = proto.node.add(output=[f"{scope}#output"])
    set_name(node, _OUTPUT)
    encode_attribute(node, "value", graph.output, scope)
    proto.output.add(name=f"{scope}#output")


def _encode_arguments(node: NodeProto, call: p.Node, schema: str | None, scope: str) -> None:
    """The values that a call starts with are plain inputs. A keyword's name ends in `=`."""
    names = [each.name for each in parse_signature(schema).parameters] if schema else []
    for at, argument in enumerate(call.args):
        if isinstance(argument, str) and len(node.attribute) == 0:
            node.input.append(scope + argument)
        else:
            encode_attribute(node, names[at] if at < len(names) else f"#{at}", argument, scope)
    for name, argument in (call.kwargs or {}).items():
        encode_attribute(node, f"{name}=", argument, scope)


def decode_graph(proto: GraphProto, operators: dict[Name, int], depth: int = 0) -> dict[str, Any]:
    """The graph in the form that JSON would give it."""
    nodes: list[Any] = []
    attributes: dict[str, Any] = {}
    output = None
    for node in proto.node:
        inputs, name = [each[depth:] for each in node.input], name_of(node)
        if name == _ATTRIBUTE and node.attribute[0].type == AttributeProto.GRAPH:
            attributes[node.name] = decode_graph(node.attribute[0].g, operators, depth + 1)
        elif name == _ATTRIBUTE:
            attributes[node.name] = dict(decode_attributes(node.attribute))["value"]
        elif name == _OUTPUT:
            output = dict(decode_attributes(node.attribute, inputs))["value"]
        elif name == _FETCH:
            nodes.append(
                [node.output[0][depth:], p.FETCH, [["str", inputs[0].removeprefix("#attribute ")]]]
            )
        elif name in operators:
            nodes.append(
                [node.output[0][depth:], operators[name], *_decode_arguments(node, inputs)]
            )
        else:
            raise InvalidError(
                f"node {node.name[:200]!r} calls an operator that is not in the table"
            )
    inputs = [info.name[depth:] for info in proto.input]
    return {
        "type": "graph",
        "inputs": inputs,
        "nodes": nodes,
        "output": output,
        "attributes": attributes,
    }


def _decode_arguments(
    node: NodeProto, inputs: list[str]
) -> tuple[list[Any], dict[str, Any] | None]:
    kinds = [(each.doc_string.partition(" ")[0], each) for each in node.attribute]
    referred = sum(
        1 if kind == "input" else len(each.ints) for kind, each in kinds if kind.startswith("input")
    )
    args, kwargs = inputs[: len(inputs) - referred], {}
    for name, value in decode_attributes(node.attribute, inputs):
        if name.endswith("="):
            kwargs[name[:-1]] = value
        else:
            args.append(value)
    return args, kwargs or None


def describe_values(proto: GraphProto, program: p.Program, details: Details) -> None:
    """Adds the types of the outermost graph's nodes."""
    types = list(map(value_type, details.types))
    notes = details.graphs[0].notes[len(program.graph.inputs) :]
    for node, note in zip(program.graph.nodes, notes, strict=False):
        if note.type is not None:
            proto.value_info.add(name=node.name, type=types[note.type])
