"""The bytes to store for tensors that share memory: those that one of them sees, and no others."""

import bisect
import ctypes
import math
from collections.abc import Callable, Iterator, Sequence

import torch

from torchcask.errors import UnsupportedError
from torchcask.records.interface import CHUNK
from torchcask.records.memory import allocate
from torchcask.records.ranges import joined
from torchcask.schema.arguments import ITEM_SIZES
from torchcask.schema.manifest import View, span
from torchcask.tensors.downloading import download

# The devices on which `data_ptr()` is an address. On MPS it is a handle, and on `meta` it is zero.
_ADDRESSED = ("cpu", "cuda", "xpu")
_HOST = torch.device("cpu")
# Small enough to stay in the processor's cache while it is copied, hashed and written.
_COPIED_BYTES = 2 * CHUNK


class Extent:
    """The memory that one strided tensor sees. Without addresses, each storage counts from 0."""

    __slots__ = (
        "base", "begin", "device", "is_contiguous", "is_on_host", "item_size", "label", "shape",
        "size", "storage", "storage_size", "stride",
    )  # fmt: skip

    def __init__(self, tensor: torch.Tensor, view: View, label: object) -> None:
        self.label = label  # what messages call the tensor
        self.storage = tensor.untyped_storage()
        self.storage_size = self.storage.nbytes()
        self.is_on_host = tensor.is_cpu
        self.device = _HOST if self.is_on_host else tensor.device
        self.is_contiguous = tensor.is_contiguous()
        self.shape = view.shape
        self.stride = view.stride
        self.item_size = ITEM_SIZES[view.dtype]
        count = math.prod(self.shape) if self.is_contiguous else span(self.shape, self.stride)
        self.size = count * self.item_size
        offset = int(tensor.storage_offset()) * self.item_size
        if self.size and offset + self.size > self.storage_size:
            raise UnsupportedError(
                f"its storage was freed or shrunk, to {self.storage_size:,} of the "
                f"{offset + self.size:,} bytes that it needs. Restore or gather it before saving."
            )
        device_type = "cpu" if self.is_on_host else self.device.type  # The first is quicker.
        self.base = self.storage.data_ptr() if device_type in _ADDRESSED else 0
        self.begin = self.base + offset

    def is_gapless(self) -> bool:
        reach = 1
        for step, size in sorted(zip(self.stride, self.shape, strict=True)):
            if size > 1 and step > reach:
                return False
            reach += (size - 1) * step
        return True

    def over(self, flat: torch.Tensor, offset: int) -> torch.Tensor:
        """This extent's bytes in a tensor of bytes, each once where a dimension is expanded."""
        shape = [size if step else 1 for size, step in zip(self.shape, self.stride, strict=True)]
        stride = [step * self.item_size for step in self.stride]
        return flat.as_strided([*shape, self.item_size], [*stride, 1], offset)

    def whole_storage(self) -> torch.Tensor:
        """As a tensor of bytes."""
        return torch.empty(0, dtype=torch.uint8, device=self.device).set_(self.storage)


def host_bytes(storage: torch.UntypedStorage) -> memoryview:
    """A storage on the CPU, for as long as that lives."""
    return memoryview((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr() or 1))


class Region:
    """What becomes one stored storage: from the first byte that is seen to the last.

    Attributes:
        storage: That of its first tensor.
        run: Its offsets in `storage`, if it is stored as it lies there.
    """

    def __init__(self, extents: Sequence[Extent]) -> None:
        self._extents = [extent for extent in extents if extent.size]
        first = (self._extents or extents)[0]
        self.device = first.device
        self.storage = first.storage
        self.start = 0
        self.size = 0
        self.run: range | None = None
        self._runs: list[range] = []  # the addresses that are seen without a gap, in order
        if len(self._extents) == 1 and first.is_contiguous:  # Nearly all are such.
            self.start = first.begin
            self.size = first.size
            self._runs = [range(first.begin, first.begin + first.size)]
            self.run = range(first.begin - first.base, first.begin - first.base + first.size)
        elif self._extents:
            self._span_extents()
        self._is_on_host = first.is_on_host

    @property
    def host_address(self) -> int | None:
        """Where its `run` starts, if it has one on the CPU."""
        return self.storage.data_ptr() + self.run.start if self.run and self._is_on_host else None

    def _span_extents(self) -> None:
        lowest = min(extent.begin for extent in self._extents)
        widest = max(self._extents, key=lambda extent: extent.item_size)
        self.start = lowest - (lowest - widest.begin) % widest.item_size
        self.size = max(extent.begin + extent.size for extent in self._extents) - self.start
        for extent in sorted(self._extents, key=lambda extent: extent.begin):
            if (extent.begin - self.start) % extent.item_size:
                raise UnsupportedError(
                    f"{extent.label} shares memory with another at an offset that is no whole "
                    "number of elements. Clone one of them."
                )
        gapless = filter(Extent.is_gapless, self._extents)
        self._runs = joined(range(extent.begin, extent.begin + extent.size) for extent in gapless)
        offset = self.start - self._extents[0].base
        is_inside = 0 <= offset <= self.storage.nbytes() - self.size
        if is_inside and self.keeps(self.start, self.size):
            self.run = range(offset, offset + self.size)

    def offset(self, extent: Extent) -> int:
        """In the extent's elements."""
        return (extent.begin - self.start) // extent.item_size if extent.size else 0

    def keeps(self, begin: int, size: int) -> bool:
        """Whether all of these bytes are stored as they are."""
        after = bisect.bisect_right(self._runs, begin, key=lambda run: run.start)
        return not size or (after > 0 and begin + size <= self._runs[after - 1].stop)

    def __call__(self) -> Iterator[memoryview]:
        """Its bytes in blocks, each valid until the next is asked for."""
        if self.host_address is not None:
            yield from _copied_blocks(self.host_address, self.size)
        elif self.size:
            yield from download(self.as_bytes())

    def as_bytes(self) -> torch.Tensor:
        """A view of its bytes; or, where it has gaps, a copy on the host."""
        if self.run is None:
            return self.gathered(Extent.whole_storage)
        return self._extents[0].whole_storage()[self.run.start : self.run.stop]

    def gathered(self, storage_of: Callable[[Extent], torch.Tensor]) -> torch.Tensor:
        """A copy of its bytes on the host, with zeros where no tensor sees one."""
        data = torch.frombuffer(allocate(self.size), dtype=torch.uint8)
        for extent in self._extents:
            seen = extent.over(storage_of(extent), extent.begin - extent.base)
            extent.over(data, extent.begin - self.start).copy_(seen)
        return data


def _copied_blocks(address: int, size: int) -> Iterator[memoryview]:
    # A training thread may be changing the weights. The writer hashes a block and then writes it,
    # so it gets a copy.
    copy = memoryview(bytearray(min(size, _COPIED_BYTES)))
    target = ctypes.addressof(ctypes.c_char.from_buffer(copy))
    for start in range(0, size, _COPIED_BYTES):
        count = min(size - start, _COPIED_BYTES)
        ctypes.memmove(target, address + start, count)
        yield copy[:count]


def regions(extents: Sequence[Extent]) -> list[Region]:
    """Each extent's region."""
    found: dict[int, Region] = {}
    for group in _sharing_memory(extents):
        region = Region([extents[index] for index in sorted(group)])
        for index in group:
            found[index] = region
    return [found[index] for index in range(len(extents))]


def _sharing_memory(extents: Sequence[Extent]) -> list[list[int]]:
    """Groups of their indices. Two storages can hold the same memory, as NumPy's views do."""
    by_storage: dict[int, list[int]] = {}
    for index, extent in enumerate(extents):
        by_storage.setdefault(extent.storage._cdata, []).append(index)

    groups: list[list[int]] = []
    by_device: dict[torch.device, list[list[int]]] = {}
    for group in by_storage.values():
        first = extents[group[0]]
        if first.base and first.storage_size:
            by_device.setdefault(first.device, []).append(group)
        else:
            groups.append(group)
    for on_device in by_device.values():
        end = 0  # of the last group
        for group in sorted(on_device, key=lambda group: extents[group[0]].base):
            first = extents[group[0]]
            if first.base < end:
                groups[-1] += group
            else:
                groups.append(group)
            end = max(end, first.base + first.storage_size)
    return groups
