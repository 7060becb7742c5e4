"""The layouts that put records one after another: `cask`, and one bare protobuf message."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from xxhash import xxh3_64_digest

from torchcask.errors import DamagedError, InvalidError
from torchcask.limits import MAX_METADATA_BYTES, check_limit
from torchcask.records.interface import (
    ALIGNMENT,
    FETCH_AGAIN,
    Piece,
    Reader,
    Record,
    Writer,
    check_version,
    decode_index,
    encode_index,
)
from torchcask.records.sources import Source
from torchcask.version import FORMAT_VERSION

if TYPE_CHECKING:
    from torchcask.records.destinations import Sink

# Like PNG's: a transfer that strips the high bit or changes line ends changes it.
MAGIC = b"\x89CSK\r\n\x1a\n"
_FOOTER = struct.Struct("<QQ8s8s")  # the index's offset, size and checksum; the magic


class Cask:
    """header | record | record | ... | index | footer"""

    layout = "cask"
    alignment = ALIGNMENT
    magic = MAGIC
    footer_size = _FOOTER.size

    def header(self, version: int) -> bytes:
        return (self.magic + struct.pack("<I", version)).ljust(64, b"\0")

    def version(self, header: bytearray) -> int:
        return int.from_bytes(header[8:12], "little")

    def before_index(self, size: int) -> bytes:
        return b""

    def wrap_footer(self, footer: bytes) -> bytes:
        return footer

    def unwrap_footer(self, tail: bytearray) -> bytes:
        return bytes(tail)


def field_head(number: int, size: int) -> bytes:
    """What goes before `size` bytes to make them a protobuf message's field."""
    head = bytearray([number << 3 | 2])
    while size > 127:
        head.append(size & 127 | 128)
        size >>= 7
    return bytes([*head, size])


def _property_head(key: bytes, size: int) -> bytes:
    entry = field_head(1, len(key)) + key + field_head(2, size)
    return field_head(14, len(entry) + size) + entry


class Message(Cask):
    """The same parts as fields of an ONNX ModelProto. Protobuf merges messages laid end to end."""

    layout = "protobuf"
    alignment = 1
    magic = b"\x08\x0a\x12\x09torchcask\x28"  # ir_version, producer_name, model_version's tag
    _footer_head = _property_head(b"torchcask.footer", 2 * _FOOTER.size)
    footer_size = len(_footer_head) + 2 * _FOOTER.size

    def header(self, version: int) -> bytes:
        return self.magic + bytes([version])

    def version(self, header: bytearray) -> int:
        return header[-1]

    def before_index(self, size: int) -> bytes:
        return _property_head(b"torchcask.index", size)

    def wrap_footer(self, footer: bytes) -> bytes:
        return self._footer_head + footer.hex().encode()

    def unwrap_footer(self, tail: bytearray) -> bytes:
        try:
            return bytes.fromhex(tail[len(self._footer_head) :].decode())
        except ValueError:
            return b""


FRAMINGS = {framing.layout: framing for framing in (Cask(), Message())}


class PackedWriter(Writer):
    def __init__(self, sink: "Sink", framing: Cask) -> None:
        super().__init__()
        self._sink, self._framing = sink, framing
        sink.write(framing.header(FORMAT_VERSION))

    def _align(self) -> int:
        self._sink.write(bytes(-self._sink.tell() % self._framing.alignment))
        return self._sink.tell()

    def _store(self, name: str, size: int, blocks: Iterator[memoryview]) -> int:
        offset = self._align()
        for block in blocks:
            self._sink.write(block)
        return offset

    def finish(self) -> None:
        index = encode_index(self.records)
        lead = self._framing.before_index(len(index))
        footer = _FOOTER.pack(self._align() + len(lead), len(index), xxh3_64_digest(index), MAGIC)
        self._sink.write(lead + index + self._framing.wrap_footer(footer))


class PackedReader(Reader):
    def __init__(self, source: Source, framing: Cask, head: bytearray) -> None:
        self.layout, self.concurrency = framing.layout, source.concurrency
        self.is_remote = source.is_remote
        self._source, self._alignment = source, framing.alignment
        end = len(framing.header(1))
        if source.size < end + framing.footer_size:
            raise DamagedError(f"it is cut short, at {source.size} bytes. Fetch it again.")
        check_version(version := framing.version(head[:end]))
        if head[:end] != framing.header(version):
            raise DamagedError(f"its header is damaged. {FETCH_AGAIN}")
        index, index_start = _read_index(source, framing)
        super().__init__(decode_index(index, int), version)
        for record in self.records.values():
            if record.place != end + -end % framing.alignment:
                raise InvalidError(f"record {record.name!r} does not follow the one before it")
            end = int(record.place) + record.size
        if index_start != end + -end % framing.alignment:
            raise InvalidError("its records do not end where its index starts")

    def holding(self, pieces: Sequence[Piece]) -> AbstractContextManager[None]:
        return self._source.holding(map(self._with_padding, pieces))

    def _with_padding(self, piece: Piece) -> range:
        start = int(piece.record.place) + piece.start
        end = start + len(piece.buffer)
        return range(start, end + -end % self._alignment)

    def fetch(self, pieces: Sequence[Piece]) -> None:
        with self.holding(pieces):
            self._read(pieces)

    def _read(self, pieces: Sequence[Piece]) -> None:
        """Pieces that follow one another are one read."""
        buffers: list[memoryview] = []
        start = end = 0
        padding = memoryview(bytearray(ALIGNMENT))
        for record, offset, buffer in pieces:
            at = int(record.place) + offset
            if not (buffers and 0 <= at - end < ALIGNMENT):
                self._source.read_into(start, buffers)
                buffers, start = [], at
            elif at > end:
                buffers.append(padding[: at - end])
            buffers.append(buffer)
            end = at + len(buffer)
        self._source.read_into(start, buffers)

    def locate(self, record: Record) -> tuple[memoryview, int] | None:
        mapping = self._source.mapping() if self._alignment == ALIGNMENT else None
        return None if mapping is None else (mapping, int(record.place))

    def verify_padding(self, record: Record) -> None:
        end = int(record.place) + record.size
        if any(self._source.read(end, -end % self._alignment)):
            fault = f"is followed by padding that is not zero. {FETCH_AGAIN}"
            raise DamagedError(fault).in_record(record.name)

    def close(self) -> None:
        self._source.close()


def _read_index(source: Source, framing: Cask) -> tuple[bytearray, int]:
    """The index's checked bytes, and where the records must end."""
    footer_start = source.size - framing.footer_size
    tail = source.read(footer_start, framing.footer_size)
    footer = framing.unwrap_footer(tail)
    if len(footer) != _FOOTER.size or footer[-8:] != MAGIC or framing.wrap_footer(footer) != tail:
        raise DamagedError(
            f"its {source.size:,} bytes do not end in a footer. It was cut short, added to, or "
            "rewritten by another tool; fetch it again."
        )
    offset, size, checksum, _ = _FOOTER.unpack(footer)
    lead = framing.before_index(size)
    if offset + size != footer_start or offset < len(lead):
        raise DamagedError(f"bytes were lost or added, or its footer is damaged. {FETCH_AGAIN}")
    check_limit("the size of the index", size, MAX_METADATA_BYTES)
    index = source.read(offset, size)
    if xxh3_64_digest(index) != checksum or source.read(offset - len(lead), len(lead)) != lead:
        raise DamagedError(f"its index fails its checksum. {FETCH_AGAIN}")
    return index, offset - len(lead)
