"""Copies of a file's payloads, for a save that goes on while the originals change."""

import ctypes
import functools
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from msgspec import Struct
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
# On AMD's processors, glibc copies more slowly if it is given more than their second cache holds.
_STEP = 512 << 10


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


class _Move(Struct, gc=False):
    """Bytes of the caller's, on the host."""

    address: int
    kept: range  # their offsets in the snapshot


class Snapshot:
    """Takes the copy, into slabs that count as one run of bytes. `release` hands them on.

    Attributes:
        contents: The same contents, whose payloads no longer read the caller's memory or files.
        size: The bytes that it holds.
    """

    def __init__(self, contents: Contents) -> None:
        extents = {}
        self.size = 0
        for name, size in contents.manifest.payload_sizes().items():
            extents[name] = range(self.size, self.size + size)
            self.size += size + -size % ALIGNMENT
        devices = {each.device for each in contents.payloads.values() if isinstance(each, Region)}
        self._is_pinned = any(map(can_pin, devices))
        self._slabs = [self._free_slab() for _ in range(0, self.size, _SLAB)]
        try:
            self._fill(contents.payloads, extents)
        finally:
            for device in devices:
                wait_for_device(device)
        payloads = {name: functools.partial(self._blocks, kept) for name, kept in extents.items()}
        self.contents = replace(contents, payloads=payloads)

    def release(self) -> None:
        _idle[self._is_pinned].extend(reversed(self._slabs))
        self._slabs = []
        del self.contents

    def _free_slab(self) -> _Slab:
        try:
            return _idle[self._is_pinned].pop()
        except IndexError:
            return _Slab(self._is_pinned)

    def _places(self, kept: range) -> Iterator[_Place]:
        position = kept.start
        while position < kept.stop:
            number, offset = divmod(position, _SLAB)
            size = min(kept.stop - position, _SLAB - offset, BLOCK)
            yield _Place(position - kept.start, size, self._slabs[number], offset)
            position += size

    def _blocks(self, kept: range) -> Iterator[memoryview]:
        return (place.memory for place in self._places(kept))

    def _fill(self, payloads: Mapping[str, Blocks], extents: Mapping[str, range]) -> None:
        moves = []
        for name, kept in extents.items():
            payload = payloads[name]
            if not isinstance(payload, Region):
                _copy_blocks(payload, self._blocks(kept))
            elif (address := payload.host_address) is not None:
                for start in range(0, len(kept), BLOCK):
                    moves.append(_Move(address + start, kept[start : start + BLOCK]))
            elif kept:
                _copy_tensor(payload.as_bytes(), self._places(kept))
        batches = in_batches(moves, lambda move: len(move.kept), BLOCK)
        run_all([functools.partial(self._move_all, batch) for batch in batches])

    def _move_all(self, moves: list[_Move]) -> None:
        for move in moves:
            for start, size, slab, offset in self._places(move.kept):
                target = slab.address + offset
                source = move.address + start
                for done in range(0, size, _STEP):
                    ctypes.memmove(target + done, source + done, min(size - done, _STEP))


def _copy_tensor(data: torch.Tensor, places: Iterable[_Place]) -> None:
    for start, size, slab, offset in places:
        target = slab.tensor[offset : offset + size]
        target.copy_(data[start : start + size], non_blocking=can_pin(data.device))


def _copy_blocks(payload: Blocks, targets: Iterator[memoryview]) -> None:
    target = memoryview(b"")
    for block in payload():
        rest = memoryview(block)
        # A file that has grown gives more than its size, and then raises.
        while rest and (target := target or next(targets, target)):
            count = min(len(rest), len(target))
            target[:count] = rest[:count]
            target = target[count:]
            rest = rest[count:]
