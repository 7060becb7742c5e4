"""A `.pt2` to a file's contents."""

import json
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from torchcask.errors import CaskError, InvalidError, UnsupportedError, VersionError
from torchcask.export.building import Built, Capture, FileBuilder, Tensors, build_program
from torchcask.importers.pt2.graphs import GraphReader, plain_argument
from torchcask.importers.pt2.values import Sizes, tree, variant
from torchcask.importers.pt2.weights import WeightReader
from torchcask.importers.torch_zip import TorchZip
from torchcask.records.interface import check_json_size
from torchcask.schema import program as p
from torchcask.schema.contents import Contents
from torchcask.schema.details import ModuleCall
from torchcask.schema.verifier import verify_program

_SCHEMA_MAJOR = 8
# The JSON is walked as it comes, and any part of it may be missing or of another type.
_MALFORMED = (
    LookupError, TypeError, ValueError, AttributeError, SyntaxError, RuntimeError, ArithmeticError,
)  # fmt: skip
# Each kind of input or output: our role for it, and the key of its target.
_INPUTS: dict[str, tuple[Any, str]] = {
    "parameter": ("parameter", "parameter_name"),
    "buffer": ("buffer", "buffer_name"),
    "tensor_constant": ("constant", "tensor_constant_name"),
    "token": ("token", ""),
}
_OUTPUTS: dict[str, tuple[Any, str]] = {
    "loss_output": ("loss", ""),
    "buffer_mutation": ("buffer_mutation", "buffer_name"),
    "parameter_mutation": ("parameter_mutation", "parameter_name"),
    "user_input_mutation": ("input_mutation", "user_input_name"),
    "gradient_to_parameter": ("parameter_gradient", "parameter_name"),
    "gradient_to_user_input": ("input_gradient", "user_input_name"),
    "token": ("token", ""),
}


def import_pt2(archive: TorchZip, trust: bool) -> Contents:
    try:
        return _import(archive, trust)
    except _MALFORMED as error:
        if isinstance(error, CaskError):
            raise
        raise InvalidError(f"it is not as torch writes a .pt2 ({error!r:.300})") from error


def program_names(archive: TorchZip) -> dict[str, str]:
    """Our name for each of the file's programs, by torch's."""
    matches = (re.fullmatch(r"models/(.*)\.json", path) for path in archive.paths)
    models = [match[1] for match in matches if match]
    if not models:
        raise UnsupportedError("it holds only compiled code. Convert one from torch.export.save.")
    return {model: "forward" if len(models) == 1 else _as_identifier(model) for model in models}


def _import(archive: TorchZip, trust: bool) -> Contents:
    ours = program_names(archive)
    models = list(ours)
    names = list(ours.values())
    # The programs come first, so that nobody is asked for trust and then refused.
    programs = [_read_program(archive.read_metadata(f"models/{model}.json")) for model in models]
    weights = WeightReader(archive, trust, models)
    builder = FileBuilder(names)
    for model, name, built in zip(models, names, programs, strict=True):
        state_dict = dict(weights.read(model, "weights"))
        constants = dict(weights.read(model, "constants"))
        verify_program(built.program, state_dict.keys() | constants.keys())
        builder.add(name, built, Tensors(state_dict, constants, embedded={}))
    return builder.finish(weights.homes.of)


def _as_identifier(name: str) -> str:
    return re.sub(r"\W|^(?=\d)", "_", name)


def _read_program(data: bytes) -> Built:
    check_json_size("the program", data)
    stored = json.loads(data)
    version = stored["schema_version"]["major"]
    if version != _SCHEMA_MAJOR:
        raise VersionError(
            f"its schema is version {version}, and torch 2.9 to 2.16 write {_SCHEMA_MAJOR}. "
            "Upgrade torchcask, or export it again with one of those."
        )
    built = build_program(_capture(stored))
    # Structs check their fields' types only when they are decoded.
    return msgspec.json.decode(msgspec.json.encode(built), type=Built)


def _capture(stored: Mapping[str, Any]) -> Capture:
    module = stored["graph_module"]
    signature = module["signature"]
    sizes = Sizes(stored["range_constraints"])
    reader = GraphReader(sizes)
    types = reader.types(module["graph"])
    inputs = tuple(_input(*variant(spec), types) for spec in signature["input_specs"])
    outputs = tuple(_output(*variant(spec), types) for spec in signature["output_specs"])
    graph = reader.read(module["graph"], [each.port.name for each in inputs])
    namedtuples = module.get("treespec_namedtuple_fields", {})
    root, *calls = [_module_call(entry, namedtuples) for entry in module["module_call_graph"]]
    if root.convention is None:
        raise InvalidError("it has no calling convention")
    return Capture(
        opset_version=stored["opset_version"],
        # Their schemas are those of this torch: a .pt2 stores none, and names each argument.
        operators=reader.operators.rows,
        inputs=inputs,
        outputs=outputs,
        convention=root.convention,
        ranges=sizes.ranges(),
        guards=stored.get("guards_code", ()),
        graph=graph,
        dialect="ATEN" if stored.get("verifiers", ["ATEN"]) == ["ATEN"] else "TRAINING",
        symbols=sizes.symbols(),
        notes=reader.notes,
        graph_notes=reader.described,
        module_calls=calls,
    )


def _module_call(entry: Mapping[str, Any], namedtuples: Mapping[str, Any]) -> ModuleCall:
    signature = entry.get("signature")
    return ModuleCall(entry["fqn"], _convention(signature, namedtuples) if signature else None)


def _port(union: Mapping[str, Any], name: str = "") -> p.Port:
    kind, value = variant(union)
    argument = plain_argument(kind, value)
    if not isinstance(argument, str):
        return p.Port("constant", name, argument)
    port: Any = kind.removeprefix("as_").removeprefix("sym_")
    return p.Port(port, argument)


def _type(port: p.Port, types: Mapping[str, p.Type]) -> p.Type | None:
    return p.ConstantType(port.value) if port.kind == "constant" else types.get(port.name)


def _input(kind: str, spec: Mapping[str, Any], types: Mapping[str, p.Type]) -> p.Input:
    if kind in ("user_input", "constant_input"):
        port = _port(spec["arg"]) if kind == "user_input" else _port(spec["value"], spec["name"])
        return p.Input("user", port, None, _type(port, types))
    if kind not in _INPUTS:
        raise UnsupportedError(
            f"the input {spec['arg']['name']!r} is a native script object. Export without it."
        )
    role, target = _INPUTS[kind]
    port = p.Port("token" if kind == "token" else "tensor", spec["arg"]["name"])
    return p.Input(role if spec.get("persistent", True) else "transient", port, spec.get(target))


def _output(kind: str, spec: Mapping[str, Any], types: Mapping[str, p.Type]) -> p.Output:
    if kind == "user_output":
        port = _port(spec["arg"])
        return p.Output("user", port, None, _type(port, types))
    role, target = _OUTPUTS[kind]
    port = p.Port("token" if kind == "token" else "tensor", spec["arg"]["name"])
    return p.Output(role, port, spec.get(target), _type(port, types))


def _convention(signature: Mapping[str, Any], namedtuples: Mapping[str, Any]) -> p.Convention:
    names = signature.get("forward_arg_names")
    return p.Convention(
        tree(signature["in_spec"], namedtuples),
        tree(signature["out_spec"], namedtuples),
        None if names is None else tuple(names),
        tuple(map(_port, signature["inputs"])),
        tuple(map(_port, signature["outputs"])),
    )
