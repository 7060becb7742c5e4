"""What tracing saw of each value, to the schema and back: its type, never its data."""

from collections.abc import Mapping
from typing import Any

import torch

from torchcask.errors import InvalidError
from torchcask.schema.script import ItemShapes, Shapes, TensorShape
from torchcask.schema.table import Table
from torchcask.script.classes import GENERIC
from torchcask.script.probes import C
from torchcask.script.types import KINDS, is_named_tuple, items_of
from torchcask.values.arguments import decode_device, decode_dtype, encode_dtype


def _items(jit_type: Any) -> list[Any]:
    is_generic = KINDS.get(jit_type.kind()) in GENERIC and not is_named_tuple(jit_type)
    return items_of(jit_type) if is_generic else []


class ShapeEncoder:
    def __init__(self) -> None:
        self.table: Table[TensorShape | ItemShapes] = Table()

    def encode(self, jit_type: Any) -> int | None:
        if jit_type.kind() != "TensorType":
            items = tuple(map(self.encode, _items(jit_type)))
            return self.table.add(ItemShapes(items)) if any(i is not None for i in items) else None
        dtype, shape, device = jit_type.dtype(), jit_type.varyingSizes(), jit_type.device()
        if dtype is None and shape is None:
            return None
        stride = jit_type.strides()
        return self.table.add(
            TensorShape(
                dtype and encode_dtype(dtype),
                None if shape is None else tuple(shape),
                None if stride is None else tuple(stride),
                device and str(device),
                "requires_grad=1" in jit_type.str(),  # the method also says so where it is unknown
            )
        )


class ShapeDecoder:
    def __init__(self, shapes: Shapes, devices: Mapping[str, str]) -> None:
        self._shapes, self._devices = shapes.shapes, devices
        self._tensors: dict[int, Any] = {}

    def shaped(self, jit_type: Any, row: int | None) -> Any:
        if row is None:
            return jit_type
        shape, items = self._shapes[row], _items(jit_type)
        if isinstance(shape, TensorShape) and jit_type.kind() == "TensorType":
            if row not in self._tensors:
                self._tensors[row] = self._tensor(shape)
            return self._tensors[row]
        if isinstance(shape, TensorShape) or not items or len(items) != len(shape.items):
            raise InvalidError(f"a value of type {jit_type} has a shape that does not fit it")
        return GENERIC[KINDS[jit_type.kind()]](*map(self.shaped, items, shape.items))

    def _tensor(self, stored: TensorShape) -> Any:
        dtype = stored.dtype and decode_dtype(stored.dtype)
        sizes: Any = stored.shape
        if dtype and stored.stride is not None and not stored.dtype.startswith("q"):  # type: ignore[union-attr]
            # Python can give a type strides only by way of a tensor.
            example = torch.empty_strided(sizes, stored.stride, dtype=dtype, device="meta")
            found = C.TensorType.create_from_tensor(example.requires_grad_(stored.requires_grad))
        else:
            found = C.TensorType.get().with_sizes(sizes)
            found = found.with_dtype(dtype) if dtype else found
        device = stored.device and self._devices.get(stored.device, stored.device)
        return found.with_device(decode_device(device)) if device else found
