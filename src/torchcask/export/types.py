"""The types of a graph's values: fake tensors and symbolic numbers, to the schema and back."""

from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from torchcask.errors import UnknownClassError, UnsupportedError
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

_SYMBOLIC: dict[type, Any] = {torch.SymInt: "int", torch.SymFloat: "float", torch.SymBool: "bool"}


def encode_type(value: Any, symbols: SymbolEncoder, depth: int = 0) -> p.Type:
    """Of a tensor, only what is not its data."""
    check_limit("the nesting of a type", depth, MAX_NESTING)
    if isinstance(value, torch.Tensor):
        if not hasattr(type(value), "__tensor_flatten__"):
            return _encode_tensor(value, symbols)
        names, context = value.__tensor_flatten__()  # type: ignore[attr-defined]
        items = tuple(encode_type(getattr(value, name), symbols, depth + 1) for name in names)
        outer = _encode_tensor(value, symbols)
        try:
            return p.SubclassType(
                outer, name_of(type(value)), tuple(names), items, encode_context(context)
            )
        except UnsupportedError:
            return outer
    if type(value) in _SYMBOLIC:
        return p.SymbolicType(_SYMBOLIC[type(value)], symbols.value(value))
    if isinstance(value, list | tuple):
        items = tuple(encode_type(item, symbols, depth + 1) for item in value)
        return p.SequenceType("list" if isinstance(value, list) else "tuple", items)
    return p.ConstantType(encode_argument(value))


def _encode_tensor(tensor: torch.Tensor, symbols: SymbolEncoder) -> p.TensorType:
    # A FakeTensor answers each of these in Python, and the meta tensor under it knows them too.
    device = tensor.fake_device if isinstance(tensor, FakeTensor) else tensor.device
    with torch._C.DisableTorchFunction():
        strided = tensor.layout in (torch.strided, torch.jagged)
        shape = tuple(map(symbols.value, tensor.shape))
        return p.TensorType(
            encode_dtype(tensor.dtype),
            shape,
            tuple(map(symbols.value, tensor.stride())) if strided else (0,) * len(shape),
            str(device),
            tensor.requires_grad,
            symbols.value(tensor.storage_offset()) if strided else 0,
            encode_option(tensor.layout),
            tensor.is_conj(),
            tensor.is_neg(),
        )


class TypeDecoder:
    def __init__(self, symbols: SymbolDecoder) -> None:
        self._symbols = symbols
        self.mode = FakeTensorMode(
            allow_fallback_kernels=False, allow_non_fake_inputs=True, shape_env=symbols.shape_env
        )

    def decode(self, stored: p.Type) -> Any:
        match stored:
            case p.TensorType():
                return self._tensor(stored)
            case p.SymbolicType(kind, expression):
                return self._symbols.value(expression, kind)
            case p.ConstantType(value):
                return decode_argument(value)
            case p.SequenceType(kind, items):
                return (list if kind == "list" else tuple)(map(self.decode, items))
        return self._subclass(stored)

    def _subclass(self, stored: p.SubclassType) -> Any:
        """Without its class, a value is described as the plain tensor that it looks like."""
        cls, outer = find_class(stored.cls, torch.Tensor), self._tensor(stored.outer)
        try:
            context = decode_context(stored.context)
        except UnknownClassError:
            return outer
        if not hasattr(cls, "__tensor_unflatten__"):
            return outer
        inner = dict(zip(stored.names, map(self.decode, stored.items), strict=True))
        with self.mode:
            value = cls.__tensor_unflatten__(inner, context, outer.shape, outer.stride())
        return value.requires_grad_() if outer.requires_grad and not value.requires_grad else value

    def _tensor(self, stored: p.TensorType) -> torch.Tensor:
        size = self._symbols.size
        shape, stride = list(map(size, stored.shape)), list(map(size, stored.stride))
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
        return FakeTensor(
            self.mode, meta.requires_grad_(stored.requires_grad), decode_device(stored.device)
        )


def _sparse_meta(shape: list[Any], dtype: torch.dtype, layout: torch.layout) -> torch.Tensor:
    options: dict[str, Any] = {"dtype": dtype, "layout": layout, "device": "meta"}
    if layout == torch.sparse_coo:
        return torch.empty(shape, **options)
    block = [1, 1] if layout in (torch.sparse_bsr, torch.sparse_bsc) else []
    made: torch.Tensor = torch.ops.aten._sparse_compressed_tensor_with_dims(
        0, 0, shape, block, torch.int64, **options
    )
    return made
