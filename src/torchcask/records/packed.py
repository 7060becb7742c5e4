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

# As with PNG's signature, a transfer that strips the high bit or converts line ends changes it.
MAGIC = b"\x89CSK\r\n\x1a\n"
_HEADER_SIZE = 64
# The footer holds the index's offset, size and checksum, and then MAGIC.
_FOOTER = struct.Struct("<QQ8s8s")

# This is protobuf's wire type for bytes, strings and messages.
_LENGTH_DELIMITED = 2
# These are field numbers: of `metadata_props` in ONNX's ModelProto, and within each of its entries.
_METADATA_PROPS = 14
_KEY = 1
_VALUE = 2


class Framing:
    """The bytes around the records of a packed file. This class gives those of `cask`.

    The file is: header | record | record | ... | index | footer

    Attributes:
        alignment: Each record and the index start at a multiple of this, after zeros.
        magic: What the file starts with.
        footer_size: The size of the footer as it is stored.
    """

    layout = "cask"
    alignment = ALIGNMENT
    magic = MAGIC
    footer_size = _FOOTER.size

    def header(self, version: int) -> bytes:
        return (self.magic + struct.pack("<I", version)).ljust(_HEADER_SIZE, b"\0")

    def version(self, header: bytearray) -> int:
        start = len(self.magic)
        return int.from_bytes(header[start : start + 4], "little")

    def aligned(self, offset: int) -> int:
        """The first offset from this one on at which a record can start."""
        return offset + -offset % self.alignment

    def index_prefix(self, size: int) -> bytes:
        """What is stored just before an index of `size` bytes."""
        return b""

    def wrap_footer(self, footer: bytes) -> bytes:
        return footer

    def unwrap_footer(self, stored: bytearray) -> bytes:
        return bytes(stored)


def field_head(number: int, size: int) -> bytes:
    """What goes before `size` bytes to make them a field of a protobuf message."""
    head = bytearray([number << 3 | _LENGTH_DELIMITED])
    # The size is a varint: seven bits a byte, with the high bit set in all bytes but the last.
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    head.append(size)
    return bytes(head)


def _property_head(key: bytes, size: int) -> bytes:
    """What goes before `size` bytes to make them the value of `key` in a model's metadata."""
    entry = field_head(_KEY, len(key)) + key + field_head(_VALUE, size)
    return field_head(_METADATA_PROPS, len(entry) + size) + entry


class ProtobufFraming(Framing):
    """The same parts, each as fields of an ONNX ModelProto.

    Protobuf merges messages that lie end to end, so the whole file is one valid message.
    """

    layout = "protobuf"
    alignment = 1
    # These are the fields `ir_version` and `producer_name`, and the tag of `model_version`.
    magic = b"\x08\x0a\x12\x09torchcask\x28"
    # A metadata value must be text, so the footer is stored in hexadecimal.
    _footer_head = _property_head(b"torchcask.footer", 2 * _FOOTER.size)
    footer_size = len(_footer_head) + 2 * _FOOTER.size

    def header(self, version: int) -> bytes:
        return self.magic + bytes([version])

    def version(self, header: bytearray) -> int:
        return header[-1]

    def index_prefix(self, size: int) -> bytes:
        return _property_head(b"torchcask.index", size)

    def wrap_footer(self, footer: bytes) -> bytes:
        return self._footer_head + footer.hex().encode()

    def unwrap_footer(self, stored: bytearray) -> bytes:
        """The result is empty if `stored` is not hexadecimal."""
        try:
            return bytes.fromhex(stored[len(self._footer_head) :].decode())
        except ValueError:
            return b""


FRAMINGS = {framing.layout: framing for framing in (Framing(), ProtobufFraming())}


class PackedWriter(Writer):
    def __init__(self, sink: "Sink", framing: Framing) -> None:
        super().__init__()
        self._sink = sink
        self._framing = framing
        sink.write(framing.header(FORMAT_VERSION))

    def _pad(self) -> int:
        """Writes zeros up to the next aligned offset, and returns that."""
        offset = self._framing.aligned(self._sink.tell())
        self._sink.write(bytes(offset - self._sink.tell()))
        return offset

    def _store(self, name: str, blocks: Iterator[memoryview]) -> int:
        offset = self._pad()
        for block in blocks:
            self._sink.write(block)
        return offset

    def finish(self) -> None:
        index = encode_index(self.records)
        prefix = self._framing.index_prefix(len(index))
        index_offset = self._pad() + len(prefix)
        footer = _FOOTER.pack(index_offset, len(index), xxh3_64_digest(index), MAGIC)
        self._sink.write(prefix + index + self._framing.wrap_footer(footer))


class PackedReader(Reader):
    def __init__(self, source: Source, framing: Framing, head: bytearray) -> None:
        """`head` is the start of the source, which the caller has already read."""
        self.layout = framing.layout
        self.concurrency = source.concurrency
        self.is_remote = source.is_remote
        self.address = source.address
        self._source = source
        self._framing = framing

        header_size = len(framing.header(FORMAT_VERSION))
        if source.size < header_size + framing.footer_size:
            raise DamagedError(f"it is cut short, at {source.size} bytes. Fetch it again.")
        header = head[:header_size]
        version = framing.version(header)
        check_version(version)
        if header != framing.header(version):
            raise DamagedError(f"its header is damaged. {FETCH_AGAIN}")

        index, records_end = _read_index(source, framing)
        super().__init__(decode_index(index, int), version)
        self._check_offsets(header_size, records_end)

    def _check_offsets(self, start: int, end: int) -> None:
        """Checks that the records and their padding fill these bytes exactly."""
        offset = self._framing.aligned(start)
        for record in self.records.values():
            if record.place != offset:
                raise InvalidError(f"record {record.name!r} does not follow the one before it")
            offset = self._framing.aligned(offset + record.size)
        if offset != end:
            raise InvalidError("its records do not end where its index starts")

    def holding(self, pieces: Sequence[Piece]) -> AbstractContextManager[None]:
        return self._source.holding(map(self._range_with_padding, pieces))

    def _range_with_padding(self, piece: Piece) -> range:
        start = int(piece.record.place) + piece.start
        return range(start, self._framing.aligned(start + len(piece.buffer)))

    def fetch(self, pieces: Sequence[Piece]) -> None:
        with self.holding(pieces):
            self._read(pieces)

    def _read(self, pieces: Sequence[Piece]) -> None:
        """Pieces that have at most padding between them are filled by one read."""
        discarded = memoryview(bytearray(ALIGNMENT))
        # The read that is being gathered fills these buffers, and goes from `start` to `end`.
        buffers: list[memoryview] = []
        start = 0
        end = 0
        for piece in pieces:
            offset = int(piece.record.place) + piece.start
            gap = offset - end
            if not (buffers and 0 <= gap < ALIGNMENT):
                self._source.read_into(start, buffers)
                buffers = []
                start = offset
            elif gap:
                buffers.append(discarded[:gap])
            buffers.append(piece.buffer)
            end = offset + len(piece.buffer)
        self._source.read_into(start, buffers)

    def locate(self, record: Record) -> tuple[memoryview, int] | None:
        mapping = self._source.mapping() if self._framing.alignment == ALIGNMENT else None
        return None if mapping is None else (mapping, int(record.place))

    def verify_padding(self, record: Record) -> None:
        end = int(record.place) + record.size
        padding = self._source.read(end, self._framing.aligned(end) - end)
        if any(padding):
            fault = f"is followed by padding that is not zero. {FETCH_AGAIN}"
            raise DamagedError(fault).in_record(record.name)

    def close(self) -> None:
        self._source.close()


def _read_index(source: Source, framing: Framing) -> tuple[bytearray, int]:
    """The index's checked bytes, and the offset at which the records must end."""
    footer_offset = source.size - framing.footer_size
    stored = source.read(footer_offset, framing.footer_size)
    footer = framing.unwrap_footer(stored)
    is_footer = len(footer) == _FOOTER.size and footer.endswith(MAGIC)
    if not is_footer or framing.wrap_footer(footer) != stored:
        raise DamagedError(
            f"its {source.size:,} bytes do not end in a footer. It was cut short, added to, or "
            "rewritten by another tool; fetch it again."
        )
    offset, size, checksum, _ = _FOOTER.unpack(footer)
    prefix = framing.index_prefix(size)
    prefix_offset = offset - len(prefix)
    if offset + size != footer_offset or prefix_offset < 0:
        raise DamagedError(f"bytes were lost or added, or its footer is damaged. {FETCH_AGAIN}")
    check_limit("the size of the index", size, MAX_METADATA_BYTES)
    index = source.read(offset, size)
    if xxh3_64_digest(index) != checksum or source.read(prefix_offset, len(prefix)) != prefix:
        raise DamagedError(f"its index fails its checksum. {FETCH_AGAIN}")
    return index, prefix_offset
