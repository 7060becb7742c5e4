"""The two kinds of file that `torch.save` writes: a zip, and before torch 1.6 a run of pickles."""

import functools
import io
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, NamedTuple, cast

from torchcask.errors import DamagedError, UnsupportedError
from torchcask.importers.checkpoints.pickles import LIST, TUPLE, Name, Pickle, parse
from torchcask.importers.checkpoints.rebuilding import MISFITS, unfit
from torchcask.importers.checkpoints.tensors import CONSTANTS, StorageClass
from torchcask.importers.torch_zip import TorchZip
from torchcask.records.interface import FETCH_AGAIN
from torchcask.records.memory import allocate
from torchcask.records.sources import Source, Window, ended_early
from torchcask.records.zips import Members
from torchcask.schema.arguments import ITEM_SIZES
from torchcask.schema.contents import Blocks

# In the old kind, each storage's bytes follow its number of elements.
_COUNT_SIZE = 8


class StoredBytes(NamedTuple):
    """A storage in the file."""

    size: int
    blocks: Blocks
    whole: Callable[[], memoryview]


class Checkpoint:
    """An open file from `torch.save`.

    Attributes:
        pickle: That of the saved object.
    """

    pickle: Pickle

    def __init__(self, source: Source) -> None:
        self.source = source

    def stored_bytes(self, key: str) -> StoredBytes:
        raise NotImplementedError

    def verify(self) -> None:
        """Checks all that has a checksum."""

    def as_file(self) -> IO[bytes]:
        return cast("IO[bytes]", _BoundedReader(Window(self.source, 0, self.source.size)))


class _BoundedReader(io.BufferedReader):
    """A pickle can ask for any number of bytes, and Python would allocate them before it reads."""

    def __init__(self, window: Window) -> None:
        super().__init__(window, 1 << 20)
        self._size = window.size

    def read(self, size: int | None = -1) -> bytes:
        return super().read(size and min(size, self._size))


class ZipCheckpoint(Checkpoint):
    def __init__(self, members: Members) -> None:
        super().__init__(members.source)
        self._archive = TorchZip(members)
        self.pickle = parse(io.BytesIO(self._archive.read("data.pkl")))

    def stored_bytes(self, key: str) -> StoredBytes:
        path = f"data/{key}"
        archive = self._archive
        blocks = functools.partial(archive.stream, path)
        return StoredBytes(archive.size(path), blocks, functools.partial(archive.read, path))

    def verify(self) -> None:
        for path in self._archive.paths:
            for _ in self._archive.stream(path):
                pass


class LegacyCheckpoint(Checkpoint):
    """Its pickles are a magic number, a version, facts of the machine, the object, and its keys."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        file = self.as_file()
        _, _, machine, self.pickle, keys = (parse(file) for _ in range(5))
        self._extents: dict[str, range] = {}
        try:
            facts = machine.root.pairs
            if not facts[facts.index("little_endian") + 1]:
                raise UnsupportedError("it is big-endian. Save it again with a newer torch.")
            if keys.root.maker != LIST:
                raise TypeError("it has no list of storages")
            self._locate(keys.root.items, file.tell())
        except MISFITS as error:
            raise unfit(error) from None

    def _locate(self, keys: Sequence[Any], offset: int) -> None:
        sizes = dict(self._storage_sizes())
        for key in keys:
            if key not in sizes:  # Its class is not one of ours, and so needs trust.
                return
            start = offset + _COUNT_SIZE
            offset = start + sizes[key]
            self._extents[key] = range(start, offset)
        if offset > self.source.size:
            raise ended_early(offset)

    def _storage_sizes(self) -> Iterator[tuple[str, int]]:
        for call in self.pickle.persistent:
            (identity,) = call.args
            # Another kind of id holds the source text of a module's class.
            if identity.maker == TUPLE and identity.items[0] == "storage":
                _, name, key, _, count, *_ = identity.items
                cls = CONSTANTS.get(str(name)) if type(name) is Name else None
                if type(key) is not str or type(count) is not int or not 0 <= count < 2**63:
                    raise ValueError("a storage has an impossible key or size")
                if isinstance(cls, StorageClass):
                    yield key, count * ITEM_SIZES[cls.dtype]

    def stored_bytes(self, key: str) -> StoredBytes:
        extent = self._extents[key]

        def blocks() -> Iterator[memoryview]:
            self._check_count(extent)
            return self.source.stream(extent)

        def whole() -> memoryview:
            self._check_count(extent)
            data = allocate(len(extent))
            self.source.read_into(extent.start, [data])
            return data

        return StoredBytes(len(extent), blocks, whole)

    def _check_count(self, extent: range) -> None:
        """The file has no checksums, but this shows where bytes were lost or added."""
        (stored,) = self.source.stream(range(extent.start - _COUNT_SIZE, extent.start))
        count = int.from_bytes(stored, "little")
        if len(extent) not in (count * size for size in set(ITEM_SIZES.values())):
            raise DamagedError(
                f"a storage has the wrong size at byte {extent.start:,}. {FETCH_AGAIN}"
            )
