"""Tensors whose bytes are elsewhere. They live on the device meta until they are encoded."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import torch

from torchcask.schema.contents import Contents
from torchcask.schema.manifest import storage_record
from torchcask.tensors.regions import Region

T = TypeVar("T")


class _Deferred(NamedTuple):
    storage: torch.UntypedStorage  # kept alive, so that no other gets its address
    device: str


class Found(Generic[T]):
    """A stored storage, and the caller's note of where the bytes under it are."""

    def __init__(self, region: Region, origin: T) -> None:
        self.region = region
        self.origin = origin


class DeferredStorages(Generic[T]):
    """`T` is the caller's note of where a storage's bytes are."""

    def __init__(self) -> None:
        self._storages: dict[int, _Deferred] = {}
        self._origins: dict[int, T] = {}

    def storage(self, origin: T, size: int, device: str = "cpu") -> torch.UntypedStorage:
        """`device` is what the file will record."""
        return self._note(torch.UntypedStorage(size, device="meta"), origin, device)

    def tensor(self, origin: T, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """With a storage of its own, in C order."""
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        self._note(tensor.untyped_storage(), origin, "cpu")
        return tensor

    def _note(self, storage: torch.UntypedStorage, origin: T, device: str) -> torch.UntypedStorage:
        self._storages[storage._cdata] = _Deferred(storage, device)
        self._origins[storage._cdata] = origin
        return storage

    def home(self, storage: torch.UntypedStorage) -> str:
        """The `Home` to encode with."""
        deferred = self._storages.get(storage._cdata)
        return deferred.device if deferred else str(storage.device)

    def among(self, contents: Contents) -> dict[int, Found[T]]:
        """By row, the storages whose payloads the caller must replace."""
        found = {}
        for row in range(len(contents.manifest.storages)):
            region = contents.payloads.get(storage_record(row))
            if isinstance(region, Region) and region.storage._cdata in self._origins:
                found[row] = Found(region, self._origins[region.storage._cdata])
        return found
