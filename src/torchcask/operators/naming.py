"""Gives a callable its name in a file, and finds the callable for a name in this process."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from msgspec import Struct

from torchcask.errors import CaskError, UnsupportedError
from torchcask.operators.handlers import HANDLERS, OpHandler, handler_of
from torchcask.operators.substitutes import ORIGINALS
from torchcask.schema.arguments import Global
from torchcask.schema.expressions import MATH_FUNCTIONS
from torchcask.schema.program import Operator
from torchcask.values.classes import find_class, name_of

# What a node calls: an overload, a higher-order operator, a plain function, or a handler's object.
Op = Callable[..., Any]


class Resolved(Struct, frozen=True):
    """What an operator's name stands for in this process."""

    op: Any  # an `Op`, whose class callers inspect
    schema: str | None


def _functions(namespace: str, module: str, names: str) -> dict[str, Global]:
    return {f"{namespace}::{name}": Global(module, name) for name in names.split()}


# The plain functions that exported graphs call, by their stored names.
_FUNCTIONS = {
    **_functions(
        "python",
        "operator",
        "getitem add sub mul truediv floordiv mod pow neg pos abs eq ne lt le gt ge "
        "and_ or_ xor not_ lshift rshift",
    ),
    **_functions("python", "math", "ceil floor trunc"),
    **_functions("python", "builtins", "round"),
    **_functions("torch", "torch", "sym_int sym_float sym_ite sym_max sym_min sym_not sym_sum"),
    **_functions("torch", "torch", " ".join(f"_sym_{name}" for name in MATH_FUNCTIONS)),
    **_functions("torch", "torch._C", "_set_grad_enabled"),
    **_functions("torch", "torch.autograd.grad_mode", "set_grad_enabled"),
    **_functions("torch", "torch.amp.autocast_mode", "_enter_autocast _exit_autocast"),
    **_functions(
        "torch", "torch.fx.experimental.symbolic_shapes", "cast_symbool_to_symint_guardless"
    ),
    **_functions(
        "torch",
        "torch._functorch.predispatch",
        "_add_batch_dim _remove_batch_dim _vmap_increment_nesting _vmap_decrement_nesting "
        "lazy_load_decompositions _make_dual _unpack_dual _jvp_increment_nesting "
        "_jvp_decrement_nesting _unwrap_for_grad _enter_dual_level _exit_dual_level",
    ),
}
# The namespaces that `import torch` does not fill, each with the module of torch that does.
_REGISTERED_BY = {
    "quantized_decomposed": "torch.ao.quantization.fx._decomposed",
    "export": "torch.export.custom_ops",
    "flex_lib": "torch._dynamo._trace_wrapped_higher_order_op",
    "autograd_function": "torch._dynamo._trace_wrapped_higher_order_op",
    "onnx": "torch.onnx.ops",
    "onnx_symbolic": "torch.onnx.ops",
    "torch_attn": "torch.nn.attention.varlen",
    "torch_nn": "torch.nn.modules.linear_cross_entropy",
    "higher_order": "torch._higher_order_ops",
}
# These higher-order operators refer by number to code that exists only in the exporting process.
_PROCESS_BOUND = (
    "triton_kernel_wrapper_mutation", "triton_kernel_wrapper_functional", "inductor_compiled_code",
    "invoke_leaf_function", "call_torchbind", "aoti_call_delegate", "executorch_call_delegate",
)  # fmt: skip


class AutogradFunction:
    """Calls a custom autograd Function from a graph.

    torch's own operator for this imports the class by name, which a file must not be able to cause.
    """

    def __init__(self, cls: Any) -> None:
        self.cls = cls

    def __call__(self, _name: str, *args: Any, **kwargs: Any) -> Any:
        return self.cls.apply(*args, **kwargs)


@functools.cache
def _function_names() -> dict[int, str]:
    """The stored names of the plain functions, by the id of the function."""
    names = {}
    for name, location in _FUNCTIONS.items():
        function = getattr(sys.modules.get(location.module), location.name, None)
        if function:
            names[id(function)] = name
    return names


def encode_operator(op: Any) -> Operator:
    """The name and schema to store for a node's target. Raises if a file cannot name it."""
    handler = handler_of(op)
    if isinstance(op, torch._ops.OpOverload) and not handler:
        return _encode_overload(op)
    if id(op) in _function_names():
        return Operator(_function_names()[id(op)])
    if handler:
        name = f"{handler.namespace}::{handler.to_name(op)}"
        return Operator(name, _handler_schema(handler, name, op))
    if isinstance(op, torch._ops.HigherOrderOperator) and op.name() not in _PROCESS_BOUND:
        return Operator(f"higher_order::{op.name()}")
    if isinstance(op, AutogradFunction):
        cls = name_of(op.cls)
        return Operator(f"autograd_function::{cls.module}:{cls.name}")
    raise UnsupportedError(
        f"it calls {op!r:.200}, which is not an operator that a file can name. Wrap it with "
        "torch.library.custom_op, or use torchcask.register_op_handler."
    )


def _encode_overload(op: torch._ops.OpOverload) -> Operator:
    if op in ORIGINALS:
        return ORIGINALS[op]
    if op.namespace in HANDLERS:
        raise UnsupportedError(
            f"{op.name()} is in the namespace of a handler. Give the handler another."
        )
    return Operator(op.name(), str(op._schema))


def _handler_schema(handler: OpHandler, name: str, op: object) -> str:
    """The handler's schema for `op`, as torch prints it."""
    text = handler.schema(op)
    try:
        # A handler may leave out the operator's name, but torch's parser needs one.
        named = f"op{text}" if text.startswith("(") else text
        return str(torch._C.parse_schema(named))
    except (RuntimeError, AttributeError, IndexError):
        raise UnsupportedError(
            f"the handler gives {name} the schema {text!r}, which torch cannot parse. Correct it."
        ) from None


def decode_operator(name: str) -> Resolved | None:
    """The callable and its schema in this process, or None if there is none."""
    namespace, _, rest = name.partition("::")
    if name in _FUNCTIONS:
        location = _FUNCTIONS[name]
        function = getattr(importlib.import_module(location.module), location.name, None)
        return Resolved(function, None) if function else None
    if namespace in HANDLERS:
        return _ask_handler(HANDLERS[namespace], name)
    found = _find_registered(namespace, rest)
    if found is None and namespace in _REGISTERED_BY:
        try:
            importlib.import_module(_REGISTERED_BY[namespace])
        except ImportError:  # This torch is older than the module.
            return None
        found = _find_registered(namespace, rest)
    return found


def _ask_handler(handler: OpHandler, name: str) -> Resolved | None:
    try:
        op = handler.from_name(name.partition("::")[2])
    except CaskError:
        raise
    except Exception:  # A handler may raise anything for a name that it does not know.
        return None
    if not isinstance(op, handler.op_type):
        return None
    return Resolved(op, _handler_schema(handler, name, op))


def _find_registered(namespace: str, name: str) -> Resolved | None:
    """Looks among what is registered now, and imports nothing."""
    if namespace == "higher_order":
        op = torch._ops._higher_order_ops.get(name)
        if op is None or name in _PROCESS_BOUND:
            return None
        return Resolved(op, None)
    if namespace == "autograd_function":
        module, _, qualified_name = name.partition(":")
        cls = find_class(Global(module, qualified_name), torch.autograd.Function)
        return Resolved(AutogradFunction(cls), None) if cls else None
    return _find_overload(namespace, name)


def _find_overload(namespace: str, name: str) -> Resolved | None:
    base, _, overload = name.partition(".")
    # Each operator has one spelling, and that of a default overload has no suffix.
    if not (base.isidentifier() and name.isascii()) or overload == "default":
        return None
    # `torch.ops` also has methods, such as `load_library`, so the type of each step is checked.
    operators = getattr(torch.ops, namespace, None)
    if type(operators) is not torch._ops._OpNamespace:
        return None
    packet = getattr(operators, base, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return None
    op = getattr(packet, overload or "default", None)
    if not isinstance(op, torch._ops.OpOverload):
        return None
    return Resolved(op, str(op._schema))
