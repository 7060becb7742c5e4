"""The `zip` and `zip-deflated` layouts, also after someone has unpacked and packed them again."""

import bz2
import contextlib
import functools
import itertools
import lzma
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any, cast

from torchcask import limits
from torchcask.errors import AccessError, DamagedError, LimitError
from torchcask.limits import check_limit
from torchcask.records.destinations import Sink
from torchcask.records.foreign import foreign_zip
from torchcask.records.interface import ALIGNMENT, BLOCK, FETCH_AGAIN, Piece, Reader, Record, Writer
from torchcask.records.listing import FOLDER, LISTING, decode_listing, encode_listing
from torchcask.records.sources import Source, Window

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature; lengths of the name and the extra fields
_ZIP64_EXTRA = 20
_PADDING_FIELD = 0xD935  # Android's zipalign registered it
_DESKTOP_FILES = ("__MACOSX", "Thumbs.db", "desktop.ini")


def _check_inflation(inflated: int, size: int) -> None:
    most = limits.MAX_INFLATION_RATIO * size + limits.INFLATION_ALLOWANCE
    if inflated > most:
        raise LimitError(
            f"{size:,} bytes would inflate to {inflated:,}, past the limit of {most:,}. If you "
            "trust the zip, unpack it and load the folder; when saving, use the layout 'zip'."
        )


class ZipWriter(Writer):
    def __init__(self, sink: Sink, deflate: bool) -> None:
        super().__init__()
        self._sink, self._deflate = sink, deflate
        # A sink cannot seek, so a file and a pipe get the same bytes.
        self._zip = zipfile.ZipFile(cast("IO[bytes]", sink), "w")

    def _store(self, name: str, size: int, blocks: Iterator[memoryview]) -> str:
        return self._add(FOLDER + name, blocks)

    def _add(self, path: str, blocks: Iterator[memoryview]) -> str:
        info = zipfile.ZipInfo(path)  # dated 1980
        info.create_system, info.external_attr = 3, 0o100644 << 16
        if self._deflate:
            # Higher levels gain little on weights, and zeros would pass the inflation limit.
            info.compress_type, cast("Any", info)._compresslevel = zipfile.ZIP_DEFLATED, 1
        else:
            start = self._sink.tell() + _LOCAL_HEADER.size + len(path) + _ZIP64_EXTRA + 6
            padding = -start % ALIGNMENT
            info.extra = struct.pack(f"<HHH{padding}x", _PADDING_FIELD, padding + 2, ALIGNMENT)
        with self._zip.open(info, "w", force_zip64=True) as member:
            for block in blocks:
                member.write(block)
        info.extra = b""  # the central directory needs no padding
        return path

    def finish(self) -> None:
        self._add(LISTING, iter([memoryview(encode_listing(self.records))]))
        self._zip.close()
        _check_inflation(sum(info.file_size for info in self._zip.filelist), self._sink.tell())

    def abandon(self) -> None:
        self._zip.fp = None  # or it would finish the zip when collected


@contextlib.contextmanager
def zip_faults(what: str) -> Iterator[None]:
    """What `zipfile` and the decompressors raise on bad bytes."""
    try:
        yield
    except (
        zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error, EOFError, OSError,
        ValueError, RuntimeError, OverflowError, IndexError,
    ) as error:  # fmt: skip
        if getattr(error, "errno", None):
            raise
        damage = DamagedError(f"is unreadable ({error}). {FETCH_AGAIN}")
        damage.subject = what
        raise damage from None


def open_zip(source: Source) -> zipfile.ZipFile:
    """Reads a zip's directory, if that is of a sane size."""
    window = cast("IO[bytes]", Window(source, 0, source.size))
    with zip_faults("the zip's directory"):
        end = cast("Any", zipfile)._EndRecData(window)
        if end and (size := end[cast("Any", zipfile)._ECD_SIZE]) <= source.size:
            check_limit("the size of the zip's directory", size, limits.MAX_ZIP_DIRECTORY_BYTES)
        archive = zipfile.ZipFile(window)
    _check_inflation(sum(info.file_size for info in archive.filelist), source.size)
    return archive


def _is_litter(path: str) -> bool:
    parts = path.split("/")
    return not parts[-1] or parts[-1].startswith(".") or any(p in _DESKTOP_FILES for p in parts)


class Members:
    """Reads a zip's members at any offset, and never inflates more than was asked for."""

    def __init__(self, source: Source) -> None:
        self.source, self._zip = source, open_zip(source)
        paths = [info.filename.replace("\\", "/") for info in self._zip.filelist]
        everything = list(zip(paths, self._zip.filelist, strict=True))
        pairs = [(path, info) for path, info in everything if not _is_litter(path)]
        self.infos = dict(pairs)
        self.litter = {path: info for path, info in everything if _is_litter(path)}
        if len(self.infos) < len(pairs):
            raise DamagedError(f"the zip has two members of one name. {FETCH_AGAIN}")
        self._starts: dict[str, int] = {}
        self._streams: dict[str, tuple[IO[bytes], int]] = {}
        self._lock = threading.Lock()

    def count_in(self, folder: str) -> None:
        """In this folder, hidden files are members like any other."""
        for path, info in self.litter.items():
            if path.startswith(folder) and not path.endswith("/"):
                self.infos[path] = info

    def read_ahead(self, path: str) -> None:
        """For a caller that reads members in turn: a small one comes with those after it."""
        if not self.source.is_remote or self.source.has(extent := self.extent(path)):
            return
        end = extent.start
        while end - extent.start < BLOCK and 0 < self._ends.get(end, end) - end <= BLOCK:
            end = self._ends[end]
        self.source.keep(range(extent.start, end))

    @functools.cached_property
    def _ends(self) -> dict[int, int]:
        """By the offset of each member's header, that of what follows the member."""
        offsets = {info.header_offset for info in self._zip.filelist} | {self._zip.start_dir}
        inside = sorted(offset for offset in offsets if 0 <= offset <= self.source.size)
        return dict(itertools.pairwise(inside))

    def extent(self, path: str) -> range:
        """Where a member lies in the zip, with its header."""
        offset = self.infos[path].header_offset
        return range(offset, self._ends.get(offset, offset))

    def start(self, path: str) -> int:
        """Where a member's data lies in the zip."""
        if path not in self._starts:
            info = self.infos[path]
            if info.flag_bits & 1:
                raise AccessError(f"{path!r} is encrypted. Unpack the zip and load the folder.")
            name = info.orig_filename.encode("utf-8" if info.flag_bits & 0x800 else "cp437")
            size = _LOCAL_HEADER.size + len(name)
            if not 0 <= info.header_offset <= self.source.size - size:
                raise DamagedError(f"{path!r} lies outside the zip. {FETCH_AGAIN}")
            header = self.source.read(info.header_offset, size)
            signature, name_size, extra_size = _LOCAL_HEADER.unpack_from(header)
            start = info.header_offset + _LOCAL_HEADER.size + name_size + extra_size
            stored = info.compress_size if info.compress_type else info.file_size
            fits = start + stored <= self.source.size
            if not (signature == b"PK\3\4" and header.endswith(name) and fits):
                raise DamagedError(f"the zip's header for {path!r} is damaged. {FETCH_AGAIN}")
            self._starts[path] = start
        return self._starts[path]

    def read_into(self, path: str, offset: int, buffer: memoryview) -> None:
        info, start = self.infos[path], self.start(path)
        if info.compress_type == zipfile.ZIP_STORED:
            return self.source.read_into(start + offset, [buffer])
        # `zipfile` inflates all the LZMA that it reads, and reads as much as it is asked to give.
        step = 4096 if info.compress_type == zipfile.ZIP_LZMA else BLOCK
        with zip_faults(repr(path)):
            stream, at = self._streams.pop(path, (None, 0))
            if stream is None or at > offset:
                stream, at = self._inflater(info, start), 0
            while at < offset + len(buffer):
                data = stream.read(
                    min(step, (offset if at < offset else offset + len(buffer)) - at)
                )
                if not data:
                    raise EOFError("it ends early")
                if at >= offset:
                    buffer[at - offset : at - offset + len(data)] = data
                at += len(data)
            if at < info.file_size:
                self._streams[path] = stream, at

    def _inflater(self, info: zipfile.ZipInfo, start: int) -> IO[bytes]:
        if info.compress_type == zipfile.ZIP_BZIP2:  # `zipfile` would inflate it without bound
            return bz2.BZ2File(cast("Any", Window(self.source, start, info.compress_size)))
        with self._lock:
            return self._zip.open(info)

    def read_metadata(self, path: str) -> bytearray:
        size = self.infos[path].file_size
        check_limit(f"the size of {path!r}", size, limits.MAX_METADATA_BYTES)
        self.start(path)
        data = bytearray(size)
        self.read_into(path, 0, memoryview(data))
        return data


class ZipReader(Reader):
    def __init__(self, source: Source) -> None:
        self._members, self.concurrency = Members(source), source.concurrency
        self.is_remote = source.is_remote
        infos = self._members.infos
        listings = [path for path in infos if path.rpartition("/")[2] == LISTING]
        if len(listings) != 1:
            raise foreign_zip([*infos, *self._members.litter], len(listings))
        self._root = listings[0].removesuffix(LISTING)
        listing = decode_listing(self._members.read_metadata(listings[0]))
        super().__init__(listing.records, listing.version)
        compressed = any(info.compress_type for info in infos.values())
        self.layout = "zip-deflated" if compressed else "zip"

    def record(self, name: str) -> Record:
        record = super().record(name)
        info = self._members.infos.get(self._path(record))
        if info is None or info.file_size != record.size:
            fault = "has the wrong size" if info else "is missing from the zip"
            raise DamagedError(f"{fault}. {FETCH_AGAIN}").in_record(name)
        return record

    def _path(self, record: Record) -> str:
        return f"{self._root}{record.place}"

    def fetch(self, pieces: Sequence[Piece]) -> None:
        with self.holding(pieces):
            for record, start, buffer in pieces:
                path = self._path(record)
                try:
                    self._members.read_into(path, start, buffer)
                except DamagedError as error:
                    if error.subject:
                        error.in_record(record.name)
                    raise

    def holding(self, pieces: Sequence[Piece]) -> contextlib.AbstractContextManager[None]:
        whole = (piece.record for piece in pieces if len(piece.buffer) == piece.record.size)
        extents = (self._members.extent(self._path(record)) for record in whole)
        return self._members.source.holding(e for e in extents if len(e) <= 2 * BLOCK)

    def is_seekable(self, record: Record) -> bool:
        return self._members.infos[self._path(record)].compress_type == zipfile.ZIP_STORED

    def locate(self, record: Record) -> tuple[memoryview, int] | None:
        start = self._members.start(self._path(record))
        aligned = self.is_seekable(record) and start % ALIGNMENT == 0
        mapping = self._members.source.mapping() if aligned else None
        return None if mapping is None else (mapping, start)

    def verify_framing(self) -> None:
        listed = {self._path(record) for record in self.records.values()}
        for path in self._members.infos:
            if path.startswith(self._root + FOLDER) and path not in listed:
                raise DamagedError(f"the zip has the unlisted record {path!r}. {FETCH_AGAIN}")

    def close(self) -> None:
        self._members.source.close()
