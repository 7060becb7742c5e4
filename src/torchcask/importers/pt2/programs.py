"""A `.pt2` to a file's contents."""

import json
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from torchcask import compat
from torchcask.archive.contents import Contents
from torchcask.errors import CaskError, InvalidError, UnsupportedError, VersionError
from torchcask.export.addressing import check_addressing
from torchcask.export.guards import encode_guards
from torchcask.export.hints import without_example_values
from torchcask.importers.pt2.graphs import GraphReader, plain_argument
from torchcask.importers.pt2.values import Sizes, tree, variant
from torchcask.importers.pt2.weights import WeightReader
from torchcask.importers.torch_zip import TorchZip
from torchcask.operators.linking import opsets
from torchcask.records.interface import check_json_size
from torchcask.schema import program as p
from torchcask.schema.details import Details, ModuleCall
from torchcask.schema.verifier import verify_program
from torchcask.tensors.weights import WeightTable, program_weights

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


def _import(archive: TorchZip, trust: bool) -> Contents:
    models = [
        match[1] for path in archive.paths if (match := re.fullmatch(r"models/(.*)\.json", path))
    ]
    if not models:
        raise UnsupportedError("it holds only compiled code. Convert one from torch.export.save.")
    names = ["forward"] if len(models) == 1 else [re.sub(r"\W|^(?=\d)", "_", m) for m in models]
    # First all that no trust would mend.
    programs, details = [], []
    for model in models:
        check_json_size("the program", data := archive.read_metadata(f"models/{model}.json"))
        program, described = _program(json.loads(data))
        programs.append(program)
        details.append(described)
    weights = WeightReader(archive, trust, models)
    table = WeightTable(names)
    rows = []
    for model, name, program in zip(models, names, programs, strict=True):
        state = dict(weights.read(model, "weights"))
        constants = dict(weights.read(model, "constants"))
        verify_program(program, state.keys() | constants.keys())
        rows.append(table.add_program(name, "export", program_weights(program, state, constants)))
    table.tensors.finish(weights.homes.of)
    for program, used in zip(programs, rows, strict=True):
        check_addressing(program, used, table.tensors)
    return Contents(table.manifest(None), programs, details, table.tensors.blocks)


def _program(stored: Mapping[str, Any]) -> tuple[p.Program, Details]:
    if stored["schema_version"]["major"] != _SCHEMA_MAJOR:
        raise VersionError(
            f"its schema is version {stored['schema_version']['major']}, and torch 2.9 to 2.16 "
            f"write {_SCHEMA_MAJOR}. Upgrade torchcask, or export it again with one of those."
        )
    module, sizes = stored["graph_module"], Sizes(stored["range_constraints"])
    reader = GraphReader(sizes)
    types = reader.types(module["graph"])
    inputs = tuple(_input(*variant(spec), types) for spec in module["signature"]["input_specs"])
    outputs = tuple(_output(*variant(spec), types) for spec in module["signature"]["output_specs"])
    graph = reader.read(module["graph"], [each.port.name for each in inputs])
    namedtuples = module.get("treespec_namedtuple_fields", {})
    root, *calls = [
        ModuleCall(
            entry["fqn"], entry.get("signature") and _convention(entry["signature"], namedtuples)
        )
        for entry in module["module_call_graph"]
    ]
    if root.convention is None:
        raise InvalidError("it has no calling convention")
    # The schemas are those of this torch: a .pt2 stores none, and names each argument.
    program = p.Program(
        opsets(stored["opset_version"]),
        compat.TORCH_VERSION,
        tuple(reader.operators.rows),
        inputs,
        outputs,
        root.convention,
        sizes.ranges(),
        encode_guards(stored.get("guards_code", ()), root.convention),
        graph,
    )
    details = Details(
        "ATEN" if stored.get("verifiers", ["ATEN"]) == ["ATEN"] else "TRAINING",
        without_example_values(sizes.symbols(), program),
        tuple(reader.notes.types.rows),
        tuple(reader.notes.modules.rows),
        tuple(reader.notes.sources.rows),
        tuple(reader.described[id(each)] for _, each in graph.walk()),
        tuple(calls),
    )
    # Structs check their fields' types only when they are decoded.
    return msgspec.json.decode(
        msgspec.json.encode((program, details)), type=tuple[p.Program, Details]
    )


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
        return p.Output("user", port := _port(spec["arg"]), None, _type(port, types))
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
