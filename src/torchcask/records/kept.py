"""A Reader for the records that are wanted after their file may have gone."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

from torchcask.errors import AccessError, CaskError, about
from torchcask.records.interface import Piece, Reader


class KeptReader(Reader):
    """Takes `reader` over, and closes it at once unless some records are left in the file."""

    def __init__(self, reader: Reader, copied: Iterable[str], left: Iterable[str] = ()) -> None:
        self.layout = reader.layout
        self._copies = {name: _copy(reader, name) for name in copied}
        names = [*self._copies, *left]
        records = [reader.records[name] for name in names if name in reader.records]
        super().__init__(records, reader.version)
        self._file: Reader | None = reader
        if len(names) == len(self._copies):
            self.close()

    def fetch(self, pieces: Sequence[Piece]) -> None:
        for piece in pieces:
            found = self._copies.get(piece.record.name)
            if isinstance(found, CaskError):
                raise copy.copy(found)
            if found is not None:
                piece.buffer[:] = memoryview(found)[piece.start : piece.start + len(piece.buffer)]
            elif self._file:
                self._file.fetch([piece._replace(record=self._file.record(piece.record.name))])

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

    def __getstate__(self) -> dict[str, Any]:
        """Another process cannot use the open file, so it gets a copy of every record."""
        with about("the file that it was loaded from"):
            copies = {name: _copy(self, name) for name in self.records}
        return {**vars(self), "_copies": copies, "_file": None}


def _copy(reader: Reader, name: str) -> bytearray | CaskError:
    """Damage is told to whoever asks for the record: the caller may never need it."""
    try:
        record = reader.record(name)
        data = bytearray(record.size)
        reader.read_into(Piece(record, 0, memoryview(data)))
    except AccessError:
        raise
    except CaskError as error:
        return copy.copy(error)  # without the traceback, whose frames would keep their memory
    return data
