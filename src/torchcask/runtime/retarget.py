"""Rewrites the devices and dtypes that a graph bakes in, so that they follow its weights."""

import math
from collections.abc import Iterable, Mapping, Set
from typing import TypeVar

import torch
from msgspec.structs import replace

from torchcask.errors import UnsupportedError
from torchcask.operators import traits
from torchcask.schema import arguments as a
from torchcask.schema import program as p
from torchcask.schema.arguments import Argument, leaves, map_leaves
from torchcask.schema.contents import Graphs
from torchcask.schema.manifest import Manifest
from torchcask.schema.signatures import parse_signature
from torchcask.values.arguments import decode_dtype

# Maps the name of a stored device or dtype to the name of the one that replaces it.
Changes = Mapping[str, str]
_InputOrOutput = TypeVar("_InputOrOutput", p.Input, p.Output)

# The eight-bit floats are left out. They are storage formats, which graphs unpack and which
# kernels require.
CASTABLE = ("float16", "bfloat16", "float32", "float64")
_AUTOCAST = "higher_order::wrap_with_autocast"
_ASSERT_METADATA = "aten::_assert_tensor_metadata"


def moving_to(target: str, manifest: Manifest, programs: Iterable[Graphs]) -> dict[str, str]:
    """The device changes that move a model to `target`.

    A model on an accelerator names the CPU only on purpose, so what it keeps there stays there.
    """
    devices = {storage.device for storage in manifest.storages}
    for program in programs:
        devices |= program.devices()
    computes_on = _devices_of_state(manifest) or devices - {"cpu"}
    is_on_accelerator = bool(computes_on) and computes_on.isdisjoint(("cpu", "meta"))
    if is_on_accelerator and target != "meta":
        devices.discard("cpu")
    return {device: target for device in devices if device != target}


def _devices_of_state(manifest: Manifest) -> set[str]:
    """The devices of the parameters. Buffers may be kept on the host, so they come second."""
    for roles in (("parameter",), ("buffer", "transient")):
        rows = {weight.tensor for weight in manifest.weights if weight.role in roles}
        if rows:
            return {manifest.device_of(row) for row in rows}
    return set()


def retarget(program: p.Program, devices: Changes, dtypes: Changes) -> p.Program:
    """The program with these changes made. Raises if a cast would make its results wrong."""
    if not devices and not dtypes:
        return program
    for old, new in dtypes.items():
        _CastCheck(program, old, new).run()
    # A cast leaves constants alone, and autocast picks its dtypes by device. So a dtype that export
    # saw may or may not change.
    has_autocast = any(operator.name == _AUTOCAST for operator in program.operators)
    may_change_dtypes = bool(dtypes) or has_autocast

    def retarget_node(node: p.Node) -> p.Node:
        name = _operator_of(program, node).name
        if name == _AUTOCAST and node.args and isinstance(node.args[0], a.Text):
            device_type = _retarget_device_type(node.args[0].text, devices)
            return replace(node, args=(a.Text(device_type), *node.args[1:]))
        if name == _ASSERT_METADATA and may_change_dtypes:
            node = _without_dtype_assertion(node)
        args = tuple(map_leaves(value, retarget_leaf) for value in node.args)
        kwargs = node.kwargs
        if kwargs:
            kwargs = {key: map_leaves(value, retarget_leaf) for key, value in kwargs.items()}
        return p.Node(node.name, node.operator, args, kwargs)

    def retarget_leaf(leaf: Argument) -> Argument:
        if isinstance(leaf, a.Device):
            return a.Device(devices.get(leaf.name, leaf.name))
        if isinstance(leaf, a.DType):
            return a.DType(dtypes.get(leaf.name, leaf.name))
        return leaf

    return replace(
        program,
        inputs=tuple(_with_new_type(each, devices, dtypes) for each in program.inputs),
        outputs=tuple(_with_new_type(each, devices, dtypes) for each in program.outputs),
        graph=program.graph.map_nodes(retarget_node),
    )


def retarget_type(value: p.Type, devices: Changes, dtypes: Changes) -> p.Type:
    """The type with these changes made to every tensor in it."""
    match value:
        case p.TensorType(dtype=dtype, device=device):
            dtype = dtypes.get(dtype, dtype)
            device = devices.get(device, device)
            return replace(value, dtype=dtype, device=device)
        case p.SequenceType():
            items = tuple(retarget_type(item, devices, dtypes) for item in value.items)
            return replace(value, items=items)
        case p.SubclassType():
            items = tuple(retarget_type(item, devices, dtypes) for item in value.items)
            outer = retarget_type(value.outer, devices, dtypes)
            return replace(value, items=items, outer=outer)
    return value


def _with_new_type(value: _InputOrOutput, devices: Changes, dtypes: Changes) -> _InputOrOutput:
    if value.type is None:
        return value
    return replace(value, type=retarget_type(value.type, devices, dtypes))


def _retarget_device_type(device_type: str, devices: Changes) -> str:
    """Autocast names a type of device, such as "cuda", without an index."""
    types = {old.partition(":")[0]: new.partition(":")[0] for old, new in devices.items()}
    return types.get(device_type, device_type)


def _without_dtype_assertion(node: p.Node) -> p.Node:
    args = tuple(None if isinstance(arg, a.DType) else arg for arg in node.args)
    kwargs = {key: value for key, value in (node.kwargs or {}).items() if key != "dtype"}
    return replace(node, args=args, kwargs=kwargs or None)


def _operator_of(program: p.Program, node: p.Node) -> p.Operator:
    """A node that fetches an attribute calls nothing, and gets an operator without a name."""
    return p.Operator("") if node.operator == p.FETCH else program.operators[node.operator]


def is_widening(old: str, new: str) -> bool:
    """Whether the dtype `new` holds every value of the dtype `old`."""
    return torch.promote_types(decode_dtype(old), decode_dtype(new)) == decode_dtype(new)


def refusal(old: str, new: str, what: str) -> UnsupportedError:
    """The error for a cast from `old` to `new`. `what` says what prevents it."""
    return UnsupportedError(
        f"the program cannot go from {old} to {new}: {what}. Cast the model first, and export it "
        "again."
    )


class _CastCheck:
    """Refuses a cast where the graph would then differ from that of a model cast before export."""

    def __init__(self, program: p.Program, old: str, new: str) -> None:
        self._program = program
        self._old = old
        self._new = new
        self._narrows = not is_widening(old, new)
        self._largest = torch.finfo(decode_dtype(new)).max
        info = torch.finfo(decode_dtype(old))
        self._precision_constants = {
            a.encode_float(value) for value in (info.eps, -info.eps, info.tiny, -info.tiny)
        }

    def run(self) -> None:
        # These values cannot be floats. A large constant that meets only them cannot overflow.
        integers = {
            each.port.name for each in self._program.user_inputs() if not _may_be_float(each.type)
        }
        for path, graph in self._program.graph.walk():
            # A subgraph has names of its own, and the types of its inputs are not stored.
            known_integers = frozenset[str]() if path else integers
            for node in graph.nodes:
                operator = _operator_of(self._program, node)
                arguments = [leaf for argument in node.arguments() for leaf in leaves(argument)]
                fault = self._baked_in_dtype(operator, arguments)
                if not fault and self._narrows:
                    if _gives_integers(operator, arguments, known_integers):
                        integers.add(node.name)
                    else:
                        fault = self._narrowing_fault(operator, node)
                if fault:
                    what = f"node {node.name!r} ({operator.name}) {fault}"
                    raise refusal(self._old, self._new, what)

    def _baked_in_dtype(self, operator: p.Operator, arguments: list[Argument]) -> str | None:
        """How the call depends on the old dtype, if it does."""
        if traits.reinterprets_bits(operator):
            return "reads a tensor's bits as another dtype"
        floats = (leaf for leaf in arguments if isinstance(leaf, a.Float))
        if not self._precision_constants.isdisjoint(floats):
            return f"has the `eps` or `tiny` of {self._old} baked in"
        if self._narrows and a.DType(self._old) in arguments and operator.name != _AUTOCAST:
            return f"has {self._old} baked in"
        return None

    def _narrowing_fault(self, operator: p.Operator, node: p.Node) -> str | None:
        """Why a call that may compute floats cannot do so in the narrower dtype, if it cannot."""
        if not operator.schema:
            return None
        signature = parse_signature(operator.schema)
        given = signature.bind(node)
        for parameter in signature.parameters:
            if not parameter.type.startswith(("Tensor", "Scalar")):
                continue
            for leaf in leaves(given.get(parameter.name)):
                value = a.decode_number(leaf)
                if isinstance(value, int | float) and self._largest < abs(value) < math.inf:
                    return f"has the constant {value}, which would overflow"
        if self._old == "float32" and traits.is_factory(operator) and given.get("dtype") is None:
            return "makes a tensor of the default dtype, float32"
        return None


def _may_be_float(value: p.Type | None) -> bool:
    tensor = p.tensor_type(value)
    if tensor:
        return "float" in tensor.dtype
    if isinstance(value, p.SymbolicType):
        return value.kind == "float"
    return True


def _gives_integers(operator: p.Operator, arguments: list[Argument], integers: Set[str]) -> bool:
    """Whether the call's result cannot be a float, given that the values in `integers` are not."""
    if traits.computes_size(operator):
        return True
    if not traits.preserves_integers(operator):
        return False
    return not any(
        isinstance(leaf, a.Float | a.Complex)
        or (isinstance(leaf, str) and leaf not in integers)
        or (isinstance(leaf, a.DType) and "float" in leaf.name)
        for leaf in arguments
    )
