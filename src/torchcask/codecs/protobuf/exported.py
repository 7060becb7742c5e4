"""An exported program's graph as a `GraphProto`, and back.

ONNX lets no subgraph reuse the names of an outer graph. So each name has a `scope` in front: one
`/` for each level of nesting.
"""

from collections.abc import Sequence
from typing import cast

from onnx import AttributeProto, GraphProto, NodeProto

from torchcask.codecs.protobuf.attributes import Json, decode_attributes, encode_attribute
from torchcask.codecs.protobuf.operators import DOMAIN, OUTPUT, Name, name_of, onnx_names, set_name
from torchcask.codecs.protobuf.value_infos import tensor_type, value_type
from torchcask.errors import InvalidError
from torchcask.schema import program as p
from torchcask.schema.arguments import Text
from torchcask.schema.details import Details
from torchcask.schema.manifest import Entry, Manifest
from torchcask.schema.signatures import parse_signature

# The node that holds a graph attribute, and the node that fetches one.
_ATTRIBUTE = Name(DOMAIN, "Attribute")
_FETCH = Name(DOMAIN, "Fetch")
# The output of the node that holds an attribute is named by this and the attribute's name.
_ATTRIBUTE_PREFIX = "#attribute "


def encode_program_graph(
    proto: GraphProto, program: p.Program, entry: Entry, manifest: Manifest
) -> None:
    """Encodes the outermost graph, with the types of its inputs and outputs for viewers."""
    _encode_graph(proto, program.graph, program.operators, scope="")
    for info, each in zip(proto.input, program.inputs, strict=True):
        if each.is_weight and each.target:
            weight = manifest.weights[entry.weights[each.target]]
            form = manifest.tensors[weight.tensor].form
            info.type.CopyFrom(tensor_type(form.dtype, form.shape))
        else:
            info.type.CopyFrom(value_type(each.type))
    # The graph's one untyped output gives way to a typed one for each result. ONNX needs at least
    # one, even from a program that returns nothing.
    output_node = proto.node[-1]
    del proto.output[:]
    del output_node.output[:]
    output_types = [output.type for output in program.outputs] or [None]
    for index, output_type in enumerate(output_types):
        name = f"#output{index}"
        output_node.output.append(name)
        proto.output.add(name=name, type=value_type(output_type))


def _encode_graph(
    proto: GraphProto, graph: p.Graph, operators: Sequence[p.Operator], scope: str
) -> None:
    proto.name = "main"
    for name in graph.inputs:
        proto.input.add(name=scope + name)
    for name, attribute in graph.attributes.items():
        node = proto.node.add(name=name, output=[scope + _ATTRIBUTE_PREFIX + name])
        set_name(node, _ATTRIBUTE)
        if isinstance(attribute, p.Graph):
            subgraph = node.attribute.add(name="graph", type=AttributeProto.GRAPH).g
            _encode_graph(subgraph, attribute, operators, scope + "/")
        else:
            encode_attribute(node, "value", attribute)
    names = onnx_names(operators)
    for call in graph.nodes:
        node = proto.node.add(name=call.name, output=[scope + call.name])
        if call.operator == p.FETCH:
            set_name(node, _FETCH)
            fetched = cast("Text", call.args[0])
            node.input.append(scope + _ATTRIBUTE_PREFIX + fetched.text)
        else:
            set_name(node, names[call.operator])
            _encode_arguments(node, call, operators[call.operator].schema, scope)
    output_name = f"{scope}#output"
    node = proto.node.add(output=[output_name])
    set_name(node, OUTPUT)
    encode_attribute(node, "value", graph.output, scope)
    proto.output.add(name=output_name)


def _encode_arguments(node: NodeProto, call: p.Node, schema: str | None, scope: str) -> None:
    """The graph's values at the start of a call are plain inputs, and the rest are attributes.

    The name of a keyword argument's attribute ends in `=`. That of a positional one is for show.
    """
    parameters = parse_signature(schema).parameters if schema else ()
    for index, argument in enumerate(call.args):
        if isinstance(argument, str) and len(node.attribute) == 0:
            node.input.append(scope + argument)
        else:
            name = parameters[index].name if index < len(parameters) else f"#{index}"
            encode_attribute(node, name, argument, scope)
    for name, argument in (call.kwargs or {}).items():
        encode_attribute(node, f"{name}=", argument, scope)


def decode_graph(proto: GraphProto, operators: dict[Name, int], depth: int = 0) -> dict[str, Json]:
    """The graph in the form that JSON would give it. `depth` is the length of its scope."""
    nodes: list[Json] = []
    attributes: dict[str, Json] = {}
    output = None
    for node in proto.node:
        inputs = [each[depth:] for each in node.input]
        operator = name_of(node)
        if operator == _ATTRIBUTE:
            attributes[node.name] = _decode_graph_attribute(node, operators, depth)
        elif operator == OUTPUT:
            output = dict(decode_attributes(node.attribute, inputs))["value"]
        elif operator == _FETCH:
            name = node.output[0][depth:]
            fetched = ["str", inputs[0].removeprefix(_ATTRIBUTE_PREFIX)]
            nodes.append([name, p.FETCH, [fetched]])
        elif operator in operators:
            name = node.output[0][depth:]
            args, kwargs = _decode_arguments(node, inputs)
            nodes.append([name, operators[operator], args, kwargs or None])
        else:
            raise InvalidError(
                f"node {node.name[:200]!r} calls an operator that is not in the table"
            )
    return {
        "type": "graph",
        "inputs": [info.name[depth:] for info in proto.input],
        "nodes": nodes,
        "output": output,
        "attributes": attributes,
    }


def _decode_graph_attribute(node: NodeProto, operators: dict[Name, int], depth: int) -> Json:
    if node.attribute[0].type == AttributeProto.GRAPH:
        return decode_graph(node.attribute[0].g, operators, depth + 1)
    return dict(decode_attributes(node.attribute))["value"]


def _decode_arguments(node: NodeProto, inputs: list[str]) -> tuple[list[Json], dict[str, Json]]:
    """A call's positional and keyword arguments."""
    # The inputs that attributes refer to come last. The others are the first arguments.
    referred_to = 0
    for attribute in node.attribute:
        kind = attribute.doc_string.partition(" ")[0]
        if kind == "input":
            referred_to += 1
        elif kind == "inputs":
            referred_to += len(attribute.ints)
    args = inputs[: len(inputs) - referred_to]
    kwargs = {}
    for name, value in decode_attributes(node.attribute, inputs):
        if name.endswith("="):
            kwargs[name.removesuffix("=")] = value
        else:
            args.append(value)
    return args, kwargs


def describe_values(proto: GraphProto, program: p.Program, details: Details) -> None:
    """Adds the types of the outermost graph's nodes, for viewers."""
    types = list(map(value_type, details.types))
    input_count = len(program.graph.inputs)
    notes = details.graphs[0].notes[input_count:]
    for node, note in zip(program.graph.nodes, notes, strict=False):
        if note.type is not None:
            proto.value_info.add(name=node.name, type=types[note.type])
