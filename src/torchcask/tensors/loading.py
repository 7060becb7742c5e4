"""Brings a file's tensors to their devices."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from torchcask.archive.reading import Archive
from torchcask.errors import AccessError, UnsupportedError, UsageError
from torchcask.records.bulk import BulkRead
from torchcask.records.crew import run_all
from torchcask.records.interface import BLOCK, Piece, Reader
from torchcask.schema.manifest import Manifest, View, storage_record, with_parts
from torchcask.schema.program import Operator
from torchcask.tensors.decoding import build_tensors, check_classes

DeviceLike = torch.device | str | int | None


def chosen_device(device: DeviceLike) -> str | None:
    """The caller's device, with the index that torch will give it."""
    if device is None or device in ("cpu", "meta"):
        return device and str(device)
    try:
        return str(torch.empty(0, device=device).device)
    except Exception as error:  # torch raises five kinds, by how the device is missing
        raise UsageError(
            f"the device {device!r} cannot be used ({error}). Choose another."
        ) from None


def require_device(name: str) -> None:
    """Checks that a device that the file names is here."""
    try:
        chosen_device(name)
    except UsageError:
        raise UnsupportedError(
            f"it was saved on the device {name!r}, which this machine does not have. Load it with "
            'device="cpu", or with another device.'
        ) from None


class Placement(NamedTuple):
    """Where a load puts the tensors. Without a device, each goes where it was."""

    device: str | None  # of the parameters and buffers
    changes: Mapping[str, str] | None = None  # of the graph's devices, which its constants follow

    def targets(self, manifest: Manifest, storages: Iterable[int]) -> dict[int, str]:
        homes = {index: manifest.storages[index].device for index in sorted(storages)}
        if self.device is None:
            return homes
        targets = {index: home if home == "meta" else self.device for index, home in homes.items()}
        if self.changes is not None and "cpu" not in self.changes and self.device != "cpu":
            state = (w for w in manifest.weights if not w.is_constant)
            moving = {view.storage for weight in state for view in manifest.views(weight.tensor)}
            targets |= {i: "cpu" for i, home in homes.items() if home == "cpu" and i not in moving}
        return targets


@contextlib.contextmanager
def loading_tensors(
    archive: Archive,
    rows: Iterable[int],
    placement: Placement,
    mmap: bool = False,
    operators: Iterable[Operator] = (),
) -> Iterator[dict[int, torch.Tensor]]:
    """Tensors by row. Threads fill them during the block; after it they are whole and checked.

    Inside the block only plain tensors are there, and their data must not be read. `operators` are
    those that will run on them.
    """
    manifest, reader = archive.manifest, archive.reader
    rows = with_parts(manifest, rows)
    check_classes(manifest, rows)
    views = {row: form for row in rows if isinstance(form := manifest.tensors[row].form, View)}
    targets = placement.targets(manifest, {view.storage for view in views.values()})
    for target in set(targets.values()):
        require_device(target)
    resized = set()  # torch can resize only the storages that it has allocated
    if any(_may_resize(operator.name) for operator in operators):
        resized = {v.storage for row, v in views.items() if not manifest.tensors[row].parameter}
    on_host = {
        storage_record(i): i for i, to in targets.items() if to == "cpu" and i not in resized
    }
    bulk = BulkRead(reader, on_host, mmap)
    with bulk.crew:
        storages = {on_host[name]: storage_of(buffer) for name, buffer in bulk.buffers.items()}
        elsewhere = {
            index: _allocate(manifest.storages[index].size, target)
            for index, target in targets.items()
            if storage_record(index) not in on_host
        }
        if streamed := {storage_record(i): t for i, t in elsewhere.items() if not t.is_meta}:
            stream_to(reader, streamed)
        storages |= {index: tensor.untyped_storage() for index, tensor in elsewhere.items()}
        built: dict[int, torch.Tensor] = {}
        build_tensors(manifest, views, storages, built)
        yield built
    build_tensors(manifest, [row for row in rows if row not in views], storages, built)


def _may_resize(operator: str) -> bool:
    return (
        "resize" in operator
        or "fused_moving_avg" in operator
        or operator.endswith((".out", "_out"))
    )


def storage_of(buffer: memoryview) -> torch.UntypedStorage:
    if not buffer:
        return torch.UntypedStorage(0, device="cpu")
    return torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()


def _allocate(size: int, device: str) -> torch.Tensor:
    try:
        return torch.empty(size, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError as error:
        raise AccessError(
            f"{device} has no room for the weights. Free some, or use another."
        ) from error


def _callers_stream(device: torch.device) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """What puts another thread on this thread's stream.

    The allocator gives out memory that work queued on this stream may still be using.
    """
    backend: Any = getattr(torch, device.type, None)
    if not hasattr(backend, "stream"):  # MPS has only one
        return contextlib.nullcontext
    return functools.partial(backend.stream, backend.current_stream(device))


def stream_to(reader: Reader, targets: dict[str, torch.Tensor]) -> None:
    """Fills tensors of bytes that torch has allocated. The host holds one block for each thread."""
    import ctypes

    staging = threading.local()
    on_stream = {device: _callers_stream(device) for device in {t.device for t in targets.values()}}

    def copy(name: str, starts: range) -> None:
        record, target = reader.record(name), targets[name]
        if not hasattr(staging, "block"):
            pinned = target.device.type in ("cuda", "xpu")
            staging.block = torch.empty(BLOCK, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        for start in starts:
            block = staging.block[: record.size - start]
            memory = (ctypes.c_char * len(block)).from_address(block.data_ptr())
            reader.fill([Piece(record, start, memoryview(memory).cast("B"))])
            # Blocking, so that the block is free again; the other threads read meanwhile.
            with torch.inference_mode(target.is_inference()), on_stream[target.device]():
                target[start : start + len(block)].copy_(block)

    tasks = []
    for name, target in targets.items():
        starts = range(0, len(target), BLOCK)
        if reader.is_seekable(reader.record(name)):
            tasks += [(name, range(start, start + 1)) for start in starts]
        else:
            tasks.append((name, starts))
    run_all([functools.partial(copy, *task) for task in tasks], reader.concurrency)
