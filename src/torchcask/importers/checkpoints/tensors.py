"""Makers for torch's tensors and other values."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torchcask.importers.checkpoints.pickles import Name
from torchcask.importers.checkpoints.rebuilding import Made, Maker
from torchcask.importers.checkpoints.values import attributes_in
from torchcask.importers.torch_zip import needs_trust
from torchcask.schema.arguments import ITEM_SIZES, encode_float
from torchcask.schema.manifest import Quantized, View, span
from torchcask.tensors.decoding import QUANTIZED_INTEGERS, quantized_of, view_of
from torchcask.values.arguments import encode_dtype
from torchcask.values.sparse import from_parts

# The class that a pickle names for the storage of each dtype. Newer dtypes use untyped storages.
STORAGE_CLASSES = {
    "float64": "DoubleStorage",
    "float32": "FloatStorage",
    "float16": "HalfStorage",
    "bfloat16": "BFloat16Storage",
    "int64": "LongStorage",
    "int32": "IntStorage",
    "int16": "ShortStorage",
    "int8": "CharStorage",
    "uint8": "ByteStorage",
    "bool": "BoolStorage",
    "complex64": "ComplexFloatStorage",
    "complex128": "ComplexDoubleStorage",
    "qint8": "QInt8Storage",
    "quint8": "QUInt8Storage",
    "qint32": "QInt32Storage",
}
# Building these reads their data.
NEEDING_DATA = frozenset(
    Name("torch._utils", f"_rebuild_{kind}")
    for kind in ("sparse_tensor", "qtensor", "device_tensor_from_cpu_tensor")
)


class StorageClass(NamedTuple):
    dtype: str


class TypedStorage(NamedTuple):
    storage: torch.UntypedStorage
    dtype: str


def _view(
    typed: TypedStorage, dtype: str, offset: int, shape: Any, stride: Any, flags: Any = None
) -> torch.Tensor:
    flags = flags or {}
    is_conjugate = bool(flags.get("conj"))
    view = View(dtype, tuple(shape), 0, tuple(stride), offset, is_conjugate, bool(flags.get("neg")))
    numbers = (offset, *view.shape, *view.stride)
    if not all(type(number) is int and 0 <= number < 2**63 for number in numbers):
        raise ValueError("a tensor has an impossible shape, stride or offset")
    count = span(view.shape, view.stride)
    if count and (offset + count) * ITEM_SIZES[dtype] > typed.storage.nbytes():
        raise ValueError("a tensor reaches past the end of its storage")
    return view_of(typed.storage, view)


def _tensor(
    typed: TypedStorage,
    offset: int,
    shape: Any,
    stride: Any,
    requires_grad: bool = False,
    _hooks: object = None,
    flags: Any = None,
) -> torch.Tensor:
    return _view(typed, typed.dtype, offset, shape, stride, flags).requires_grad_(requires_grad)


def _untyped_tensor(
    typed: TypedStorage,
    offset: int,
    shape: Any,
    stride: Any,
    requires_grad: bool,
    _hooks: object,
    dtype: torch.dtype,
    flags: Any = None,
) -> torch.Tensor:
    tensor = _view(typed, encode_dtype(dtype), offset, shape, stride, flags)
    return tensor.requires_grad_(requires_grad)


def _meta_tensor(dtype: torch.dtype, shape: Any, stride: Any, requires_grad: bool) -> torch.Tensor:
    return torch.empty_strided(
        shape, stride, dtype=dtype, device="meta", requires_grad=requires_grad
    )


def _from_the_host(
    data: torch.Tensor, dtype: torch.dtype, _device: str, requires_grad: bool
) -> torch.Tensor:
    """XLA's tensors have no storage, and are saved as copies on the host."""
    if data.dtype != dtype:
        raise ValueError("a tensor has two dtypes")
    return data.detach().requires_grad_(requires_grad)


def _sparse(layout: torch.layout, fields: tuple[Any, ...]) -> torch.Tensor:
    count = 2 if layout == torch.sparse_coo else 3
    shape, *coalesced = fields[count:]
    parts = list(map(_unexpanded, fields[:count]))
    return from_parts(parts, tuple(shape), layout, any(coalesced))


def _unexpanded(part: torch.Tensor) -> torch.Tensor:
    """An expanded part could be vastly larger than the file, and is read through."""
    if part.is_meta or part.numel() > part.untyped_storage().nbytes():
        raise needs_trust("it holds a sparse or quantized tensor with an expanded part")
    return part


def _quantized(
    typed: TypedStorage, offset: int, shape: Any, stride: Any, scheme: Any, *_: object
) -> torch.Tensor:
    dtype = encode_dtype(QUANTIZED_INTEGERS[typed.dtype])
    integers = _unexpanded(_view(typed, dtype, offset, shape, stride))
    kind, scale, zero_point, *axis = scheme
    if kind == torch.per_tensor_affine:
        form = Quantized(typed.dtype, (), (), scale=encode_float(scale), zero_point=zero_point)
        return quantized_of(form, [integers])
    if type(scale) is list:  # from before torch 1.6
        scale = torch.tensor(scale, dtype=torch.float64)
        zero_point = torch.tensor(zero_point, dtype=torch.int64)
    parts = [integers, _unexpanded(scale), _unexpanded(zero_point)]
    return quantized_of(Quantized(typed.dtype, (), (), *axis), parts)


def _parameter(
    data: torch.Tensor, requires_grad: bool = True, _hooks: object = None, state: Any = None
) -> torch.Tensor:
    parameter = torch.nn.Parameter(data, requires_grad)
    vars(parameter).update(attributes_in(state))
    return parameter


def _with_attributes(rebuilder: Name, cls: Name, args: Any, state: Any) -> torch.Tensor:
    if cls != Name("torch", "Tensor") or type(rebuilder) is not Name:
        raise TypeError("a tensor has another class")
    tensor = _REBUILDERS[rebuilder.name](*args)
    vars(tensor).update(attributes_in(state))
    return tensor


@functools.cache
def _own_constants() -> dict[str, Any]:
    kinds = (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)
    return {f"torch.{name}": value for name, value in vars(torch).items() if type(value) in kinds}


def _layout(name: str) -> torch.layout:
    layout = _own_constants()[name]
    if not isinstance(layout, torch.layout):
        raise TypeError("it is no layout")
    return layout


def _by_position(function: Callable[..., Any]) -> Maker:
    return lambda made: function(*made.args)


def _device(made: Made) -> torch.device:
    if type(made.args[0]) is not str:  # A bare number would ask for this machine's accelerator.
        raise TypeError("a device has no type")
    return torch.device(*made.args)


_REBUILDERS: dict[str, Callable[..., torch.Tensor]] = {
    "_rebuild_tensor": _tensor,
    "_rebuild_tensor_v2": _tensor,
    "_rebuild_tensor_v3": _untyped_tensor,
    "_rebuild_meta_tensor_no_storage": _meta_tensor,
    "_rebuild_device_tensor_from_cpu_tensor": _from_the_host,
    "_rebuild_sparse_tensor": _sparse,
    "_rebuild_qtensor": _quantized,
    "_rebuild_parameter": _parameter,
    "_rebuild_parameter_with_state": _parameter,
}
MAKERS: dict[str, Maker] = {
    **{f"torch._utils.{name}": _by_position(function) for name, function in _REBUILDERS.items()},
    "torch._tensor._rebuild_from_type": _by_position(_with_attributes),
    "torch._tensor._rebuild_from_type_v2": _by_position(_with_attributes),
    "torch.nn.parameter.Parameter": _by_position(_parameter),
    "torch.serialization._get_layout": _by_position(_layout),
    "torch.device": _device,
}
CONSTANTS: dict[str, Any] = {
    **_own_constants(),
    # Early versions named a GPU's storages after it.
    **{
        f"{module}.{name}": StorageClass(dtype)
        for module in ("torch", "torch.cuda")
        for dtype, name in STORAGE_CLASSES.items()
    },
    "torch.storage.UntypedStorage": StorageClass("uint8"),
    "torch.Tensor": Name("torch", "Tensor"),
}
