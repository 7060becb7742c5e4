"""The manifest, the programs and their details as `ModelProto`s, and back.

The first program's graph is the model's graph. All else is in the model's functions, which nothing
calls: a node for each field of a table, and a node for each further graph.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
from google.protobuf.message import DecodeError
from msgspec.structs import asdict, replace
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto

from torchcask.codecs.protobuf import exported, scripted
from torchcask.codecs.protobuf.attributes import decode_attributes, encode_attribute
from torchcask.codecs.protobuf.operators import DOMAIN, onnx_names
from torchcask.errors import InvalidError, LimitError, UnsupportedError
from torchcask.limits import MAX_METADATA_BYTES, MAX_METADATA_ITEMS, check_limit
from torchcask.schema.details import Details
from torchcask.schema.manifest import Manifest
from torchcask.schema.program import Operator, Program
from torchcask.schema.script import Script, Shapes
from torchcask.version import FORMAT_VERSION

T = TypeVar("T")
_IR_VERSION = 10  # the first with overloads
_ONNX_OPSET = 18  # no node uses it, but tools expect one
# Every byte that cannot start a field with a length, as each inner message does.
_NOT_TAGS = bytes(byte for byte in range(256) if byte & 7 != 2)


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
    """The place for the next graph."""
    function = model.functions[0]
    node = function.node.add(domain=DOMAIN, op_type="Graph", output=[f"#graph{len(function.node)}"])
    return model.graph if is_main else node.attribute.add(name="graph", type=AttributeProto.GRAPH).g


def _domains(program: Program | Script) -> dict[str, int]:
    used = dict.fromkeys((operator.namespace for operator in program.operators), 1)
    return used | program.opset_version


def encode_all(
    manifest: Manifest, programs: Sequence[Program | Script], details: Sequence[Details | Shapes]
) -> list[bytes]:
    """Each program's details, then each program, then the manifest."""
    try:
        pairs = [
            _encode_program(at, manifest, *each)
            for at, each in enumerate(zip(programs, details, strict=True))
        ]
        models = [
            *(pair[1] for pair in pairs),
            *(pair[0] for pair in pairs),
            _model("Manifest", asdict(manifest), {}),
        ]
        encoded = [model.SerializeToString(deterministic=True) for model in models]
        for data in encoded:
            _parse(data, "a record")  # protobuf writes deeper nesting than it reads
    except (ValueError, DecodeError) as error:
        raise UnsupportedError(
            f"protobuf cannot hold it ({error}). Use the encoding 'json'."
        ) from None
    return encoded


def _encode_program(
    at: int, manifest: Manifest, program: Program | Script, details: Details | Shapes
) -> tuple[ModelProto, ModelProto]:
    fields, described = asdict(program), _model(f"Details{at}", asdict(details), {})
    if isinstance(program, Program):
        del fields["graph"]
        model = _model(f"Program{at}", fields, _domains(program))
        exported.encode_program_graph(
            _graph(model, at == 0), program, manifest.programs[at], manifest
        )
        if at == 0 and isinstance(details, Details):
            exported.describe_values(described.graph, program, details)
        return model, described
    fields["types"] = [
        replace(t, methods=tuple(replace(m, body=None) for m in t.methods)) for t in program.types
    ]
    model = _model(f"Program{at}", fields, _domains(program))
    encoder = scripted.BodyEncoder(program)
    main = scripted.main_method(
        [(owner is program.root, m.name) for owner, m, _ in program.bodies()]
    )
    for index, (_, _, body) in enumerate(program.bodies()):
        encoder.encode(_graph(model, index == main), body)
    if main is not None and isinstance(details, Shapes):
        scripted.describe_values(described.graph, details, main)
    return model, described


def _parse(data: bytes | bytearray, what: str) -> ModelProto:
    check_limit(f"the size of {what}", len(data), MAX_METADATA_BYTES)
    if len(data) > MAX_METADATA_ITEMS:
        count = sum(
            len(data[at : at + 2**20].translate(None, _NOT_TAGS))
            for at in range(0, len(data), 2**20)
        )
        check_limit(f"the number of values in {what}", count, MAX_METADATA_ITEMS)
    model: ModelProto = ModelProto.FromString(memoryview(data))
    return model


def decode(data: bytes | bytearray, kind: type[T], what: str) -> T:
    try:
        model = _parse(data, what)
        (function,) = model.functions
        nodes = [node for node in function.node if node.op_type == "Field"]
        fields = dict(pair for node in nodes for pair in decode_attributes(node.attribute))
        if kind is Program or kind is Script:
            _add_graphs(fields, _graphs(model, function), kind is Program)
        return msgspec.convert(fields, kind)
    except RecursionError:
        raise LimitError(f"{what} is nested past the limit. Distrust the file.") from None
    # Any field may be missing or of another type: protobuf gives bytes for text that is not UTF-8.
    except (
        DecodeError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        msgspec.MsgspecError,
    ) as error:
        raise InvalidError(f"{what} does not fit the schema: {str(error)[:500]}") from None


def _graphs(model: ModelProto, function: FunctionProto) -> Iterable[GraphProto]:
    nodes = [node for node in function.node if node.op_type == "Graph"]
    if sum(not node.attribute for node in nodes) > 1:
        raise ValueError("the model's graph stands in two places")
    return [node.attribute[0].g if node.attribute else model.graph for node in nodes]


def _add_graphs(fields: dict[str, Any], graphs: Iterable[GraphProto], is_exported: bool) -> None:
    names = onnx_names(msgspec.convert(fields["operators"], list[Operator]))
    operators = {name: index for index, name in enumerate(names)}
    if is_exported:
        (graph,) = graphs
        fields["graph"] = exported.decode_graph(graph, operators)
        return
    methods = [
        m for t in fields["types"] if "Interface" not in t["kind"] for m in t.get("methods", ())
    ]
    for method, graph in zip(methods, graphs, strict=True):
        method["body"] = scripted.decode_block(graph, operators)
