"""The manifest, the programs and their details as `ModelProto`s, and back.

The first program's graph is the model's graph. All else is in the model's functions, which nothing
calls: a node for each field of a table, and a node for each further graph.
"""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, cast

import msgspec
from google.protobuf.message import DecodeError
from msgspec.structs import asdict, replace
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto

from torchcask.codecs.protobuf import exported, scripted
from torchcask.codecs.protobuf.attributes import decode_attributes, encode_attribute
from torchcask.codecs.protobuf.operators import DOMAIN, Name, onnx_names
from torchcask.errors import InvalidError, LimitError, UnsupportedError
from torchcask.limits import MAX_METADATA_BYTES, MAX_METADATA_ITEMS, check_limit
from torchcask.schema.contents import MANIFEST_SECTION, Contents, details_section, program_section
from torchcask.schema.details import Details
from torchcask.schema.program import Operator, Program
from torchcask.schema.script import Script, Shapes
from torchcask.version import FORMAT_VERSION

T = TypeVar("T")
_IR_VERSION = 10  # the first with overloads
_ONNX_OPSET = 18  # no node uses it, but tools expect one
# Every byte that cannot start a field with a length, as each inner message does.
_NOT_TAGS = bytes(byte for byte in range(256) if byte & 7 != 2)
_COUNTED_AT_ONCE = 1 << 20
# Any field may be missing or of another type: protobuf gives bytes for text that is not UTF-8.
_MALFORMED = (DecodeError, ValueError, LookupError, TypeError, AttributeError, msgspec.MsgspecError)


def _model(name: str, fields: Mapping[str, Any], domains: Mapping[str, int]) -> ModelProto:
    model = ModelProto(
        ir_version=_IR_VERSION, producer_name="torchcask", model_version=FORMAT_VERSION
    )
    model.graph.name = "main"
    function = model.functions.add(name=name, domain=DOMAIN)
    for domain, version in {"": _ONNX_OPSET, DOMAIN: FORMAT_VERSION, **domains}.items():
        model.opset_import.add(domain=domain, version=version)
        function.opset_import.add(domain=domain, version=version)
    for field, value in fields.items():
        node = function.node.add(domain=DOMAIN, op_type="Field", output=[field])
        encode_attribute(node, field, value)
    return model


def _graph(model: ModelProto, is_main: bool) -> GraphProto:
    """The empty graph to fill next."""
    function = model.functions[0]
    node = function.node.add(domain=DOMAIN, op_type="Graph", output=[f"#graph{len(function.node)}"])
    graph: GraphProto = model.graph
    if not is_main:
        graph = node.attribute.add(name="graph", type=AttributeProto.GRAPH).g
    return graph


def _domains(program: Program | Script) -> dict[str, int]:
    used = dict.fromkeys((operator.namespace for operator in program.operators), 1)
    return used | program.opset_version


def encode_sections(contents: Contents) -> dict[str, bytes]:
    """By name, in the order of `contents.sections()`."""
    try:
        models = {MANIFEST_SECTION: _model("Manifest", asdict(contents.manifest), {})}
        for index, program in enumerate(contents.programs):
            described = _model(f"Details{index}", asdict(contents.details[index]), {})
            models[details_section(index)] = described
            models[program_section(index)] = _ENCODERS[type(program)](contents, index, described)
        encoded = {
            name: models[name].SerializeToString(deterministic=True) for name in contents.sections()
        }
        for data in encoded.values():
            _parse(data, "a record")  # Protobuf writes deeper nesting than it reads.
    except (ValueError, DecodeError) as error:
        raise UnsupportedError(
            f"protobuf cannot hold it ({error}). Use the encoding 'json'."
        ) from None
    return encoded


def _encode_exported(contents: Contents, index: int, described: ModelProto) -> ModelProto:
    """The program's model. The types of the first program's values are added to `described`."""
    program = cast("Program", contents.programs[index])
    manifest = contents.manifest
    fields = asdict(program)
    del fields["graph"]
    model = _model(f"Program{index}", fields, _domains(program))
    graph = _graph(model, is_main=index == 0)
    exported.encode_program_graph(graph, program, manifest.programs[index], manifest)
    if index == 0:
        exported.describe_values(described.graph, program, cast("Details", contents.details[0]))
    return model


def _encode_script(contents: Contents, index: int, described: ModelProto) -> ModelProto:
    """The script's model. The shapes of its main method's values are added to `described`."""
    script = cast("Script", contents.programs[index])
    fields = asdict(script)
    fields["types"] = [
        replace(each, methods=tuple(replace(method, body=None) for method in each.methods))
        for each in script.types
    ]
    model = _model(f"Program{index}", fields, _domains(script))
    encoder = scripted.BodyEncoder(script)
    methods = [(owner is script.root, method.name) for owner, method, _ in script.bodies()]
    main = scripted.main_method(methods)
    for number, (_, _, body) in enumerate(script.bodies()):
        encoder.encode(_graph(model, is_main=number == main), body)
    if main is not None:
        scripted.describe_values(described.graph, cast("Shapes", contents.details[index]), main)
    return model


_ENCODERS = {Program: _encode_exported, Script: _encode_script}


def _parse(data: bytes | bytearray, what: str) -> ModelProto:
    check_limit(f"the size of {what}", len(data), MAX_METADATA_BYTES)
    if len(data) > MAX_METADATA_ITEMS:
        count = sum(
            len(data[start : start + _COUNTED_AT_ONCE].translate(None, _NOT_TAGS))
            for start in range(0, len(data), _COUNTED_AT_ONCE)
        )
        check_limit(f"the number of values in {what}", count, MAX_METADATA_ITEMS)
    model: ModelProto = ModelProto.FromString(memoryview(data))
    return model


def decode(data: bytes | bytearray, cls: type[T], what: str) -> T:
    try:
        model = _parse(data, what)
        (function,) = model.functions
        fields: dict[str, Any] = {}
        for node in function.node:
            if node.op_type == "Field":
                fields.update(decode_attributes(node.attribute))
        if issubclass(cls, Program):
            (graph,) = _graphs(model, function)
            fields["graph"] = exported.decode_graph(graph, _operator_rows(fields))
        elif issubclass(cls, Script):
            _add_bodies(fields, _graphs(model, function))
        return msgspec.convert(fields, cls)
    except RecursionError:
        raise LimitError(f"{what} is nested past the limit. Distrust the file.") from None
    except _MALFORMED as error:
        raise InvalidError(f"{what} does not fit the schema: {str(error)[:500]}") from None


def _graphs(model: ModelProto, function: FunctionProto) -> Iterable[GraphProto]:
    nodes = [node for node in function.node if node.op_type == "Graph"]
    if sum(not node.attribute for node in nodes) > 1:
        raise ValueError("the model's graph stands in two places")
    return [node.attribute[0].g if node.attribute else model.graph for node in nodes]


def _operator_rows(fields: Mapping[str, Any]) -> dict[Name, int]:
    names = onnx_names(msgspec.convert(fields["operators"], list[Operator]))
    return {name: row for row, name in enumerate(names)}


def _add_bodies(fields: dict[str, Any], graphs: Iterable[GraphProto]) -> None:
    operators = _operator_rows(fields)
    with_bodies = [each for each in fields["types"] if "Interface" not in each["kind"]]
    methods = [method for each in with_bodies for method in each.get("methods", ())]
    for method, graph in zip(methods, graphs, strict=True):
        method["body"] = scripted.decode_block(graph, operators)
