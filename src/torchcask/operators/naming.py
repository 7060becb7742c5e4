"""A callable's name in a file, and the callable that a name stands for here."""

import functools
import importlib
import sys
from typing import Any

import torch

from torchcask.errors import CaskError, UnsupportedError
from torchcask.operators.handlers import HANDLERS, handler_of
from torchcask.operators.substitutes import ORIGINALS
from torchcask.schema.arguments import Global
from torchcask.schema.expressions import MATH_FUNCTIONS
from torchcask.schema.program import Operator
from torchcask.values.classes import find_class, name_of


def _functions(namespace: str, module: str, names: str) -> dict[str, tuple[str, str]]:
    return {f"{namespace}::{name}": (module, name) for name in names.split()}


# The plain functions that exported graphs call: name -> (module, attribute).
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
# What `import torch` does not register, and the module of torch's that does.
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
# These refer by number to code that lives in the exporting process.
_PROCESS_BOUND = (
    "triton_kernel_wrapper_mutation", "triton_kernel_wrapper_functional", "inductor_compiled_code",
    "invoke_leaf_function", "call_torchbind", "aoti_call_delegate", "executorch_call_delegate",
)  # fmt: skip


class AutogradFunction:
    """A custom autograd Function, as graphs call it. torch's own version imports it by name."""

    def __init__(self, cls: Any) -> None:
        self.cls = cls

    def __call__(self, _name: str, *args: Any, **kwargs: Any) -> Any:
        return self.cls.apply(*args, **kwargs)


@functools.cache
def _function_names() -> dict[int, str]:
    found = {
        name: getattr(sys.modules.get(module), attribute, None)
        for name, (module, attribute) in _FUNCTIONS.items()
    }
    return {id(function): name for name, function in found.items() if function}


def encode_operator(op: Any) -> Operator:
    if isinstance(op, torch._ops.OpOverload) and not handler_of(op):
        if op in ORIGINALS:
            return ORIGINALS[op]
        if op.namespace in HANDLERS:
            raise UnsupportedError(
                f"{op.name()} is in the namespace of a handler. Give the handler another."
            )
        return Operator(op.name(), str(op._schema))
    if id(op) in _function_names():
        return Operator(_function_names()[id(op)])
    if handler := handler_of(op):
        name = f"{handler.namespace}::{handler.to_name(op)}"
        return Operator(name, _handler_schema(name, op))
    if isinstance(op, torch._ops.HigherOrderOperator) and op.name() not in _PROCESS_BOUND:
        return Operator(f"higher_order::{op.name()}")
    if isinstance(op, AutogradFunction):
        cls = name_of(op.cls)
        return Operator(f"autograd_function::{cls.module}:{cls.name}")
    raise UnsupportedError(
        f"it calls {op!r:.200}, which is not an operator that a file can name. Wrap it with "
        "torch.library.custom_op, or use torchcask.register_op_handler."
    )


def _handler_schema(name: str, op: Any) -> str:
    text = HANDLERS[name.partition("::")[0]].schema(op)
    try:
        return str(torch._C.parse_schema(f"op{text}" if text.startswith("(") else text))
    except (RuntimeError, AttributeError, IndexError):
        raise UnsupportedError(
            f"the handler gives {name} the schema {text!r}, which torch cannot parse. Correct it."
        ) from None


def decode_operator(name: str) -> tuple[Any, str | None] | None:
    """The callable and its schema in this process, or None if there is none."""
    namespace, _, rest = name.partition("::")
    if name in _FUNCTIONS:
        module, attribute = _FUNCTIONS[name]
        function = getattr(importlib.import_module(module), attribute, None)
        return function and (function, None)
    if handler := HANDLERS.get(namespace):
        try:
            op = handler.from_name(rest)
        except CaskError:
            raise
        except Exception:  # however the handler says that it has none
            return None
        return (op, _handler_schema(name, op)) if isinstance(op, handler.op_type) else None
    found = _registered(namespace, rest)
    if found is None and namespace in _REGISTERED_BY:
        try:
            importlib.import_module(_REGISTERED_BY[namespace])
        except ImportError:  # this torch is older than the module
            return None
        found = _registered(namespace, rest)
    return found


def _registered(namespace: str, name: str) -> tuple[Any, str | None] | None:
    if namespace == "higher_order":
        op = torch._ops._higher_order_ops.get(name)
        return (op, None) if op is not None and name not in _PROCESS_BOUND else None
    if namespace == "autograd_function":
        cls = find_class(Global(*name.partition(":")[::2]), torch.autograd.Function)
        return cls and (AutogradFunction(cls), None)
    base, _, overload = name.partition(".")
    if not (base.isidentifier() and name.isascii()) or overload == "default":
        return None
    # `torch.ops` has methods of its own, such as `load_library`: check each step's type.
    space = getattr(torch.ops, namespace, None)
    packet = getattr(space, base, None) if type(space) is torch._ops._OpNamespace else None
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return None
    found = getattr(packet, overload or "default", None)
    return (found, str(found._schema)) if isinstance(found, torch._ops.OpOverload) else None
