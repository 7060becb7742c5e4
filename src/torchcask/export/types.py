"""The types of a graph's values: fake tensors and symbolic numbers, to the schema and back."""

from typing import Any, Literal

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from torchcask.errors import UnknownClassError, UnsupportedError
from torchcask.export.native import FakeValue, SymNumber
from torchcask.export.symbols import SymbolDecoder, SymbolEncoder
from torchcask.limits import MAX_NESTING, check_limit
from torchcask.schema import program as p
from torchcask.values.arguments import (
    decode_argument,
    decode_context,
    decode_device,
    decode_dtype,
    decode_option,
    encode_argument,
    encode_context,
    encode_dtype,
    encode_option,
)
from torchcask.values.classes import find_class, name_of

_SYMBOLIC: dict[type, Literal["int", "float", "bool"]] = {
    torch.SymInt: "int",
    torch.SymFloat: "float",
    torch.SymBool: "bool",
}


def encode_type(value: FakeValue, symbols: SymbolEncoder, depth: int = 0) -> p.Type:
    """The type of a value. A tensor's data is never read."""
    check_limit("the nesting of a type", depth, MAX_NESTING)
    if isinstance(value, torch.Tensor):
        if hasattr(type(value), "__tensor_flatten__"):
            return _encode_subclass(value, symbols, depth)
        return _encode_tensor(value, symbols)
    if type(value) in _SYMBOLIC:
        return p.SymbolicType(_SYMBOLIC[type(value)], symbols.value(value))
    if isinstance(value, list | tuple):
        items = tuple(encode_type(item, symbols, depth + 1) for item in value)
        return p.SequenceType("list" if isinstance(value, list) else "tuple", items)
    return p.ConstantType(encode_argument(value))


def _encode_subclass(value: FakeValue, symbols: SymbolEncoder, depth: int) -> p.Type:
    """If the class or its context cannot be stored, this is the type of a plain tensor."""
    names, context = value.__tensor_flatten__()
    items = tuple(encode_type(getattr(value, name), symbols, depth + 1) for name in names)
    outer = _encode_tensor(value, symbols)
    try:
        return p.SubclassType(
            outer=outer,
            cls=name_of(type(value)),
            names=tuple(names),
            items=items,
            context=encode_context(context),
        )
    except UnsupportedError:
        return outer


def _encode_tensor(tensor: torch.Tensor, symbols: SymbolEncoder) -> p.TensorType:
    device = tensor.fake_device if isinstance(tensor, FakeTensor) else tensor.device
    # A FakeTensor answers each question slowly, in Python. The meta tensor under it has the same
    # answers, except for the device.
    with torch._C.DisableTorchFunction():
        shape = tuple(map(symbols.value, tensor.shape))
        if tensor.layout in (torch.strided, torch.jagged):
            stride = tuple(map(symbols.value, tensor.stride()))
            offset = symbols.value(tensor.storage_offset())
        else:
            stride = (0,) * len(shape)
            offset = 0
        return p.TensorType(
            dtype=encode_dtype(tensor.dtype),
            shape=shape,
            stride=stride,
            device=str(device),
            requires_grad=tensor.requires_grad,
            offset=offset,
            layout=encode_option(tensor.layout),
            conjugate=tensor.is_conj(),
            negative=tensor.is_neg(),
        )


class TypeDecoder:
    """Makes a fake value of each type. All the fake tensors belong to one `mode`."""

    def __init__(self, symbols: SymbolDecoder) -> None:
        self._symbols = symbols
        self.mode = FakeTensorMode(
            allow_fallback_kernels=False, allow_non_fake_inputs=True, shape_env=symbols.shape_env
        )

    def decode(self, stored: p.Type) -> FakeValue:
        match stored:
            case p.TensorType():
                return self._tensor(stored)
            case p.SymbolicType(kind, expression):
                return self._symbols.value(expression, kind)
            case p.ConstantType(value):
                return decode_argument(value)
            case p.SequenceType(kind, items):
                values = [self.decode(item) for item in items]
                return values if kind == "list" else tuple(values)
        return self._subclass(stored)

    def _subclass(self, stored: p.SubclassType) -> FakeValue:
        """If this process lacks the class, the value is a plain tensor of the outer type."""
        cls = find_class(stored.cls, torch.Tensor)
        outer = self._tensor(stored.outer)
        try:
            context = decode_context(stored.context)
        except UnknownClassError:
            return outer
        if not hasattr(cls, "__tensor_unflatten__"):
            return outer
        inner = dict(zip(stored.names, map(self.decode, stored.items), strict=True))
        with self.mode:
            value = cls.__tensor_unflatten__(inner, context, outer.shape, outer.stride())
        if outer.requires_grad and not value.requires_grad:
            return value.requires_grad_()
        return value

    def _tensor(self, stored: p.TensorType) -> torch.Tensor:
        size = self._symbols.size
        shape = list(map(size, stored.shape))
        stride = list(map(size, stored.stride))
        dtype = decode_dtype(stored.dtype)
        if stored.layout.startswith("sparse"):
            meta = _sparse_meta(shape, dtype, decode_option(stored.layout))
        else:
            meta = torch.empty_strided(shape, stride, dtype=dtype, device="meta")
            if stored.offset:
                meta = meta.as_strided(shape, stride, size(stored.offset))
        if stored.conjugate:
            torch._C._set_conj(meta, True)
        if stored.negative:
            torch._C._set_neg(meta, True)
        meta.requires_grad_(stored.requires_grad)
        return FakeTensor(self.mode, meta, decode_device(stored.device))


def _sparse_meta(shape: list[SymNumber], dtype: torch.dtype, layout: torch.layout) -> torch.Tensor:
    """A sparse tensor on the device `meta`, with no elements."""
    options: dict[str, Any] = {"dtype": dtype, "layout": layout, "device": "meta"}
    if layout == torch.sparse_coo:
        return torch.empty(shape, **options)
    element_count = 0
    dense_dims = 0
    block_size = [1, 1] if layout in (torch.sparse_bsr, torch.sparse_bsc) else []
    made: torch.Tensor = torch.ops.aten._sparse_compressed_tensor_with_dims(
        element_count, dense_dims, shape, block_size, torch.int64, **options
    )
    return made
