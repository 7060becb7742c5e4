"""Brings a file's tensors to their devices."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping

import torch
from msgspec import Struct

from torchcask.archive.store import Store
from torchcask.errors import AccessError, UnsupportedError, UsageError
from torchcask.schema.manifest import Manifest, View, with_parts
from torchcask.tensors.decoding import build_tensors, check_classes

DeviceLike = torch.device | str | int | None


def chosen_device(device: DeviceLike) -> str | None:
    """The caller's device, with the index that torch will give it."""
    if device is None or device in ("cpu", "meta"):
        return device and str(device)
    try:
        return str(torch.empty(0, device=device).device)
    except Exception as error:  # torch raises one of five classes, by how the device is missing.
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


class Placement(Struct, frozen=True):
    """Where a load puts the tensors, and in what kind of memory."""

    # Of the parameters and buffers. Without one, each tensor goes where it was.
    device: str | None
    # How the graph's devices change. Its constants follow them.
    changes: Mapping[str, str] | None = None
    mmap: bool = False
    # Whether an operator may resize tensors that are not parameters. torch can resize only the
    # storages that it has allocated itself.
    resizable: bool = False

    def targets(self, manifest: Manifest, storages: Iterable[int]) -> dict[int, str]:
        """The device for each of these storages."""
        homes = {index: manifest.storages[index].device for index in sorted(storages)}
        if self.device is None:
            return homes
        targets = {index: home if home == "meta" else self.device for index, home in homes.items()}
        if self.changes is not None and "cpu" not in self.changes and self.device != "cpu":
            state = [weight for weight in manifest.weights if not weight.is_constant]
            moving = {view.storage for weight in state for view in manifest.views(weight.tensor)}
            for index, home in homes.items():
                if home == "cpu" and index not in moving:
                    targets[index] = "cpu"
        return targets


@contextlib.contextmanager
def loading_tensors(
    store: Store, rows: Iterable[int], placement: Placement
) -> Iterator[dict[int, torch.Tensor]]:
    """Tensors by row. Threads fill them during the block; after it they are whole and checked.

    Inside the block only plain tensors are there, and their data must not be read.
    """
    manifest = store.manifest
    rows = with_parts(manifest, rows)
    check_classes(manifest, rows)
    views = {row: form for row in rows if isinstance(form := manifest.tensors[row].form, View)}
    targets = placement.targets(manifest, {view.storage for view in views.values()})
    for target in set(targets.values()):
        require_device(target)
    resized = set()
    if placement.resizable:
        resized = {views[row].storage for row in views if not manifest.tensors[row].parameter}
    ours = [index for index, target in targets.items() if target == "cpu" and index not in resized]
    with store.storages.loading(ours, placement.mmap) as buffers:
        storages = {index: storage_of(buffer) for index, buffer in buffers.items()}
        rest = {index: target for index, target in targets.items() if index not in buffers}
        storages |= _in_torchs_memory(store, rest)
        built: dict[int, torch.Tensor] = {}
        build_tensors(manifest, views, storages, built)
        yield built
    build_tensors(manifest, [row for row in rows if row not in views], storages, built)


def load_tensors(
    store: Store, rows: Iterable[int], placement: Placement
) -> dict[int, torch.Tensor]:
    """`loading_tensors`, for a caller that has nothing to do meanwhile."""
    with loading_tensors(store, rows, placement) as built:
        pass
    return built


def storage_of(buffer: memoryview) -> torch.UntypedStorage:
    if not buffer:
        return torch.UntypedStorage(0, device="cpu")
    return torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()


def _in_torchs_memory(store: Store, devices: Mapping[int, str]) -> dict[int, torch.UntypedStorage]:
    """Storages that torch allocates, each on its device and filled."""
    allocated = {}
    for index, device in devices.items():
        size = store.manifest.storages[index].size
        try:
            allocated[index] = torch.empty(size, dtype=torch.uint8, device=device)
        except torch.OutOfMemoryError as error:
            raise AccessError(
                f"{device} has no room for the weights. Free some, or use another."
            ) from error
    with_data = {index: tensor for index, tensor in allocated.items() if not tensor.is_meta}
    if with_data:
        from torchcask.tensors.streaming import stream_to

        stream_to(store.storages, with_data)
    return {index: tensor.untyped_storage() for index, tensor in allocated.items()}
