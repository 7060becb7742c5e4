"""Rewrites the devices and dtypes that a graph bakes in, to follow its weights."""

import math
from collections.abc import Iterable, Mapping

import torch
from msgspec.structs import replace

from torchcask.schema.contents import AnyProgram
from torchcask.errors import UnsupportedError
from torchcask.schema import arguments as a
from torchcask.schema import program as p
from torchcask.schema.arguments import Argument, leaves, map_leaves
from torchcask.schema.manifest import Manifest
from torchcask.schema.signatures import parse_signature
from torchcask.values.arguments import decode_dtype

Changes = Mapping[str, str]  # from a stored device or dtype to the one that takes its place
_AUTOCAST = "higher_order::wrap_with_autocast"
_ASSERT_METADATA = "aten::_assert_tensor_metadata"
# The eight-bit floats are storage formats: graphs unpack them, and kernels insist on them.
CASTABLE = ("float16", "bfloat16", "float32", "float64")


def moving_to(target: str, manifest: Manifest, programs: Iterable[AnyProgram]) -> dict[str, str]:
    """All goes to `target`, except what a model on an accelerator sends to the host on purpose."""
    homes = {storage.device for storage in manifest.storages}
    devices = homes.union(*(program.devices() for program in programs))
    # The parameters say where the model computes. A constant or a buffer may be kept on the host.
    for roles in (("parameter",), ("buffer", "transient")):
        rows = {weight.tensor for weight in manifest.weights if weight.role in roles}
        if computes_on := set(map(manifest.device_of, rows)):
            break
    else:
        computes_on = devices - {"cpu"}
    if computes_on and computes_on.isdisjoint(("cpu", "meta")) and target != "meta":
        devices.discard("cpu")
    return {device: target for device in devices if device != target}


def retarget_type(value: p.Type, devices: Changes, dtypes: Changes) -> p.Type:
    match value:
        case p.TensorType(dtype=dtype, device=device):
            return replace(
                value, dtype=dtypes.get(dtype, dtype), device=devices.get(device, device)
            )
        case p.SubclassType() | p.SequenceType():
            value = replace(
                value, items=tuple(retarget_type(v, devices, dtypes) for v in value.items)
            )
    if isinstance(value, p.SubclassType):
        return replace(value, outer=retarget_type(value.outer, devices, dtypes))
    return value


def retarget(program: p.Program, devices: Changes, dtypes: Changes) -> p.Program:
    if not devices and not dtypes:
        return program
    for old, new in dtypes.items():
        _check_cast(program, old, new)
    kinds = {old.partition(":")[0]: new.partition(":")[0] for old, new in devices.items()}

    def change(leaf: Argument) -> Argument:
        if isinstance(leaf, a.Device):
            return a.Device(devices.get(leaf.name, leaf.name))
        return a.DType(dtypes.get(leaf.name, leaf.name)) if isinstance(leaf, a.DType) else leaf

    def rewrite(node: p.Node) -> p.Node:
        if _name(program, node) == _AUTOCAST and node.args and isinstance(node.args[0], a.Text):
            kind = node.args[0].text
            return replace(node, args=(a.Text(kinds.get(kind, kind)), *node.args[1:]))
        if dtypes and _name(program, node) == _ASSERT_METADATA:
            # Constants keep their dtypes, so the dtype that export saw here may or may not change.
            kept = {key: value for key, value in (node.kwargs or {}).items() if key != "dtype"}
            args = tuple(None if isinstance(arg, a.DType) else arg for arg in node.args)
            node = replace(node, args=args, kwargs=kept or None)
        kwargs = node.kwargs and {k: map_leaves(v, change) for k, v in node.kwargs.items()}
        return p.Node(
            node.name, node.operator, tuple(map_leaves(v, change) for v in node.args), kwargs
        )

    inputs, outputs = (
        tuple(replace(e, type=e.type and retarget_type(e.type, devices, dtypes)) for e in ends)
        for ends in (program.inputs, program.outputs)
    )
    return replace(program, inputs=inputs, outputs=outputs, graph=program.graph.map_nodes(rewrite))


def _name(program: p.Program, node: p.Node) -> str:
    return "" if node.operator == p.FETCH else program.operators[node.operator].name


def is_widening(old: str, new: str) -> bool:
    return torch.promote_types(decode_dtype(old), decode_dtype(new)) == decode_dtype(new)


def refusal(old: str, new: str, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"the program cannot go from {old} to {new}: {what}. Cast the model first, and export it "
        "again."
    )


def _check_cast(program: p.Program, old: str, new: str) -> None:
    narrows, most = not is_widening(old, new), torch.finfo(decode_dtype(new)).max
    facts = torch.finfo(decode_dtype(old))
    precision = {a.encode_float(sign * n) for sign in (1, -1) for n in (facts.eps, facts.tiny)}
    # The values that cannot be floats: a large integer beside only these does no harm.
    whole = {e.port.name for e in program.user_inputs() if not _may_be_float(e.type)}
    for path, graph in program.graph.walk():
        for node in graph.nodes:
            name = _name(program, node)
            found = [leaf for argument in node.arguments() for leaf in leaves(argument)]
            what = None
            if name.startswith(("aten::view.dtype", "aten::view_copy.dtype")):
                what = "reads a tensor's bits as another dtype"
            elif not precision.isdisjoint(leaf for leaf in found if isinstance(leaf, a.Float)):
                what = f"has the `eps` or `tiny` of {old} baked in"
            elif narrows and a.DType(old) in found and name != _AUTOCAST:
                what = f"has {old} baked in"
            elif narrows and _is_whole(name, found, whole if not path else set()):
                whole.add(node.name)
            elif narrows:
                what = _narrowing_fault(program, node, old, most)
            if what:
                raise refusal(old, new, f"node {node.name!r} ({name}) {what}")


def _may_be_float(value: p.Type | None) -> bool:
    tensor = p.tensor_type(value)
    return (
        "float" in tensor.dtype
        if tensor
        else not isinstance(value, p.SymbolicType) or value.kind == "float"
    )


_INTEGER_ARITHMETIC = (
    "add", "sub", "mul", "remainder", "fmod", "floor_divide", "clamp", "clamp_min", "clamp_max",
    "eq", "ne", "lt", "le", "gt", "ge", "where", "masked_fill", "cumsum", "sum", "view", "reshape",
    "slice", "select", "unsqueeze", "squeeze", "expand", "arange", "clone", "bitwise_and",
    "bitwise_or", "bitwise_xor", "__and__", "__or__", "__xor__", "to", "_to_copy",
)  # fmt: skip


def _is_whole(name: str, found: list[Argument], whole: set[str]) -> bool:
    base = name.partition("::")[2].partition(".")[0]
    if base.startswith("sym_"):
        return base != "sym_float"
    return (base in _INTEGER_ARITHMETIC or base.rstrip("_") in _INTEGER_ARITHMETIC) and not any(
        isinstance(leaf, a.Float | a.Complex)
        or (isinstance(leaf, str) and leaf not in whole)
        or (isinstance(leaf, a.DType) and "float" in leaf.name)
        for leaf in found
    )


def _narrowing_fault(program: p.Program, node: p.Node, old: str, most: float) -> str | None:
    schema = node.operator != p.FETCH and program.operators[node.operator].schema
    if not schema:
        return None
    signature = parse_signature(schema)
    given = signature.bind(node)
    for parameter in signature.parameters:
        if parameter.type.startswith(("Tensor", "Scalar")):
            for leaf in leaves(given.get(parameter.name)):
                value = a.decode_float(leaf) if isinstance(leaf, a.Float) else leaf
                if isinstance(value, int | float) and most < abs(value) < math.inf:
                    return f"has the constant {value}, which would overflow"
    names = [parameter.name for parameter in signature.parameters]
    is_factory = "dtype" in names and not any(
        "Tensor" in each.type for each in signature.parameters
    )
    if is_factory and old == "float32" and given.get("dtype") is None:
        return "makes a tensor of the default dtype, float32"
    return None
