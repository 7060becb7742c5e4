"""Live tensors to the manifest's tables."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from msgspec.structs import replace

from torchcask import compat
from torchcask.errors import CaskError, UnsupportedError, placed
from torchcask.limits import MAX_SUBCLASS_NESTING, check_limit
from torchcask.schema import manifest as m
from torchcask.schema.arguments import encode_float
from torchcask.schema.contents import Blocks, Contents
from torchcask.tensors.decoding import QUANTIZED_INTEGERS
from torchcask.tensors.regions import Extent, Region, regions
from torchcask.values.arguments import encode_context, encode_dtype, encode_option
from torchcask.values.classes import name_of
from torchcask.values.sparse import sparse_parts, verify_sparse
from torchcask.version import __version__

# Gives the device to record for a storage, where that may not be the one that it is on.
Home = Callable[[torch.UntypedStorage], str]
# What a subclass of Parameter may define and still compute as one does.
_PASSIVE = frozenset(
    """
    __module__ __doc__ __dict__ __weakref__ __slots__ __annotations__ __new__ __init__ __repr__
    __str__ __deepcopy__ __reduce__ __reduce_ex__ __setstate__
    """.split()  # noqa: SIM905
)


class TensorTable:
    """Collects tensors, and then works out which memory they share."""

    def __init__(self) -> None:
        self._tensors: list[m.Tensor] = []
        self._rows: dict[int, int] = {}  # by the tensor's id
        self._held: list[torch.Tensor] = []  # so that no later tensor gets the id of an earlier one
        self._extents: dict[int, Extent] = {}  # by row
        self._regions: Mapping[int, Region] = {}

    def add(self, tensor: torch.Tensor, label: object) -> int:
        """The tensor's row. The text of `label` is what messages call it."""
        try:
            return self._add(tensor, label, 0)
        except CaskError:
            with placed(str(label)):
                raise

    def _add(self, tensor: torch.Tensor, label: object, depth: int) -> int:
        if id(tensor) not in self._rows:
            check_limit("the nesting of a tensor", depth, MAX_SUBCLASS_NESTING)
            _refuse_opaque(tensor)
            form = _encode_form(tensor, lambda part: self._add(part, label, depth + 1))
            row = len(self._tensors)
            if isinstance(form, m.View):
                self._extents[row] = Extent(tensor, form, label)
            self._rows[id(tensor)] = row
            self._held.append(tensor)
            # Parameter's own check for instances is slow.
            is_bare = type(tensor) is torch.Tensor and not tensor.__dict__
            is_parameter = not is_bare and isinstance(tensor, torch.nn.Parameter)
            self._tensors.append(m.Tensor(form, is_parameter, tensor.requires_grad))
        return self._rows[id(tensor)]

    def same(self, first: int, second: int) -> bool:
        """Whether two rows are one tensor in all but the Python object."""
        if first == second or not self._extents.keys() >= {first, second}:
            return first == second
        one = self._extents[first]
        other = self._extents[second]
        same_memory = one.storage._cdata == other.storage._cdata and one.begin == other.begin
        return same_memory and self._tensors[first] == self._tensors[second]

    def finish(self, weights: Sequence[m.Weight], home: Home | None = None) -> Contents:
        """A file of only these tensors. Its storages are numbered in order of first use."""
        self._regions = dict(zip(self._extents, regions(list(self._extents.values())), strict=True))
        numbers: dict[Region, int] = {}
        storages: list[m.Storage] = []
        payloads: dict[str, Blocks] = {}
        for row, region in self._regions.items():
            extent = self._extents[row]
            if region not in numbers:
                numbers[region] = len(storages)
                device = "cpu" if extent.is_on_host else str(region.device)
                device = home(extent.storage) if home else device
                storages.append(m.Storage(region.size, device))
                if device != "meta":
                    payloads[m.storage_record(numbers[region])] = region
            tensor = self._tensors[row]
            form = replace(tensor.form, storage=numbers[region], offset=region.offset(extent))
            self._tensors[row] = m.Tensor(form, tensor.parameter, tensor.requires_grad)
        manifest = m.Manifest(
            torchcask_version=__version__,
            torch_version=compat.TORCH_VERSION,
            metadata={},
            programs=(),
            weights=tuple(weights),
            tensors=tuple(self._tensors),
            storages=tuple(storages),
        )
        return Contents(manifest, payloads)

    # After `finish`: what a graph that addresses a tensor's storage would find there.

    def is_intact(self, row: int) -> bool:
        """Whether the tensor's storage is stored whole, and with its offsets unchanged."""
        form = self._tensors[row].form
        if not isinstance(form, m.View):
            return all(map(self.is_intact, form.parts))
        extent = self._extents[row]
        region = self._regions[row]
        whole = extent.storage_size
        return not whole or (region.start == extent.base and region.keeps(extent.base, whole))

    def keeps(
        self, row: int, shape: tuple[int, ...], stride: tuple[int, ...], offset: int | None
    ) -> bool:
        """Whether `tensor.as_strided(shape, stride, offset)` reads the same after loading."""
        if row not in self._extents or len(shape) != len(stride):
            return False
        extent = self._extents[row]
        region = self._regions[row]
        if offset is not None and region.start != extent.base:
            return False
        begin = extent.begin if offset is None else extent.base + offset * extent.item_size
        is_itself = (shape, stride, begin) == (extent.shape, extent.stride, extent.begin)
        return is_itself or region.keeps(begin, m.span(shape, stride) * extent.item_size)


def _encode_form(tensor: Any, add_part: Callable[[torch.Tensor], int]) -> m.Form:
    """A view's storage and offset are filled in later, once all that shares it is known."""
    dtype = encode_dtype(tensor.dtype)
    shape = tuple(tensor.shape)
    if type(tensor) is not torch.Tensor and hasattr(tensor, "__tensor_flatten__"):
        names, context = tensor.__tensor_flatten__()
        return m.Subclass(
            dtype,
            shape,
            tensor.stride(),
            cls=name_of(type(tensor)),
            names=tuple(names),
            parts=tuple(add_part(getattr(tensor, name)) for name in names),
            context=encode_context(context),
        )
    if tensor.layout != torch.strided:
        verify_sparse(tensor, UnsupportedError)
        layout: Any = encode_option(tensor.layout)
        parts = tuple(add_part(_unexpanded(part)) for part in sparse_parts(tensor))
        return m.Sparse(dtype, shape, layout, parts, tensor.is_sparse and tensor.is_coalesced())
    if tensor.is_quantized:
        return _encode_quantized(tensor, dtype, add_part)
    return m.View(dtype, shape, 0, tensor.stride(), 0, tensor.is_conj(), tensor.is_neg())


def _encode_quantized(
    tensor: torch.Tensor, dtype: str, add_part: Callable[[torch.Tensor], int]
) -> m.Quantized:
    if dtype not in QUANTIZED_INTEGERS:
        raise UnsupportedError(f"torch cannot rebuild a {dtype} tensor. Store its integers.")
    shape = tuple(tensor.shape)
    # `int_repr` would make a copy, with other strides.
    view = torch.empty(0, dtype=QUANTIZED_INTEGERS[dtype], device=tensor.device)
    view.set_(tensor.untyped_storage(), tensor.storage_offset(), shape, tensor.stride())
    integers = add_part(_unexpanded(view))
    if tensor.qscheme() == torch.per_tensor_affine:
        scale = encode_float(tensor.q_scale())
        return m.Quantized(dtype, shape, (integers,), scale=scale, zero_point=tensor.q_zero_point())
    scales = add_part(tensor.q_per_channel_scales())
    zero_points = add_part(tensor.q_per_channel_zero_points())
    return m.Quantized(dtype, shape, (integers, scales, zero_points), tensor.q_per_channel_axis())


def _unexpanded(part: torch.Tensor) -> torch.Tensor:
    return part.contiguous() if part.numel() > m.span(tuple(part.shape), part.stride()) else part


def _is_plain_parameter(cls: type) -> bool:
    """Libraries mark parameters by a subclass that overrides nothing. That mark is not kept."""
    parameter = torch.nn.Parameter
    own = {name for base in cls.__mro__ if base not in parameter.__mro__ for name in vars(base)}
    overrides = any(hasattr(parameter, name) for name in own - _PASSIVE)
    return issubclass(cls, parameter) and not overrides


def _refuse_opaque_subclass(tensor: torch.Tensor) -> None:
    cls = type(tensor)
    if torch.nn.parameter.is_lazy(tensor):
        raise UnsupportedError("it is lazy, and has no data yet. Call its module once first.")
    if not (_is_plain_parameter(cls) or hasattr(cls, "__tensor_flatten__")):
        raise UnsupportedError(
            f"its class {cls.__module__}.{cls.__qualname__} has no __tensor_flatten__, so its "
            "data is unknown. Give it one, or use a real, plain tensor."
        )


def _refuse_opaque(tensor: object) -> None:
    cls = type(tensor)
    if not isinstance(tensor, torch.Tensor):
        raise UnsupportedError(
            f"it is a {cls.__name__}, not a tensor. A native script object or other opaque state "
            "cannot be stored; keep that state in buffers."
        )
    if cls is not torch.Tensor and cls is not torch.nn.Parameter:
        _refuse_opaque_subclass(tensor)
    if tensor.is_nested or tensor.is_mkldnn:
        raise UnsupportedError("nested and mkldnn tensors cannot be stored. Make it dense.")
    if tensor._is_zerotensor() or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        raise UnsupportedError(
            "it has no memory of its own. Store a clone, made outside any torch.func transform."
        )
    if compat.has_dimension_names(tensor):
        raise UnsupportedError("the names of dimensions cannot be stored. Use its rename(None).")
