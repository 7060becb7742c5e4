"""The dtypes, shapes, strides and devices that tracing recorded, to the schema and back."""

from collections.abc import Mapping
from typing import Any

import torch

from torchcask.errors import InvalidError
from torchcask.schema.script import ItemShapes, Shapes, TensorShape
from torchcask.schema.table import Table
from torchcask.script.classes import GENERIC
from torchcask.script.native import JitType
from torchcask.script.probes import C
from torchcask.script.types import KINDS, is_named_tuple, items_of
from torchcask.values.arguments import decode_device, decode_dtype, encode_dtype


def _items(jit_type: JitType) -> list[JitType]:
    """The item types of a container that can be rebuilt from them. Other types give none."""
    is_generic = KINDS.get(jit_type.kind()) in GENERIC and not is_named_tuple(jit_type)
    return items_of(jit_type) if is_generic else []


class ShapeEncoder:
    def __init__(self) -> None:
        self.table: Table[TensorShape | ItemShapes] = Table()

    def encode(self, jit_type: JitType) -> int | None:
        """The type's row of the table, or None if nothing is known of any tensor in it."""
        if jit_type.kind() == "TensorType":
            return self._tensor(jit_type)
        items = tuple(map(self.encode, _items(jit_type)))
        if all(item is None for item in items):
            return None
        return self.table.add(ItemShapes(items))

    def _tensor(self, jit_type: JitType) -> int | None:
        dtype = jit_type.dtype()
        shape = jit_type.varyingSizes()
        if dtype is None and shape is None:
            return None
        stride = jit_type.strides()
        device = jit_type.device()
        stored = TensorShape(
            dtype=None if dtype is None else encode_dtype(dtype),
            shape=None if shape is None else tuple(shape),
            stride=None if stride is None else tuple(stride),
            device=None if device is None else str(device),
            # The method `requires_grad` is also true where the answer is unknown. The text is not.
            requires_grad="requires_grad=1" in jit_type.str(),
        )
        return self.table.add(stored)


class ShapeDecoder:
    def __init__(self, shapes: Shapes, devices: Mapping[str, str]) -> None:
        """`devices` maps each stored device to the one that replaces it."""
        self._shapes = shapes.shapes
        self._devices = devices
        self._tensors: dict[int, JitType] = {}

    def shaped(self, jit_type: JitType, row: int | None) -> JitType:
        """The type, with what this row of the table says of the tensors in it."""
        if row is None:
            return jit_type
        shape = self._shapes[row]
        if isinstance(shape, TensorShape):
            if jit_type.kind() == "TensorType":
                if row not in self._tensors:
                    self._tensors[row] = self._tensor(shape)
                return self._tensors[row]
        else:
            items = _items(jit_type)
            if items and len(items) == len(shape.items):
                container = GENERIC[KINDS[jit_type.kind()]]
                return container(*map(self.shaped, items, shape.items))
        raise InvalidError(f"a value of type {jit_type} has a shape that does not fit it")

    def _tensor(self, stored: TensorShape) -> JitType:
        dtype = decode_dtype(stored.dtype) if stored.dtype else None
        is_quantized = stored.dtype is not None and stored.dtype.startswith("q")
        sizes: Any = stored.shape
        if dtype is not None and stored.stride is not None and not is_quantized:
            # Python can give a type strides only by way of a tensor.
            example = torch.empty_strided(sizes, stored.stride, dtype=dtype, device="meta")
            example.requires_grad_(stored.requires_grad)
            jit_type = C.TensorType.create_from_tensor(example)
        else:
            jit_type = C.TensorType.get().with_sizes(sizes)
            if dtype is not None:
                jit_type = jit_type.with_dtype(dtype)
        if stored.device:
            device = self._devices.get(stored.device, stored.device)
            jit_type = jit_type.with_device(decode_device(device))
        return jit_type
