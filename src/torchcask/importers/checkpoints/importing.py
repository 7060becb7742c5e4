"""One or several files from `torch.save` to a tree of state, without holding their tensors."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from msgspec.structs import replace

from torchcask.errors import CaskError, DamagedError, ForbiddenError, about
from torchcask.importers.checkpoints import tensors, values
from torchcask.importers.checkpoints.files import Checkpoint, StoredBytes
from torchcask.importers.checkpoints.pickles import PERSISTENT
from torchcask.importers.checkpoints.plain import plain_form
from torchcask.importers.checkpoints.rebuilding import MISFITS, Made, Vocabulary, rebuild, unfit
from torchcask.importers.checkpoints.tensors import StorageClass, TypedStorage
from torchcask.importers.checkpoints.trusted import load_trusted
from torchcask.importers.homes import Homes
from torchcask.importers.torch_zip import needs_trust
from torchcask.records.interface import FETCH_AGAIN
from torchcask.schema.arguments import ITEM_SIZES
from torchcask.schema.contents import Contents
from torchcask.schema.manifest import storage_record
from torchcask.state.encoding import encode_state
from torchcask.tensors.deferred import DeferredStorages
from torchcask.tensors.loading import storage_of
from torchcask.tensors.regions import Region


class CheckpointImporter:
    """`read` gives each file's tree. Its tensors have no data, and are only for `encode`."""

    def __init__(self, trust: bool) -> None:
        self._trust = trust
        self._deferred = DeferredStorages[tuple[str, StoredBytes]]()  # with the file's name
        self._homes = Homes()  # of the storages that are in memory

    def read(self, checkpoint: Checkpoint, name: str) -> Any:
        storages: dict[str, torch.UntypedStorage] = {}
        has_data = not tensors.NEEDING_DATA.isdisjoint(checkpoint.pickle.names)

        def make_storage(made: Made) -> TypedStorage:
            ((kind, cls, key, device, count, *view),) = made.args
            if (
                kind != "storage"
                or type(cls) is not StorageClass
                or {*map(type, (key, device))} != {str}
            ):
                raise TypeError("it refers to what is no storage")
            if any(view):  # Only torch 0.3 and before had views of storages.
                raise needs_trust("it holds a view of a storage")
            if key not in storages:
                stored = checkpoint.stored_bytes(key)
                if type(count) is not int or stored.size < count * ITEM_SIZES[cls.dtype]:
                    raise DamagedError(f"storage {key[:40]!r} is cut short. {FETCH_AGAIN}")
                if has_data:
                    storages[key] = self._homes.note(storage_of(stored.whole()), device)
                else:
                    storages[key] = self._deferred.storage((name, stored), stored.size, device)
            return TypedStorage(storages[key], cls.dtype)

        makers = {**values.MAKERS, **tensors.MAKERS, str(PERSISTENT): make_storage}
        vocabulary = Vocabulary(makers, {**values.CONSTANTS, **tensors.CONSTANTS})
        try:
            return rebuild(checkpoint.pickle, vocabulary)
        except ForbiddenError:
            if not self._trust:
                raise
        return load_trusted(checkpoint, self._homes)

    def encode(self, root: object) -> Contents:
        try:
            contents = encode_state(plain_form(root), self._home)
        except CaskError:
            raise
        except MISFITS as error:  # An attribute may hide a method.
            raise unfit(error) from None
        payloads = dict(contents.payloads)
        for row, found in self._deferred.among(contents).items():
            payloads[storage_record(row)] = functools.partial(_blocks, found.region, *found.origin)
        return replace(contents, payloads=payloads)

    def _home(self, storage: torch.UntypedStorage) -> str:
        is_deferred = storage.device.type == "meta"
        return self._deferred.home(storage) if is_deferred else self._homes.of(storage)


def _blocks(region: Region, name: str, stored: StoredBytes) -> Iterator[bytes | memoryview]:
    """The bytes that the tensors on a storage see. All of it is read, for its checksum."""
    with about(name):
        if region.run is None and region.size:
            whole = torch.frombuffer(stored.whole(), dtype=torch.uint8)
            yield region.gathered(lambda _: whole).numpy().data
            return
        run = region.run or range(0)
        offset = 0
        for block in stored.blocks():
            yield memoryview(block)[max(run.start - offset, 0) : max(run.stop - offset, 0)]
            offset += len(block)
