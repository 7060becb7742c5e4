"""Live tensors to the manifest's tables."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from msgspec.structs import replace

from torchcask.archive.contents import Blocks
from torchcask.errors import UnsupportedError, placed
from torchcask.limits import MAX_SUBCLASS_NESTING, check_limit
from torchcask.schema import manifest as m
from torchcask.schema.arguments import encode_float
from torchcask.tensors.storages import Extent, Region, regions
from torchcask.values.arguments import encode_context, encode_dtype, encode_option
from torchcask.values.classes import name_of
from torchcask.values.sparse import sparse_parts, verify_sparse

Home = Callable[[torch.UntypedStorage], str]
# What a subclass of Parameter may define and still compute as one does.
_PASSIVE = frozenset(
    """
    __module__ __doc__ __dict__ __weakref__ __slots__ __annotations__ __new__ __init__ __repr__
    __str__ __deepcopy__ __reduce__ __reduce_ex__ __setstate__
    """.split()  # noqa: SIM905
)
_INTEGERS = {"qint8": torch.int8, "quint8": torch.uint8, "qint32": torch.int32}


class TensorTable:
    """Collects tensors, and then works out which memory they share."""

    def __init__(self) -> None:
        self.tensors: list[m.Tensor] = []
        self.storages: list[m.Storage] = []
        self.blocks: dict[int, Blocks] = {}
        self._known: dict[int, tuple[int, torch.Tensor]] = {}  # holding it keeps its id its own
        self._extents: dict[int, Extent] = {}
        self._regions: Mapping[int, Region] = {}

    def add(self, tensor: torch.Tensor, name: str) -> int:
        """The tensor's row. `name` is for messages."""
        with placed(f"weight {name!r}"):
            return self._add(tensor, name, 0)

    def _add(self, tensor: torch.Tensor, name: str, depth: int) -> int:
        if id(tensor) not in self._known:
            check_limit("the nesting of a tensor", depth, MAX_SUBCLASS_NESTING)
            form = self._form(tensor, name, depth)
            if isinstance(form, m.View):
                self._extents[len(self.tensors)] = Extent(tensor, name)
            self._known[id(tensor)] = len(self.tensors), tensor
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            self.tensors.append(m.Tensor(form, is_parameter, tensor.requires_grad))
        return self._known[id(tensor)][0]

    def _form(self, tensor: Any, name: str, depth: int) -> m.Form:
        def rows(*parts: torch.Tensor) -> tuple[int, ...]:
            return tuple(self._add(part, name, depth + 1) for part in parts)

        _refuse_opaque(tensor)
        dtype, shape = encode_dtype(tensor.dtype), tuple(tensor.shape)
        if hasattr(tensor, "__tensor_flatten__"):
            names, context = tensor.__tensor_flatten__()
            parts = rows(*(getattr(tensor, part) for part in names))
            cls, stride = name_of(type(tensor)), tensor.stride()
            return m.Subclass(
                dtype, shape, stride, cls, tuple(names), parts, encode_context(context)
            )
        if tensor.layout != torch.strided:
            verify_sparse(tensor, UnsupportedError)
            parts = rows(*(_unexpanded(part) for part in sparse_parts(tensor)))
            layout: Any = encode_option(tensor.layout)
            return m.Sparse(dtype, shape, layout, parts, tensor.is_sparse and tensor.is_coalesced())
        if not tensor.is_quantized:
            return m.View(dtype, shape, 0, tensor.stride(), 0, tensor.is_conj(), tensor.is_neg())
        if dtype not in _INTEGERS:
            raise UnsupportedError(f"torch cannot rebuild a {dtype} tensor. Store its integers.")
        if tensor.qscheme() == torch.per_tensor_affine:
            scale = encode_float(tensor.q_scale())
            return m.Quantized(
                dtype, shape, rows(tensor.int_repr()), None, scale, tensor.q_zero_point()
            )
        parts = rows(
            tensor.int_repr(), tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        )
        return m.Quantized(dtype, shape, parts, tensor.q_per_channel_axis())

    def same(self, first: int, second: int) -> bool:
        """Whether two rows are one tensor in all but the Python object."""
        if first == second or not self._extents.keys() >= {first, second}:
            return first == second
        one, other = self._extents[first], self._extents[second]
        same_memory = one.storage._cdata == other.storage._cdata and one.begin == other.begin
        return same_memory and self.tensors[first] == self.tensors[second]

    def finish(self, home: Home | None = None) -> None:
        """Numbers the storages in order of first use, and places each view in its own.

        `home` gives the device to record for a storage, if that is not the one that it is on.
        """
        self._regions = dict(zip(self._extents, regions(list(self._extents.values())), strict=True))
        numbers: dict[Region, int] = {}
        for row, region in self._regions.items():
            if region not in numbers:
                numbers[region] = len(self.storages)
                storage = self._extents[row].storage
                device = home(storage) if home else str(region.device)
                self.storages.append(m.Storage(region.size, device))
                if region.device.type != "meta":
                    self.blocks[numbers[region]] = region.blocks
            tensor = self.tensors[row]
            form = replace(
                tensor.form, storage=numbers[region], offset=region.offset(self._extents[row])
            )
            self.tensors[row] = replace(tensor, form=form)

    # After `finish`: what a graph that addresses a tensor's storage would find there.

    def is_intact(self, row: int) -> bool:
        """Whether the tensor's storage is stored whole, and with its offsets unchanged."""
        form = self.tensors[row].form
        if not isinstance(form, m.View):
            return all(map(self.is_intact, form.parts))
        extent, region = self._extents[row], self._regions[row]
        whole = extent.storage.nbytes()
        return not whole or (region.start == extent.base and region.keeps(extent.base, whole))

    def keeps(
        self, row: int, shape: tuple[int, ...], stride: tuple[int, ...], offset: int | None
    ) -> bool:
        """Whether `tensor.as_strided(shape, stride, offset)` reads the same after loading."""
        if row not in self._extents or len(shape) != len(stride):
            return False
        extent, region = self._extents[row], self._regions[row]
        if offset is not None and region.start != extent.base:
            return False
        begin = extent.begin if offset is None else extent.base + offset * extent.item
        itself = (shape, stride, begin) == (extent.shape, extent.stride, extent.begin)
        return itself or region.keeps(begin, m.span(shape, stride) * extent.item)


def _unexpanded(part: torch.Tensor) -> torch.Tensor:
    return part.contiguous() if part.numel() > m.span(tuple(part.shape), part.stride()) else part


def _is_plain_parameter(kind: type) -> bool:
    """Libraries mark parameters by a subclass that overrides nothing. That mark is not kept."""
    parameter = torch.nn.Parameter
    own = {name for cls in kind.__mro__ if cls not in parameter.__mro__ for name in vars(cls)}
    return issubclass(kind, parameter) and not any(hasattr(parameter, n) for n in own - _PASSIVE)


def _refuse_opaque(tensor: Any) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise UnsupportedError(
            f"it is a {type(tensor).__name__}, not a tensor. A native script object or other "
            "opaque state cannot be stored; keep that state in buffers."
        )
    kind = type(tensor)
    if not (
        kind is torch.Tensor or _is_plain_parameter(kind) or hasattr(kind, "__tensor_flatten__")
    ):
        raise UnsupportedError(
            f"its class {kind.__module__}.{kind.__qualname__} has no __tensor_flatten__, so its "
            "data is unknown. Give it one, or use a real, plain tensor."
        )
    if tensor.is_nested or tensor.is_mkldnn:
        raise UnsupportedError("nested and mkldnn tensors cannot be stored. Make it dense.")
