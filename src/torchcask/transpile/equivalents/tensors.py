"""What the interpreter adds to torch's operators on tensors: properties, conversions, autograd."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchcask.transpile.enumerations import DTYPES, MEMBERS, NUMBERS
from torchcask.transpile.equivalents.numbers import to_complex, to_int

C: Any = torch._C
# The dtype that holds each of the interpreter's numbers without loss. A bool is an int too.
_WIDEST = (
    ((bool, torch.SymBool), torch.bool),
    ((int, torch.SymInt), torch.int64),
    ((float, torch.SymFloat), torch.float64),
)
# What `prim::tolist` is to make, by the number that stands for it.
_LIST_DTYPES = (torch.int64, torch.float64, torch.bool, torch.complex128)


def number_to_tensor(number: Any) -> Tensor:
    for classes, dtype in _WIDEST:
        if isinstance(number, classes):
            return torch.tensor(number, dtype=dtype, device="cpu")
    return torch.tensor(number, dtype=torch.complex128, device="cpu")


def new_tensor(
    data: Any,
    dtype: int | None,
    device: torch.device | None,
    requires_grad: bool = False,
    *,
    item_dtype: torch.dtype | None = None,
) -> Tensor:
    """A float is rounded to the default dtype first. An empty list needs `item_dtype`."""
    tensor = torch.tensor(data, dtype=item_dtype, device="cpu").to(device, DTYPES[dtype])
    return tensor.requires_grad_() if requires_grad else tensor


def _to(
    tensor: Tensor, device: torch.device | None, dtype: int | None, non_blocking: bool, copy: bool
) -> Tensor:
    return tensor.to(device=device, dtype=DTYPES[dtype], non_blocking=non_blocking, copy=copy)


def _real_number(tensor: Tensor) -> Any:
    number = tensor.item()
    if isinstance(number, complex):
        if number.imag:
            raise ValueError("a complex tensor cannot be converted to a real number")
        return number.real
    return number


def _integer(tensor: Tensor) -> Any:
    number = _real_number(tensor)
    if type(number) is float and not -(2**63) <= number < 2**63:
        raise OverflowError(f"{number} cannot be converted to an int")
    return to_int(number)


def _implicit(convert: Callable[[Tensor], Any], needs_integer: bool = False) -> Callable[..., Any]:
    """For a tensor that stands where a number should."""

    def implicit(tensor: Tensor) -> Any:
        if tensor.requires_grad:
            raise RuntimeError("Cannot input a tensor that requires grad as a scalar argument")
        if tensor.dim():
            raise RuntimeError("Cannot input a tensor of dimension other than 0 as a scalar")
        is_integral = not (tensor.is_floating_point() or tensor.is_complex())
        if needs_integer and not (is_integral and tensor.dtype != torch.bool):
            raise RuntimeError(f"Cannot input a tensor of type {tensor.dtype} as an integer")
        return convert(tensor)

    return implicit


def _float(tensor: Tensor) -> Any:
    return torch.sym_float(_real_number(tensor))


def _complex(real: Any, imaginary: Any) -> complex:
    parts = (_float(part) if isinstance(part, Tensor) else part for part in (real, imaginary))
    return to_complex(*parts)


def _to_list(tensor: Tensor, rank: int, kind: int) -> Any:
    dtype = _LIST_DTYPES[kind]
    is_like = tensor.is_floating_point() == dtype.is_floating_point
    is_like &= tensor.is_complex() == dtype.is_complex
    is_like &= (tensor.dtype == torch.bool) == (dtype == torch.bool)
    if tensor.dim() != rank or not is_like:
        raise TypeError(
            f"tolist() is annotated for {rank} dimensions of {dtype}, and the tensor has "
            f"{tensor.dim()} of {tensor.dtype}"
        )
    return tensor.tolist()


def _length(tensor: Tensor) -> int:
    if not tensor.dim():
        raise TypeError("len() of a 0-d tensor")
    return tensor.size(0)


def _without_gradient(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(*arguments: Any) -> Tensor:
        with torch.no_grad():
            return function(*arguments)

    return call


def _gradients(
    outputs: list[Tensor],
    inputs: list[Tensor],
    given: list[Any] | None,
    retain_graph: bool | None,
    create_graph: bool,
    allow_unused: bool,
) -> list[Tensor]:
    found = torch.autograd.grad(
        outputs, inputs, given or None, retain_graph, create_graph, allow_unused=allow_unused
    )
    return list(found)


def _backward(tensors: Any, given: Any, retain_graph: bool | None, create_graph: bool) -> None:
    torch.autograd.backward(tensors, given, retain_graph, create_graph)


def _interpolate(
    tensor: Tensor,
    size: Any,
    scale: Any,
    mode: str,
    align_corners: bool | None,
    recompute_scale: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    if antialias:
        raise NotImplementedError("TorchScript's own interpolate has no antialiasing")
    must_recompute = size is None and recompute_scale is not False
    result: Tensor = F.interpolate(tensor, size, scale, mode, align_corners, must_recompute)
    return result


def _dequantize(value: Any) -> Any:
    """A tensor, or the tensors in a list or tuple."""
    if isinstance(value, list | tuple):
        return type(value)(map(_dequantize, value))
    return value.dequantize() if isinstance(value, Tensor) else value


def _attribute(name: str) -> Callable[[Any], Any]:
    return lambda value: getattr(value, name)


def _on_device(kind: str) -> Callable[[Tensor], bool]:
    return lambda tensor: tensor.device.type == kind


def _overloads(name: str, overloads: str, function: Callable[..., Any]) -> dict[str, Any]:
    return dict.fromkeys([name, *(f"{name}.{each}" for each in overloads.split())], function)


_PROPERTIES = """
    data device grad is_mkldnn is_nested is_quantized is_sparse is_sparse_csr itemsize name nbytes
    requires_grad
"""
_DEVICES = "cpu cuda ipu maia meta mps mtia vulkan xla xpu"

# The operators whose first argument is a tensor, each by its full name.
ON_TENSORS: dict[str, Callable[..., Any]] = {
    **{f"prim::{name}": _attribute(name) for name in _PROPERTIES.split()},
    **{f"prim::is_{kind}": _on_device(kind) for kind in _DEVICES.split()},
    "prim::dtype": lambda tensor: NUMBERS[tensor.dtype],
    "prim::layout": lambda tensor: NUMBERS[tensor.layout],
    "prim::shape": lambda tensor: list(tensor.shape),
    "prim::abs": torch.abs,
    "aten::size": lambda tensor: list(tensor.shape),
    "aten::sym_size": lambda tensor: list(tensor.shape),
    "aten::stride": lambda tensor: list(tensor.stride()),
    "aten::sym_stride": lambda tensor: list(tensor.stride()),
    "aten::len.Tensor": _length,
    "aten::element_size": Tensor.element_size,
    # The dispatcher has some of these too, but would make a symbolic size a plain number.
    "aten::size.int": Tensor.size,
    "aten::stride.int": Tensor.stride,
    "aten::dim": Tensor.dim,
    "aten::numel": Tensor.numel,
    "aten::storage_offset": Tensor.storage_offset,
    "aten::get_device": Tensor.get_device,
    "aten::is_contiguous": Tensor.is_contiguous,
    "aten::is_contiguous.memory_format": lambda tensor, number: tensor.is_contiguous(
        memory_format=MEMBERS["MemoryFormat"][number]
    ),
    # A trace adds cuDNN's flags, and torch 2.9 can then neither export nor compile free sizes.
    **_overloads("aten::_convolution", "deprecated", lambda *given: torch.convolution(*given[:9])),
    "aten::numpy_T.a": _attribute("T"),
    "aten::matrix_H.a": _attribute("H"),
    "aten::mT.a": _attribute("mT"),
    "aten::mH.a": _attribute("mH"),
    "aten::Bool.Tensor": bool,
    "aten::Int.Tensor": _integer,
    "aten::Float.Tensor": _float,
    "aten::IntImplicit": _implicit(_integer, needs_integer=True),
    "aten::FloatImplicit": _implicit(_float),
    "aten::ComplexImplicit": _implicit(lambda tensor: complex(tensor.item())),
    "aten::ScalarImplicit": _implicit(Tensor.item),
    **_overloads("aten::Complex", "Tensor_Tensor Tensor_float Tensor_int Tensor_bool", _complex),
    "aten::cpu": lambda tensor: tensor.cpu(),
    "aten::cuda": lambda tensor: tensor.cuda(),
    "aten::to.prim_Device": _to,
    "aten::to.prim_dtype": lambda tensor, *rest: _to(tensor, None, *rest),
    "aten::to.prim_other": lambda tensor, *rest: _to(tensor, None, None, *rest),
    "aten::as_tensor": lambda tensor, dtype, device: _to(tensor, device, dtype, False, False),
    "aten::copy_.Tensor": Tensor.copy_,
    "aten::copy_.int": lambda tensor, number: tensor.fill_(number),
    "aten::copy_.float": lambda tensor, number: tensor.fill_(number),
    "aten::split": lambda tensor, sizes, dim: list(tensor.split_with_sizes(sizes, dim)),
    "aten::index.Tensor_hacked_twin": lambda *given: torch.ops.aten.index.Tensor(*given),
    "aten::_unsafe_index.Tensor_hacked_twin": lambda *given: torch.ops.aten.index.Tensor(*given),
    "aten::index_put.hacked_twin": torch.index_put,
    "aten::_unsafe_index_put.hacked_twin": torch.index_put,
    "aten::index_put_.hacked_twin": torch.index_put_,
    "aten::_index_put_impl_.hacked_twin": lambda *given: torch.index_put_(*given[:4]),
    "aten::einsum.sublist": lambda *operands: torch.einsum(*operands),
    "aten::dequantize.tensor": _dequantize,
    "aten::backward": _backward,
    "aten::_pack_sequence": lambda *parts: parts,
    "aten::_tensor_to_list": Tensor.tolist,
    "aten::_no_grad_zero_": _without_gradient(Tensor.zero_),
    "aten::_no_grad_fill_": _without_gradient(Tensor.fill_),
    "aten::_no_grad_normal_": _without_gradient(
        lambda tensor, mean, std, generator: tensor.normal_(mean, std, generator=generator)
    ),
    "aten::_no_grad_uniform_": _without_gradient(
        lambda tensor, low, high, generator: tensor.uniform_(low, high, generator=generator)
    ),
    "aten::_no_grad_embedding_renorm_": _without_gradient(torch.embedding_renorm_),
    **_overloads("aten::__interpolate", "scale_list size_list size_list_scale_list", _interpolate),
    **_overloads("aten::__upsample", "size_list", _interpolate),
    **_overloads(
        "aten::__upsample_nearest",
        "size_list",
        lambda tensor, size, scale: _interpolate(tensor, size, scale, "nearest", None),
    ),
    **_overloads(
        "aten::__upsample_bilinear",
        "scale_list size_list size_list_scale_list",
        lambda tensor, size, scale: _interpolate(tensor, size, scale, "bilinear", True),
    ),
}

# The other operators that make tensors, or that ask about torch's state.
MAKING_TENSORS: dict[str, Callable[..., Any]] = {
    **_overloads("aten::tensor", "bool float int complex", new_tensor),
    **_overloads("aten::as_tensor", "bool float int complex list", new_tensor),
    **_overloads("prim::NumToTensor", "Scalar bool", number_to_tensor),
    **dict.fromkeys(
        (f"aten::Complex.{kind}_Tensor" for kind in ("float", "int", "bool")), _complex
    ),
    "prim::tolist": _to_list,
    "prim::VarConcat": lambda *given: torch.cat(given[:-1], given[-1]),
    "prim::VarStack": lambda *given: torch.stack(given[:-1], given[-1]),
    "aten::_list_to_tensor": lambda items: torch.tensor(items, dtype=torch.int32),
    "aten::dequantize.list": _dequantize,
    "aten::dequantize.any": _dequantize,
    "aten::grad": _gradients,
    "aten::backward.TensorList": _backward,
    "aten::device": torch.device,
    "aten::device.with_index": torch.device,
    "prim::type": _attribute("type"),
    "prim::index": _attribute("index"),
    "aten::is_grad_enabled": torch.is_grad_enabled,
    "aten::set_grad_enabled": lambda enabled: torch.set_grad_enabled(enabled),
    "aten::is_autocast_enabled": lambda: torch.is_autocast_enabled("cuda"),
    "aten::is_autocast_cpu_enabled": lambda: torch.is_autocast_enabled("cpu"),
    "aten::get_autocast_dtype": lambda kind: NUMBERS[torch.get_autocast_dtype(kind)],
    "aten::_get_cpu_capability": torch.backends.cpu.get_cpu_capability,
    "aten::is_scripting": lambda: True,
    "aten::_get_tracing_state": lambda: False,
    "aten::_is_tracing": lambda: False,
    "aten::has_torch_function": lambda *_: False,
}
