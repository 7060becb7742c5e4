"""The Python functions that a model's code may call, by name: torch's own, and arithmetic.

One of torch's is allowed if it is the binding of a vetted operator, or is listed here. A name is
looked up in fixed places, and nothing is imported.
"""

import functools
import math
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchcask.operators.policy import is_listed
from torchcask.operators.traits import constructs_sparse_tensor
from torchcask.operators.twins import SAME_SCHEMA_TWINS, checked_twin
from torchcask.schema.program import Operator

Function = Callable[..., Any]

# For each prefix of a name: where to look, and the prefix of the operator's name in aten. A
# function that is in several places is named after the first.
_PLACES: dict[str, tuple[object, str]] = {
    "Tensor": (torch.Tensor, ""),
    "torch": (torch, ""),
    "functional": (torch.nn.functional, ""),
    "linalg": (torch.linalg, "linalg_"),
    "fft": (torch.fft, "fft_"),
    "special": (torch.special, "special_"),
    "sparse": (torch.sparse, "_sparse_"),
    "native": (torch._C._VariableFunctions, ""),
    "nn": (torch._C._nn, ""),
}
_BINDINGS = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
# The modules whose Python functions only wrap operators.
_WRAPPERS = ("torch._tensor", "torch.functional", "torch.nn.functional")
# These are operators of TorchScript, and their namesakes change the thread or other tensors.
_EXCLUDED = ("backward", "set_grad_enabled")


def _names(prefix: str, names: str) -> list[str]:
    return [f"{prefix}.{name}" for name in names.split()]


_ALSO_ALLOWED = frozenset((
    *_names("Tensor", """
        __abs__ __add__ __div__ __eq__ __floordiv__ __ge__ __gt__ __iadd__ __idiv__ __ifloordiv__
        __imod__ __imul__ __invert__ __ipow__ __isub__ __itruediv__ __le__ __lt__ __matmul__ __mod__
        __mul__ __ne__ __neg__ __pos__ __pow__ __radd__ __rand__ __rdiv__ __reversed__ __rfloordiv__
        __rlshift__ __rmatmul__ __rmod__ __rmul__ __ror__ __rpow__ __rrshift__ __rsub__ __rtruediv__
        __rxor__ __sub__ __truediv__ bfloat16 bool byte cdouble cfloat char double float half int
        long ndimension nelement new new_tensor short to_sparse_coo tolist type unique
    """),
    *_names("torch", """
        _assert asarray lu pca_lowrank spmm svd_lowrank unique unravel_index sym_float sym_int
        sym_ite sym_max sym_min sym_not
    """),
    *_names("functional", """
        adaptive_max_pool1d_with_indices adaptive_max_pool2d_with_indices
        adaptive_max_pool3d_with_indices affine_grid cross_entropy dropout1d dropout2d dropout3d
        fold fractional_max_pool2d_with_indices fractional_max_pool3d_with_indices gaussian_nll_loss
        grid_sample grouped_mm gumbel_softmax interpolate local_response_norm logsigmoid lp_pool1d
        lp_pool2d lp_pool3d max_unpool1d multi_head_attention_forward multilabel_soft_margin_loss
        normalize softmin softsign tanhshrink
    """),
))  # fmt: skip

_PROPERTIES = "H T data device dtype imag itemsize layout mH mT nbytes ndim real requires_grad"
_FLAGS = "is_leaf is_nested is_quantized is_sparse is_sparse_csr"
_LIMITS = "bits eps max min resolution smallest_normal tiny"
_ARITHMETIC = (
    "abs add and_ eq floordiv ge getitem gt is_ le lshift lt mod mul ne neg or_ pos pow rshift "
    "setitem sub truediv xor"
)


def _getter(name: str) -> Function:
    # Unlike `operator.attrgetter`, every version of the compiler can trace this.
    return lambda value: getattr(value, name)


def _setter(name: str) -> Function:
    return lambda tensor, value: setattr(tensor, name, value)


def _extreme(pick: Function, pick_symbolic: Function) -> Function:
    def extreme(one: Any, other: Any) -> Any:
        is_symbolic = isinstance(one, torch.SymInt) or isinstance(other, torch.SymInt)
        return pick_symbolic(one, other) if is_symbolic else pick(one, other)

    return extreme


def _conversion(convert: Function, convert_symbolic: Function) -> Function:
    symbolic = (torch.SymInt, torch.SymFloat)
    return lambda value: convert_symbolic(value) if isinstance(value, symbolic) else convert(value)


def _length(value: Any) -> Any:
    return value.size(0) if isinstance(value, torch.Tensor) else len(value)


_PLAIN: dict[str, Function] = {
    **{f"get.{name}": _getter(name) for name in f"{_PROPERTIES} {_FLAGS} {_LIMITS}".split()},
    **{f"get.{name}": _getter(name) for name in ("is_floating_point", "is_complex", "is_signed")},
    **{f"set.{name}": _setter(name) for name in ("data", "requires_grad")},
    **{f"python.{name}": getattr(operator, name) for name in _ARITHMETIC.split()},
    **{f"python.{name}": getattr(math, name) for name in ("ceil", "floor", "trunc")},
    "python.round": round,
    "python.int": _conversion(int, torch.sym_int),
    "python.float": _conversion(float, torch.sym_float),
    "python.sqrt": math.sqrt,
    "python.len": _length,
    "python.max": _extreme(max, torch.sym_max),
    "python.min": _extreme(min, torch.sym_min),
    # A trace replaces some of these in `torch`, so they are looked up at each call.
    "torch.finfo": lambda dtype: torch.finfo(dtype),
    "torch.iinfo": lambda dtype: torch.iinfo(dtype),
    "torch.is_grad_enabled": lambda: torch.is_grad_enabled(),
    "torch.is_inference_mode_enabled": lambda: torch.is_inference_mode_enabled(),
    "torch.is_autocast_enabled": lambda device: _is_autocast_enabled(device_type(device)),
    "torch.get_autocast_dtype": lambda device: torch.get_autocast_dtype(device_type(device)),
    "autograd.grad": torch.autograd.grad,
}


def device_type(device: torch.device | str) -> str:
    return device if isinstance(device, str) else device.type


def _is_autocast_enabled(kind: str) -> bool:
    return kind != "meta" and torch.is_autocast_enabled(kind)


def operator_behind(name: str) -> Operator:
    """The operator of which the named function would be the binding, for asking its traits."""
    prefix, _, rest = name.partition(".")
    return Operator(f"aten::{_PLACES[prefix][1]}{rest}" if prefix in _PLACES else name)


def find_function(name: str) -> Function | None:
    """None unless this torch has the function, and a file may call it."""
    if name in _PLAIN:
        return _PLAIN[name]
    prefix, _, rest = name.partition(".")
    if prefix not in _PLACES or not rest.isidentifier() or rest in _EXCLUDED:
        return None
    if name not in _ALSO_ALLOWED and not _is_vetted(operator_behind(name)):
        return None
    place = _PLACES[prefix][0]
    # `getattr` on the module `torch` would import its lazy submodules.
    found: Any = vars(place).get(rest) if place is torch else getattr(place, rest, None)
    is_wrapper = isinstance(found, types.FunctionType) and (
        name in _ALSO_ALLOWED or found.__module__ in (*_WRAPPERS, "torch._C")
    )
    return found if isinstance(found, _BINDINGS) or is_wrapper else None


def _is_vetted(behind: Operator) -> bool:
    """An operator that needs a checked twin is stored as an operator, and not as a function."""
    if not is_listed(behind.name) or constructs_sparse_tensor(behind):
        return False
    has_twin = any(name.partition(".")[0] == behind.name for name in SAME_SCHEMA_TWINS)
    return not has_twin and checked_twin(behind.name, None) is None


@functools.cache
def _function_names() -> dict[object, str]:
    names: dict[object, str] = {}
    for name in _candidates():
        function = find_function(name)
        if function is not None:
            names.setdefault(function, name)
    return names


def _candidates() -> Iterator[str]:
    for prefix, (place, _) in _PLACES.items():
        yield from _names(prefix, " ".join(dir(place)))
    yield "autograd.grad"


def name_function(function: Any) -> str | None:
    """The name to store for what `__torch_function__` is given, if a file may call that."""
    accessor = {"__get__": "get", "__set__": "set"}.get(getattr(function, "__name__", ""))
    if accessor:
        name = f"{accessor}.{getattr(function.__self__, '__name__', '')}"
        return name if name in _PLAIN else None
    return _function_names().get(function)
