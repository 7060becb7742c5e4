"""The graph signature and the calling conventions, to the schema and back."""

from typing import Any, TypeAlias

from torch.export import ExportedProgram
from torch.export import graph_signature as gs
from torch.export.exported_program import ModuleCallSignature

from torchcask.errors import UnsupportedError
from torchcask.export.names import check_identifier
from torchcask.export.native import FakeValue
from torchcask.schema import program as p
from torchcask.values.arguments import decode_argument, encode_argument
from torchcask.values.trees import decode_tree, encode_tree

_PORTS: dict[str, type] = {
    "tensor": gs.TensorArgument,
    "int": gs.SymIntArgument,
    "float": gs.SymFloatArgument,
    "bool": gs.SymBoolArgument,
    "token": gs.TokenArgument,
}
_INPUTS: dict[str, gs.InputKind] = {
    "user": gs.InputKind.USER_INPUT,
    "parameter": gs.InputKind.PARAMETER,
    "buffer": gs.InputKind.BUFFER,
    "constant": gs.InputKind.CONSTANT_TENSOR,
    "token": gs.InputKind.TOKEN,
}
_OUTPUTS: dict[p.OutputRole, gs.OutputKind] = {
    "user": gs.OutputKind.USER_OUTPUT,
    "loss": gs.OutputKind.LOSS_OUTPUT,
    "buffer_mutation": gs.OutputKind.BUFFER_MUTATION,
    "parameter_mutation": gs.OutputKind.PARAMETER_MUTATION,
    "input_mutation": gs.OutputKind.USER_INPUT_MUTATION,
    "parameter_gradient": gs.OutputKind.GRADIENT_TO_PARAMETER,
    "input_gradient": gs.OutputKind.GRADIENT_TO_USER_INPUT,
    "token": gs.OutputKind.TOKEN,
}
_PORT_KINDS: dict[type, Any] = {cls: kind for kind, cls in _PORTS.items()}
_INPUT_ROLES: dict[gs.InputKind, Any] = {kind: role for role, kind in _INPUTS.items()}
_OUTPUT_ROLES = {kind: role for role, kind in _OUTPUTS.items()}

# One of torch's descriptions of a value in a signature, such as a `TensorArgument`.
_ArgumentSpec: TypeAlias = Any


def encode_port(argument: _ArgumentSpec) -> p.Port:
    if isinstance(argument, gs.ConstantArgument):
        return p.Port("constant", argument.name, encode_argument(argument.value))
    if type(argument) not in _PORT_KINDS:
        raise UnsupportedError(
            f"node {argument.name!r} is a native script object ({argument.class_fqn}), whose state "
            "is opaque. Keep that state in tensors."
        )
    return p.Port(_PORT_KINDS[type(argument)], argument.name)


def decode_port(port: p.Port) -> _ArgumentSpec:
    if port.kind == "constant":
        return gs.ConstantArgument(port.name, decode_argument(port.value))
    return _PORTS[port.kind](port.name)


def encode_input(spec: gs.InputSpec, stored_type: p.Type | None) -> p.Input:
    port = encode_port(spec.arg)
    role = _INPUT_ROLES[spec.kind]
    if role == "buffer":
        # A non-persistent buffer has a role of its own.
        return p.Input("buffer" if spec.persistent else "transient", port, spec.target)
    return p.Input(
        role=role,
        port=port,
        target=spec.target,
        type=stored_type if role == "user" else None,
        persistent=spec.persistent,
    )


def decode_input(stored: p.Input) -> gs.InputSpec:
    argument = decode_port(stored.port)
    if stored.role in ("buffer", "transient"):
        persistent = stored.role == "buffer"
        return gs.InputSpec(gs.InputKind.BUFFER, argument, stored.target, persistent)
    return gs.InputSpec(_INPUTS[stored.role], argument, stored.target, stored.persistent)


def encode_output(spec: gs.OutputSpec, stored_type: p.Type | None) -> p.Output:
    return p.Output(
        role=_OUTPUT_ROLES[spec.kind],
        port=encode_port(spec.arg),
        target=spec.target,
        type=stored_type,
    )


def decode_output(stored: p.Output) -> gs.OutputSpec:
    return gs.OutputSpec(_OUTPUTS[stored.role], decode_port(stored.port), stored.target)


def encode_convention(signature: ModuleCallSignature) -> p.Convention:
    names = signature.forward_arg_names
    return p.Convention(
        inputs=encode_tree(signature.in_spec),
        outputs=encode_tree(signature.out_spec),
        parameter_names=None if names is None else tuple(names),
        input_ports=tuple(map(encode_port, signature.inputs)),
        output_ports=tuple(map(encode_port, signature.outputs)),
    )


def decode_convention(stored: p.Convention) -> ModuleCallSignature:
    for name, _ in stored.parameters():
        check_identifier(name, "argument")
    signature = ModuleCallSignature(
        inputs=list(map(decode_port, stored.input_ports)),
        outputs=list(map(decode_port, stored.output_ports)),
        in_spec=decode_tree(stored.inputs),
        out_spec=decode_tree(stored.outputs),
    )
    if stored.parameter_names is not None:
        names = [check_identifier(name, "argument") for name in stored.parameter_names]
        signature.forward_arg_names = names
    return signature


def user_values(ep: ExportedProgram) -> list[FakeValue]:
    """The fake tensor, symbol or constant of each of the caller's inputs."""
    placeholders = ep.graph.find_nodes(op="placeholder")
    values = []
    for node, spec in zip(placeholders, ep.graph_signature.input_specs, strict=True):
        if spec.kind != gs.InputKind.USER_INPUT:
            continue
        if isinstance(spec.arg, gs.ConstantArgument):
            values.append(spec.arg.value)
        else:
            values.append(node.meta.get("val"))
    return values
