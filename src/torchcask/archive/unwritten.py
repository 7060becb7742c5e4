"""Reads contents as if they were a file, without writing one."""

from collections.abc import Iterator, Sequence

from torchcask.archive.store import Store
from torchcask.codecs import json
from torchcask.records.interface import Piece, Reader, Record
from torchcask.schema.contents import Blocks, Contents
from torchcask.version import FORMAT_VERSION


def store_of(name: str, contents: Contents) -> Store:
    return Store(name, _ContentsReader(contents))


class _Cursor:
    """A payload that has been partly read."""

    def __init__(self, blocks: Blocks) -> None:
        self.position = 0
        self._blocks = iter(blocks())
        self._rest = memoryview(b"")

    def take(self, most: int) -> memoryview:
        while not self._rest:
            self._rest = memoryview(next(self._blocks))
        taken = self._rest[:most]
        self._rest = self._rest[most:]
        self.position += len(taken)
        return taken

    def finish(self) -> None:
        """A payload may check its bytes only after it has given the last."""
        for _ in self._blocks:
            pass


class _ContentsReader(Reader):
    """Each payload does its own checking. Like a compressed record, it is read from its start."""

    layout = "cask"

    def __init__(self, contents: Contents) -> None:
        sizes = contents.manifest.payload_sizes()
        self._payloads = dict(contents.payloads)
        for name, data in json.encode_records(contents, self.layout).items():
            if data is not None:
                sizes[name] = len(data)
                self._payloads[name] = [data].copy
        super().__init__(
            [Record(name, size, 0, b"") for name, size in sizes.items()], FORMAT_VERSION
        )
        self._cursors: dict[str, _Cursor] = {}

    def fetch(self, pieces: Sequence[Piece]) -> None:
        for record, start, buffer in pieces:
            # While it is out of the table, no other thread can use the same cursor.
            cursor = self._cursors.pop(record.name, None)
            if cursor is None or cursor.position > start:
                cursor = _Cursor(self._payloads[record.name])
            while cursor.position < start:
                cursor.take(start - cursor.position)
            while buffer:
                data = cursor.take(len(buffer))
                buffer[: len(data)] = data
                buffer = buffer[len(data) :]
            if cursor.position < record.size:
                self._cursors[record.name] = cursor
            else:
                cursor.finish()

    def stream(self, name: str) -> Iterator[memoryview]:
        return map(memoryview, self._payloads[name]())

    def check(self, pieces: Sequence[Piece]) -> None:
        pass

    def is_seekable(self, record: Record) -> bool:
        return False

    def close(self) -> None:
        self._cursors = {}
