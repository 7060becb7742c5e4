"""Fills memory that torch has allocated, as on a GPU. The host holds one block for each thread."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from torchcask.archive.storages import Span, Storages
from torchcask.records.crew import run_all
from torchcask.records.interface import BLOCK
from torchcask.records.platform import usable_cores
from torchcask.tensors.downloading import can_pin
from torchcask.tensors.regions import host_bytes

# From this many bytes on, a load repays the time to pin more memory and start more threads.
_LARGE_LOAD = 1 << 30


class _Staging(NamedTuple):
    """The host memory that a load goes through."""

    block_size: int  # a multiple of CHUNK
    threads: int | None  # None means one for each core


class _Part(NamedTuple):
    """Bytes of one storage, and where they lie in a staging block."""

    storage: int
    start: int  # in the storage
    size: int
    offset: int  # in the block


def stream_to(storages: Storages, targets: Mapping[int, torch.Tensor]) -> None:
    """`targets` has a tensor of bytes for each storage."""
    staging = _choose_staging(storages, targets)
    sizes_by_device: dict[torch.device, dict[int, int]] = {}
    for storage, target in targets.items():
        sizes_by_device.setdefault(target.device, {})[storage] = target.numel()
    for device, sizes in sizes_by_device.items():
        copier = _Copier(storages, targets, device, staging.block_size)
        groups = _tasks(storages, sizes, staging.block_size)
        run_all([functools.partial(copier.copy, blocks) for blocks in groups], staging.threads)


def _choose_staging(storages: Storages, targets: Mapping[int, torch.Tensor]) -> _Staging:
    if storages.concurrency or not all(map(storages.is_seekable, targets)):
        # Requests or decompression bound this load, and not the copies.
        return _Staging(BLOCK, storages.concurrency)
    # More threads than these are slower: they wait for the GIL after each chunk and each copy.
    if sum(target.numel() for target in targets.values()) < _LARGE_LOAD:
        return _Staging(2 << 20, min(usable_cores(), 4))
    return _Staging(4 << 20, min(usable_cores(), 8))


def _tasks(
    storages: Storages, sizes: Mapping[int, int], block_size: int
) -> list[list[list[_Part]]]:
    """The blocks, in groups that one thread must read in order."""
    tasks: list[list[list[_Part]]] = []
    for block in _blocks(sizes, block_size):
        first = block[0]
        if first.start and not storages.is_seekable(first.storage):
            tasks[-1].append(block)
        else:
            tasks.append([block])
    return tasks


def _blocks(sizes: Mapping[int, int], block_size: int) -> Iterator[list[_Part]]:
    """Cuts up the large storages, and gathers the small ones so that one read fetches many."""
    block: list[_Part] = []
    used = 0
    for storage, total in sizes.items():
        for start in range(0, total, block_size):
            size = min(total - start, block_size)
            if used + size > block_size:
                yield block
                block = []
                used = 0
            block.append(_Part(storage, start, size, used))
            used += size
    if block:
        yield block


class _Copier:
    """Reads blocks and copies them to one device. Each thread that uses it gets its own memory."""

    def __init__(
        self,
        storages: Storages,
        targets: Mapping[int, torch.Tensor],
        device: torch.device,
        block_size: int,
    ) -> None:
        self._storages = storages
        self._targets = targets
        self._block_size = block_size
        self._is_pinned = can_pin(device)
        self._is_inference = any(target.is_inference() for target in targets.values())
        self._on_stream = _callers_stream(device)
        self._local = threading.local()

    def copy(self, blocks: Iterable[list[_Part]]) -> None:
        if not hasattr(self._local, "host"):
            self._local.host = torch.empty(
                self._block_size, dtype=torch.uint8, device="cpu", pin_memory=self._is_pinned
            )
        with torch.inference_mode(self._is_inference), self._on_stream():
            for block in blocks:
                self._copy_through(self._local.host, block)

    def _copy_through(self, host: torch.Tensor, block: list[_Part]) -> None:
        memory = host_bytes(host.untyped_storage()).cast("B")
        self._storages.fill(
            Span(storage, start, memory[offset : offset + size])
            for storage, start, size, offset in block
        )
        for part in block:
            target = self._targets[part.storage][part.start : part.start + part.size]
            # The last copy waits for the stream, so that the host's memory is free again.
            is_queued = self._is_pinned and part is not block[-1]
            target.copy_(host[part.offset : part.offset + part.size], non_blocking=is_queued)


def _callers_stream(device: torch.device) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """What puts another thread on this thread's stream.

    The allocator gives out memory that work queued on this stream may still be using.
    """
    backend: Any = getattr(torch, device.type, None)
    if not hasattr(backend, "stream"):  # MPS has only one.
        return contextlib.nullcontext
    return functools.partial(backend.stream, backend.current_stream(device))
