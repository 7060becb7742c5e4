"""Brings bytes from a device to the host, through pinned memory where there is such."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from torchcask.records.interface import BLOCK


def can_pin(device: torch.device) -> bool:
    """Whether the device copies to and from pinned memory while the host goes on."""
    return device.type in ("cuda", "xpu")


def _mark(device: torch.device) -> Any:
    """An event after all that this thread has queued on the device, if copies are queued there."""
    if not can_pin(device):
        return None
    return getattr(torch, device.type).current_stream(device).record_event()


def wait_for_device(device: torch.device) -> None:
    """Returns once the copies that this thread has queued on the device are made."""
    _wait(_mark(device))


def _wait(event: Any) -> None:
    if event is not None:
        event.synchronize()


class _Copy(NamedTuple):
    host: torch.Tensor
    event: Any


def download(data: torch.Tensor) -> Iterator[memoryview]:
    """A flat tensor of bytes in blocks, each valid until the next is asked for.

    The device copies the next block while the caller has this one, on the caller's stream.
    """
    is_pinned = can_pin(data.device)
    starts = range(0, len(data), BLOCK)
    # torch keeps pinned memory that is freed, so only the first tensors pay for pinning it.
    hosts = [
        torch.empty(min(len(data), BLOCK), dtype=torch.uint8, device="cpu", pin_memory=is_pinned)
        for _ in starts[:2]
    ]

    def begin(number: int) -> _Copy:
        block = data[starts[number] : starts[number] + BLOCK]
        host = hosts[number % 2][: len(block)].copy_(block, non_blocking=is_pinned)
        return _Copy(host, _mark(data.device))

    following = begin(0)
    for number in range(1, len(starts) + 1):
        current = following
        if number < len(starts):
            following = begin(number)
        _wait(current.event)
        yield current.host.numpy().data
