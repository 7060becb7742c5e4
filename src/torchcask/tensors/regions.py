"""The bytes to store for tensors that share memory: those that one of them sees, and no others."""

import bisect
import ctypes
from collections.abc import Iterator, Sequence

import torch

from torchcask.errors import UnsupportedError
from torchcask.records.interface import BLOCK, CHUNK
from torchcask.records.memory import allocate
from torchcask.records.ranges import joined
from torchcask.schema.manifest import span

# The devices on which `data_ptr()` is an address. On MPS it is a handle, and on `meta` it is zero.
_ADDRESSED = ("cpu", "cuda", "xpu")
# Small enough to stay in the processor's cache while it is copied, hashed and written.
_SNAPSHOT = 2 * CHUNK


class Extent:
    """The memory that one strided tensor sees. Without addresses, each storage counts from 0."""

    def __init__(self, tensor: torch.Tensor, label: str) -> None:
        self.label = label  # what messages call the tensor
        self.storage = tensor.untyped_storage()
        self.device = tensor.device
        self.shape = tuple(tensor.shape)
        self.stride = tensor.stride()
        self.item_size = tensor.element_size()
        self.size = span(self.shape, self.stride) * self.item_size
        offset = int(tensor.storage_offset()) * self.item_size
        if self.size and offset + self.size > self.storage.nbytes():
            raise UnsupportedError(
                f"its storage was freed or shrunk, to {self.storage.nbytes():,} of the "
                f"{offset + self.size:,} bytes that it needs. Restore or gather it before saving."
            )
        self.base = self.storage.data_ptr() if self.device.type in _ADDRESSED else 0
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
    """What becomes one stored storage: from the first byte that is seen to the last."""

    def __init__(self, extents: Sequence[Extent]) -> None:
        self.device = extents[0].device
        self._extents = [extent for extent in extents if extent.size]
        self.start = 0
        self.size = 0
        if self._extents:
            first = min(extent.begin for extent in self._extents)
            widest = max(self._extents, key=lambda extent: extent.item_size)
            self.start = first - (first - widest.begin) % widest.item_size
            self.size = max(extent.begin + extent.size for extent in self._extents) - self.start
        for extent in sorted(self._extents, key=lambda extent: extent.begin):
            if (extent.begin - self.start) % extent.item_size:
                raise UnsupportedError(
                    f"{extent.label} shares memory with another at an offset that is no whole "
                    "number of elements. Clone one of them."
                )
        gapless = filter(Extent.is_gapless, self._extents)
        # The addresses that are seen without a gap, in order.
        self._runs = joined(range(extent.begin, extent.begin + extent.size) for extent in gapless)

    def offset(self, extent: Extent) -> int:
        """In the extent's elements."""
        return (extent.begin - self.start) // extent.item_size if extent.size else 0

    def keeps(self, begin: int, size: int) -> bool:
        """Whether all of these bytes are stored as they are."""
        after = bisect.bisect_right(self._runs, begin, key=lambda run: run.start)
        return not size or (after > 0 and begin + size <= self._runs[after - 1].stop)

    def blocks(self) -> Iterator[memoryview]:
        if not self.size:
            return
        # A training thread may be changing the weights. The writer hashes a block and then writes
        # it, so it gets a copy.
        snapshot = memoryview(bytearray(min(self.size, _SNAPSHOT)))
        target = ctypes.addressof(ctypes.c_char.from_buffer(snapshot))
        for block in self._host_blocks():
            for address in block[::_SNAPSHOT]:
                count = min(block.stop - address, _SNAPSHOT)
                ctypes.memmove(target, address, count)
                yield snapshot[:count]

    def _host_blocks(self) -> Iterator[range]:
        """The addresses of its bytes on the host, each valid until the next is asked for."""
        first = self._extents[0]
        offset = self.start - first.base
        is_inside = 0 <= offset <= first.storage.nbytes() - self.size
        if not (is_inside and self.keeps(self.start, self.size)):
            data = self._gathered()
        elif self.device.type == "cpu":
            address = first.storage.data_ptr() + offset
            yield range(address, address + self.size)
            return
        else:
            data = first.whole_storage()[offset : offset + self.size]
        for start in range(0, self.size, BLOCK):
            block = data[start : start + BLOCK].cpu()
            yield range(block.data_ptr(), block.data_ptr() + len(block))

    def _gathered(self) -> torch.Tensor:
        """A copy of its bytes on the host, with zeros where no tensor sees one."""
        data = torch.frombuffer(allocate(self.size), dtype=torch.uint8)
        for extent in self._extents:
            seen = extent.over(extent.whole_storage(), extent.begin - extent.base)
            extent.over(data, extent.begin - self.start).copy_(seen)
        return data


def regions(extents: Sequence[Extent]) -> list[Region]:
    """Each extent's region."""
    found: dict[int, Region] = {}
    for group in _sharing_memory(extents):
        region = Region([extents[index] for index in sorted(group)])
        found.update(dict.fromkeys(group, region))
    return [found[index] for index in range(len(extents))]


def _sharing_memory(extents: Sequence[Extent]) -> list[list[int]]:
    """Groups of their indices. Two storages can hold the same memory, as NumPy's views do."""
    by_storage: dict[int, list[int]] = {}
    for index, extent in enumerate(extents):
        by_storage.setdefault(extent.storage._cdata, []).append(index)

    def address(group: list[int]) -> tuple[str, int]:
        return str(extents[group[0]].device), extents[group[0]].base

    merged: list[list[int]] = []
    without_address: list[list[int]] = []
    device = None  # of the last merged group
    end = 0
    for group in sorted(by_storage.values(), key=address):
        first = extents[group[0]]
        size = first.storage.nbytes() if first.base else 0
        if not size:
            without_address.append(group)
        elif first.device == device and first.base < end:
            merged[-1] += group
            end = max(end, first.base + size)
        else:
            merged.append(group)
            device = first.device
            end = first.base + size
    return merged + without_address
