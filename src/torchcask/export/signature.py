"""The graph signature and the calling conventions, to the schema and back."""

from typing import Any

from torch.export import ExportedProgram
from torch.export import graph_signature as gs
from torch.export.exported_program import ModuleCallSignature

from torchcask.errors import UnsupportedError
from torchcask.export.names import check_identifier
from torchcask.schema import program as p
from torchcask.values.arguments import decode_argument, encode_argument
from torchcask.values.trees import decode_tree, encode_tree

_PORTS: dict[Any, Any] = {
    "tensor": gs.TensorArgument,
    "int": gs.SymIntArgument,
    "float": gs.SymFloatArgument,
    "bool": gs.SymBoolArgument,
    "token": gs.TokenArgument,
}
_INPUTS: dict[Any, gs.InputKind] = {
    "user": gs.InputKind.USER_INPUT,
    "parameter": gs.InputKind.PARAMETER,
    "transient": gs.InputKind.BUFFER,
    "buffer": gs.InputKind.BUFFER,
    "constant": gs.InputKind.CONSTANT_TENSOR,
    "token": gs.InputKind.TOKEN,
}
_OUTPUTS: dict[Any, gs.OutputKind] = {
    "user": gs.OutputKind.USER_OUTPUT,
    "loss": gs.OutputKind.LOSS_OUTPUT,
    "buffer_mutation": gs.OutputKind.BUFFER_MUTATION,
    "parameter_mutation": gs.OutputKind.PARAMETER_MUTATION,
    "input_mutation": gs.OutputKind.USER_INPUT_MUTATION,
    "parameter_gradient": gs.OutputKind.GRADIENT_TO_PARAMETER,
    "input_gradient": gs.OutputKind.GRADIENT_TO_USER_INPUT,
    "token": gs.OutputKind.TOKEN,
}
_NAMES = {value: key for table in (_PORTS, _INPUTS, _OUTPUTS) for key, value in table.items()}


def encode_port(argument: Any) -> p.Port:
    if isinstance(argument, gs.ConstantArgument):
        return p.Port("constant", argument.name, encode_argument(argument.value))
    if type(argument) not in _NAMES:
        raise UnsupportedError(
            f"node {argument.name!r} is a native script object ({argument.class_fqn}), whose state "
            "is opaque. Keep that state in tensors."
        )
    return p.Port(_NAMES[type(argument)], argument.name)


def decode_port(port: p.Port) -> Any:
    if port.kind == "constant":
        return gs.ConstantArgument(port.name, decode_argument(port.value))
    return _PORTS[port.kind](port.name)


def encode_input(spec: gs.InputSpec, stored_type: p.Type | None) -> p.Input:
    port, role = encode_port(spec.arg), _NAMES[spec.kind]
    if role == "buffer":
        return p.Input("buffer" if spec.persistent else "transient", port, spec.target)
    return p.Input(
        role, port, spec.target, stored_type if role == "user" else None, spec.persistent
    )


def decode_input(stored: p.Input) -> gs.InputSpec:
    persistent = {"buffer": True, "transient": False}.get(stored.role, stored.persistent)
    return gs.InputSpec(_INPUTS[stored.role], decode_port(stored.port), stored.target, persistent)


def encode_output(spec: gs.OutputSpec, stored_type: p.Type | None) -> p.Output:
    return p.Output(_NAMES[spec.kind], encode_port(spec.arg), spec.target, stored_type)


def decode_output(stored: p.Output) -> gs.OutputSpec:
    return gs.OutputSpec(_OUTPUTS[stored.role], decode_port(stored.port), stored.target)


def encode_convention(signature: ModuleCallSignature) -> p.Convention:
    names = signature.forward_arg_names
    return p.Convention(
        encode_tree(signature.in_spec),
        encode_tree(signature.out_spec),
        None if names is None else tuple(names),
        tuple(map(encode_port, signature.inputs)),
        tuple(map(encode_port, signature.outputs)),
    )


def decode_convention(stored: p.Convention) -> ModuleCallSignature:
    names = stored.parameter_names
    for name, _ in stored.parameters():
        check_identifier(name, "argument")
    return ModuleCallSignature(
        list(map(decode_port, stored.input_ports)),
        list(map(decode_port, stored.output_ports)),
        decode_tree(stored.inputs),
        decode_tree(stored.outputs),
        None if names is None else [check_identifier(name, "argument") for name in names],
    )


def user_values(ep: ExportedProgram) -> list[Any]:
    """The fake tensor, symbol or constant of each of the caller's inputs."""
    pairs = zip(ep.graph.find_nodes(op="placeholder"), ep.graph_signature.input_specs, strict=True)
    return [
        getattr(spec.arg, "value", node.meta.get("val"))
        for node, spec in pairs
        if spec.kind == gs.InputKind.USER_INPUT
    ]
