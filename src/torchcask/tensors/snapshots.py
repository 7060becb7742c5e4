"""Copies of a file's payloads, for a save that goes on while the originals change."""

import ctypes
import functools
import os
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import torch
from msgspec.structs import replace

from torchcask.records import platform
from torchcask.records.crew import run_all
from torchcask.records.interface import ALIGNMENT, BLOCK
from torchcask.records.memory import allocate
from torchcask.records.ranges import in_batches
from torchcask.schema.contents import Blocks, Contents
from torchcask.tensors.downloading import can_pin, wait_for_device
from torchcask.tensors.regions import Region, host_bytes

# Snapshots are made of slabs of one size, so that any later one can use them. This is a power of
# two, as torch rounds pinned memory up to one.
_SLAB = 32 << 20


class _Slab:
    def __init__(self, is_pinned: bool) -> None:
        if is_pinned:
            with torch.inference_mode(False):
                self.tensor = torch.empty(_SLAB, dtype=torch.uint8, device="cpu", pin_memory=True)
            self.memory = host_bytes(self.tensor.untyped_storage()).cast("B")
        else:
            self.memory = allocate(_SLAB)
            platform.ask_for_huge_pages(self.memory, 0, _SLAB)
            # After a DataLoader's fork, the next snapshot would otherwise copy every page twice.
            platform.keep_from_children(self.memory)
            with torch.inference_mode(False):
                self.tensor = torch.frombuffer(self.memory, dtype=torch.uint8)
        self.address = self.tensor.data_ptr()


# The slabs that no snapshot is using, by whether they are pinned.
_idle: dict[bool, deque[_Slab]] = {False: deque(), True: deque()}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _idle.update({True: deque()}))


class _Place(NamedTuple):
    """Where some bytes of a payload are kept."""

    start: int  # in the payload
    size: int
    slab: _Slab
    offset: int  # in the slab

    @property
    def memory(self) -> memoryview:
        return self.slab.memory[self.offset : self.offset + self.size]


class _Move(NamedTuple):
    """The arguments of `memmove`."""

    target: int
    source: int
    size: int


class Snapshot:
    """Takes the copy. Its memory goes to the next snapshot at `release`.

    Attributes:
        contents: The same contents, whose payloads no longer read the caller's memory or files.
        size: The bytes that it holds.
    """

    def __init__(self, contents: Contents) -> None:
        sizes = contents.manifest.payload_sizes()
        regions = [each for each in contents.payloads.values() if isinstance(each, Region)]
        devices = {region.device for region in regions}
        self.size = sum(sizes.values())
        self._is_pinned = any(map(can_pin, devices))
        self._slabs: list[_Slab] = []
        self._used = _SLAB  # of the last slab
        self._moves: list[_Move] = []
        payloads: dict[str, Blocks] = {}
        try:
            for name, size in sizes.items():
                places = self._reserve(size)
                self._copy(contents.payloads[name], places)
                payloads[name] = functools.partial(_blocks, places)
            batches = in_batches(self._moves, lambda move: move.size, BLOCK)
            run_all([functools.partial(_move_all, batch) for batch in batches])
        except BaseException:
            self.release()
            raise
        finally:
            for device in devices:
                wait_for_device(device)
        self.contents = replace(contents, payloads=payloads)

    def release(self) -> None:
        _idle[self._is_pinned].extend(reversed(self._slabs))
        self._slabs = []

    def _reserve(self, size: int) -> list[_Place]:
        places = []
        start = 0
        while start < size:
            if self._used == _SLAB:
                self._slabs.append(self._free_slab())
                self._used = 0
            count = min(size - start, _SLAB - self._used, BLOCK)
            places.append(_Place(start, count, self._slabs[-1], self._used))
            self._used += count + -count % ALIGNMENT
            start += count
        return places

    def _free_slab(self) -> _Slab:
        try:
            return _idle[self._is_pinned].pop()
        except IndexError:
            return _Slab(self._is_pinned)

    def _copy(self, payload: Blocks, places: list[_Place]) -> None:
        """Copies from the host's tensors are only noted, to be made on threads."""
        if not isinstance(payload, Region):
            _copy_blocks(payload, places)
        elif (address := payload.host_address) is not None:
            for start, size, slab, offset in places:
                self._moves.append(_Move(slab.address + offset, address + start, size))
        elif places:
            data = payload.as_bytes()
            for start, size, slab, offset in places:
                target = slab.tensor[offset : offset + size]
                target.copy_(data[start : start + size], non_blocking=can_pin(data.device))


def _copy_blocks(payload: Blocks, places: list[_Place]) -> None:
    targets = (place.memory for place in places)
    target = memoryview(b"")
    for block in payload():
        rest = memoryview(block)
        # A file that has grown gives more than its size, and then raises.
        while rest and (target := target or next(targets, target)):
            count = min(len(rest), len(target))
            target[:count] = rest[:count]
            target = target[count:]
            rest = rest[count:]


def _move_all(moves: list[_Move]) -> None:
    for move in moves:
        ctypes.memmove(*move)


def _blocks(places: list[_Place]) -> Iterator[memoryview]:
    return (place.memory for place in places)
