"""Fills memory that torch has allocated, as on a GPU. The host holds one block for each thread."""

import contextlib
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torchcask.archive.storages import Span, Storages
from torchcask.records.crew import run_all
from torchcask.records.interface import BLOCK
from torchcask.tensors.regions import host_bytes


def stream_to(storages: Storages, targets: Mapping[int, torch.Tensor]) -> None:
    """`targets` has a tensor of bytes for each storage."""
    staging = threading.local()
    devices = {target.device for target in targets.values()}
    on_stream = {device: _callers_stream(device) for device in devices}

    def copy(storage: int, starts: Sequence[int]) -> None:
        target = targets[storage]
        if not hasattr(staging, "block"):
            pinned = target.device.type in ("cuda", "xpu")
            staging.block = torch.empty(BLOCK, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        memory = host_bytes(staging.block.untyped_storage()).cast("B")
        for start in starts:
            size = min(len(target) - start, BLOCK)
            storages.fill([Span(storage, start, memory[:size])])
            # This copy blocks, so that the staging block is free again. Other threads read on.
            with torch.inference_mode(target.is_inference()), on_stream[target.device]():
                target[start : start + size].copy_(staging.block[:size])

    tasks = []
    for storage, target in targets.items():
        starts = range(0, len(target), BLOCK)
        if storages.is_seekable(storage):
            tasks += [functools.partial(copy, storage, [start]) for start in starts]
        else:
            tasks.append(functools.partial(copy, storage, starts))
    run_all(tasks, storages.concurrency)


def _callers_stream(device: torch.device) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """What puts another thread on this thread's stream.

    The allocator gives out memory that work queued on this stream may still be using.
    """
    backend: Any = getattr(torch, device.type, None)
    if not hasattr(backend, "stream"):  # MPS has only one.
        return contextlib.nullcontext
    return functools.partial(backend.stream, backend.current_stream(device))
