"""The bytes to store for tensors that share memory: those that one of them sees, and no others."""

import bisect
import ctypes
from collections.abc import Iterator, Sequence

import torch

from torchcask.errors import UnsupportedError
from torchcask.records.interface import BLOCK, CHUNK
from torchcask.records.memory import allocate
from torchcask.schema.manifest import span

# Where `data_ptr()` is an address. On MPS it is a handle, and on `meta` it is nothing.
_ADDRESSED = ("cpu", "cuda", "xpu")
# Small enough to stay in the processor's cache while it is copied, hashed and written.
_SNAPSHOT = 2 * CHUNK


class Extent:
    """The memory that one strided tensor sees. Without addresses, each storage counts from 0."""

    def __init__(self, tensor: torch.Tensor, name: str) -> None:
        self.name, self.storage, self.device = name, tensor.untyped_storage(), tensor.device
        self.shape, self.stride = tuple(tensor.shape), tensor.stride()
        self.item = tensor.element_size()
        offset = int(tensor.storage_offset()) * self.item
        self.size = span(self.shape, self.stride) * self.item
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
        stride = [step * self.item for step in self.stride]
        return flat.as_strided([*shape, self.item], [*stride, 1], offset)


def host_bytes(storage: torch.UntypedStorage) -> memoryview:
    """A storage on the CPU, for as long as that lives."""
    return memoryview((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr() or 1))


def _flat(extent: Extent) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=extent.device).set_(extent.storage)


class Region:
    """What becomes one stored storage: from the first byte that is seen to the last."""

    def __init__(self, extents: Sequence[Extent]) -> None:
        self.device = extents[0].device
        self._extents = [extent for extent in extents if extent.size]
        self.start = self.size = 0
        if self._extents:
            first = min(extent.begin for extent in self._extents)
            widest = max(self._extents, key=lambda extent: extent.item)
            self.start = first - (first - widest.begin) % widest.item
            self.size = max(extent.begin + extent.size for extent in self._extents) - self.start
        self._runs: list[list[int]] = []  # the addresses that are seen without a gap
        for extent in sorted(self._extents, key=lambda extent: extent.begin):
            if (extent.begin - self.start) % extent.item:
                raise UnsupportedError(
                    f"weight {extent.name!r} shares memory with another at an offset that is no "
                    "whole number of elements. Clone one of them."
                )
            if extent.is_gapless():
                if not self._runs or self._runs[-1][1] < extent.begin:
                    self._runs.append([extent.begin, extent.begin])
                self._runs[-1][1] = max(self._runs[-1][1], extent.begin + extent.size)

    def offset(self, extent: Extent) -> int:
        return (extent.begin - self.start) // extent.item if extent.size else 0

    def keeps(self, begin: int, size: int) -> bool:
        """Whether all of these bytes are stored as they are."""
        after = bisect.bisect_right(self._runs, begin, key=lambda run: run[0])
        return not size or (after > 0 and begin + size <= self._runs[after - 1][1])

    def blocks(self) -> Iterator[memoryview]:
        if not self.size:
            return
        first = self._extents[0]
        inside = first.base <= self.start <= first.base + first.storage.nbytes() - self.size
        if inside and self.keeps(self.start, self.size):
            data = _flat(first)[self.start - first.base :][: self.size]
        else:
            data = torch.frombuffer(allocate(self.size), dtype=torch.uint8)
            for extent in self._extents:
                seen = extent.over(_flat(extent), extent.begin - extent.base)
                extent.over(data, extent.begin - self.start).copy_(seen)
        # A training thread may be changing the weights. The writer hashes a block and then writes
        # it, so it gets a copy.
        snapshot = ctypes.create_string_buffer(min(self.size, _SNAPSHOT))
        for start in range(0, self.size, BLOCK):
            block = data[start : start + BLOCK].cpu()
            for at in range(0, len(block), _SNAPSHOT):
                count = min(len(block) - at, _SNAPSHOT)
                ctypes.memmove(snapshot, block.data_ptr() + at, count)
                yield memoryview(snapshot).cast("B")[:count]


def regions(extents: Sequence[Extent]) -> list[Region]:
    """Each extent's region. Two storage objects can hold the same memory, as NumPy's views do."""
    groups: dict[int, list[int]] = {}
    for index, extent in enumerate(extents):
        groups.setdefault(extent.storage._cdata, []).append(index)
    merged: list[list[int]] = []
    apart: list[list[int]] = []
    device, end = None, 0
    for group in sorted(
        groups.values(), key=lambda g: (str(extents[g[0]].device), extents[g[0]].base)
    ):
        first = extents[group[0]]
        size = first.storage.nbytes() if first.base else 0
        if first.device == device and size and first.base < end:
            merged[-1] += group
            end = max(end, first.base + size)
        elif size:
            merged.append(group)
            device, end = first.device, first.base + size
        else:
            apart.append(group)
    found: dict[int, Region] = {}
    for group in (*merged, *apart):
        found |= dict.fromkeys(group, Region([extents[index] for index in sorted(group)]))
    return [found[index] for index in range(len(extents))]


def addresses_storage(operator: str) -> bool:
    """Whether the operator can see more of a storage than the tensor that it is given does."""
    name = operator.partition("::")[2].partition(".")[0]
    return name.startswith(("as_strided", "_reshape_alias", "resize")) or name in (
        "set", "set_", "storage_offset", "sym_storage_offset", "slice_inverse",
    )  # fmt: skip
