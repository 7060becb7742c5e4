"""NumPy's arrays, scalars and dtypes to the schema and back. An array's data is a tensor."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch

from torchcask.errors import UnsupportedError
from torchcask.schema.state import ArrayField, ArrayLeaf, ArrayScalar, ArrayType

Array: TypeAlias = np.ndarray[Any, Any]
NumpyType: TypeAlias = np.dtype[Any]

# The dtypes that torch has too, in this machine's byte order.
_SHARED_WITH_TORCH = frozenset(
    np.dtype(code).str
    for code in "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split()  # noqa: SIM905
)


def encode_array_type(dtype: NumpyType) -> ArrayType:
    if dtype.hasobject:
        raise UnsupportedError(
            f"its dtype, {dtype}, holds Python objects. Store its tolist(), or give it a dtype "
            "of numbers or of fixed-width text."
        )
    stored = _describe(dtype)
    if dtype.metadata or decode_array_type(stored) != dtype:
        raise UnsupportedError(
            f"its dtype, {dtype}, has metadata or titles, or is another package's. Cast it."
        )
    return stored


def _describe(dtype: NumpyType) -> ArrayType:
    base = dtype.base
    if base.names is None or base.fields is None:
        return ArrayType(base.str, shape=dtype.shape)
    fields = []
    for name in base.names:
        field_type, offset, *_title = base.fields[name]
        fields.append(ArrayField(name, _describe(field_type), offset))
    return ArrayType(base.str, tuple(fields), dtype.shape, base.isalignedstruct)


def decode_array_type(stored: ArrayType) -> NumpyType:
    dtype: NumpyType = np.dtype(stored.code)
    if stored.fields is not None:
        structure: Any = {
            "names": [field.name for field in stored.fields],
            "formats": [decode_array_type(field.dtype) for field in stored.fields],
            "offsets": [field.offset for field in stored.fields],
            "itemsize": dtype.itemsize,
        }
        dtype = np.dtype(structure, align=stored.aligned)
    return np.dtype((dtype, stored.shape)) if stored.shape else dtype


def encode_array(array: Array, add_tensor: Callable[[torch.Tensor], int]) -> ArrayLeaf:
    """Where torch can view the array as it is, it keeps its strides and what it shares."""
    dtype = encode_array_type(array.dtype)
    if dtype.code not in _SHARED_WITH_TORCH:
        return ArrayLeaf(add_tensor(bytes_as_tensor(_bytes_of(array))), dtype, array.shape)
    is_viewable = all(step >= 0 and step % array.itemsize == 0 for step in array.strides)
    if not (is_viewable and array.flags.writeable and array.flags.aligned):
        array = array.copy(order="C")
    # C's `long` and `long long` are two dtypes of one code, and torch takes only one of them.
    return ArrayLeaf(add_tensor(torch.from_numpy(array.view(dtype.code))))


def decode_array(leaf: ArrayLeaf, tensor: torch.Tensor) -> Array:
    data: Array = tensor.numpy()
    if leaf.dtype is None:
        return data
    return _from_bytes(data, decode_array_type(leaf.dtype), leaf.shape)


def encode_scalar(scalar: np.generic) -> ArrayScalar:
    dtype = encode_array_type(scalar.dtype)
    data = _bytes_of(np.asarray(scalar))[: scalar.dtype.itemsize]
    return ArrayScalar(dtype, bytes(data))


def decode_scalar(stored: ArrayScalar) -> Any:
    return _from_bytes(bytearray(stored.data), decode_array_type(stored.dtype), ())[()]


def _bytes_of(array: Array) -> bytearray:
    """In C order. Assigning leaves out the padding between fields, which may hold anything."""
    data = bytearray(array.nbytes)
    np.ndarray(array.shape, array.dtype, data)[...] = array
    return data


def _from_bytes(data: Array | bytearray, dtype: NumpyType, shape: tuple[int, ...]) -> Array:
    """NumPy checks that there are enough bytes."""
    return np.ndarray(shape, dtype, data)


def bytes_as_tensor(data: bytearray) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8) if data else np.empty(1, np.uint8)[:0])
