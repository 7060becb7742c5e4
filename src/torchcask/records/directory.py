"""The `directory` layout.

Each record's file is named after its contents, so a new save never touches a file that the old
index lists. Replacing the index is the one step that turns the old program into the new.
"""

import contextlib
import fcntl
import io
import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from torchcask.errors import AccessError, CaskError, DamagedError, ForeignFileError
from torchcask.limits import MAX_METADATA_BYTES, check_limit
from torchcask.records.destinations import Sink, inherit_permissions, replacing, sync_folder
from torchcask.records.interface import FETCH_AGAIN, SMALLEST_MAPPING, Piece, Reader, Record, Writer
from torchcask.records.listing import (
    FOLDER,
    LISTING,
    SIGNATURE,
    Listing,
    decode_listing,
    encode_listing,
)
from torchcask.records.sources import FileSource
from torchcask.records.staging import is_abandoned, new_staging, stagings


class DirectoryWriter(Writer):
    def __init__(self, root: str, staging: str) -> None:
        super().__init__()
        self._root = root
        self._staging = staging
        self._listing = os.path.join(root, LISTING)
        self._old = os.stat(self._listing) if os.path.exists(self._listing) else None

    def _store(self, name: str, size: int, blocks: Iterator[memoryview]) -> str:
        staged = os.path.join(self._staging, str(len(self.records)))
        with io.FileIO(staged, "x") as file:
            if self._old:
                inherit_permissions(file.fileno(), self._old)
            sink = Sink(file, on_disk=True)
            for block in blocks:
                sink.write(block)
            os.fsync(file.fileno())
        return staged

    def finish(self) -> None:
        records = [replace(record, place=_place(record)) for record in self.records]
        old = _listed_files(self._root, self._listing)
        # The journal tells other savers which files are ours, also if this save is cut short.
        with replacing(os.path.join(self._staging, LISTING)) as journal:
            Sink(journal).write(
                encode_listing([*_renamed(records, "new"), *_renamed(old, "old", records)])
            )
        for staged, record in zip(self.records, records, strict=True):
            path = _inside(self._root, str(record.place))
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.replace(str(staged.place), path)
        for folder in {os.path.dirname(str(record.place)) for record in records}:
            sync_folder(os.path.join(self._root, folder))
        with replacing(self._listing) as file:
            Sink(file).write(encode_listing(records))


def _place(record: Record) -> str:
    stem, extension = os.path.splitext(record.name)
    return f"{FOLDER}{stem}-{xxh3_64_hexdigest(record.checksums)}{extension}"


def _renamed(records: Iterable[Record], group: str, but: Sequence[Record] = ()) -> list[Record]:
    places = {record.place for record in but}
    return [replace(r, name=f"{group}/{r.name}") for r in records if r.place not in places]


def _inside(root: str, place: str) -> str:
    """The path of a record's file, refused if a link leads its folder elsewhere."""
    path = os.path.join(root, place)
    folder = os.path.dirname(path)
    if os.path.realpath(folder) != os.path.normpath(folder):
        raise AccessError(f"the folder of {place!r} is a link. Save to a new directory.")
    return path


def _listed_files(root: str, listing: str) -> list[Record]:
    """The records of an index whose files are still the ones that it describes."""
    try:
        reader = DirectoryReader(root, listing)
    except (CaskError, OSError):
        return []
    records = reader.records.values()
    return [
        record for record in records if record.place == _place(record) or _is_whole(reader, record)
    ]


def _is_whole(reader: Reader, record: Record) -> bool:
    try:
        return sum(map(len, reader.stream(record.name))) == record.size
    except (CaskError, OSError):
        return False


def _journal(staging: str) -> list[Record]:
    try:
        return _read_listing(os.path.join(staging, LISTING)).records
    except (CaskError, OSError):
        return []


def _wanted(root: str, but: str) -> set[int | str]:
    """The files that the index lists, or that a saver other than `but` is about to list."""
    # The journals first: a saver removes its own only after it has replaced the index.
    others = (each for each in stagings(root) if each != but and not is_abandoned(each))
    records = [r for each in others for r in _journal(each) if r.name.startswith("new/")]
    if os.path.exists(listing := os.path.join(root, LISTING)):
        records += _read_listing(listing).records
    return {record.place for record in records}


def _sweep(root: str, staging: str) -> None:
    """Removes a staging folder, and the files in its journal that nobody wants."""
    with contextlib.suppress(CaskError, OSError):
        wanted = _wanted(root, staging)
        unwanted = [str(r.place) for r in _journal(staging) if r.place not in wanted]
        aside = {place: os.path.join(staging, f"old-{at}") for at, place in enumerate(unwanted)}
        for place, path in aside.items():
            with contextlib.suppress(OSError):
                os.replace(_inside(root, place), path)
        # A saver on another host may have come to want one meanwhile, for an unchanged weight.
        for place in aside.keys() & _wanted(root, staging):
            with contextlib.suppress(OSError):
                os.replace(aside[place], _inside(root, place))
        if stagings(root) == [staging]:  # or another saver may be about to fill the folders
            for folder in (*{os.path.dirname(place) for place in aside}, FOLDER):
                with contextlib.suppress(OSError):
                    os.rmdir(os.path.join(root, folder))
    shutil.rmtree(staging, ignore_errors=True)


@contextlib.contextmanager
def write_directory(path: str) -> Iterator[DirectoryWriter]:
    root = os.path.realpath(path)
    with _locked(root) as is_new:
        listing = os.path.join(root, LISTING)
        if os.path.lexists(listing):
            with open(listing, "rb") as file:
                if os.path.islink(listing) or file.read(len(SIGNATURE)) != SIGNATURE:
                    raise AccessError(f"its {LISTING} is not ours. Move it, or save elsewhere.")
        for abandoned in filter(is_abandoned, stagings(root)):
            _sweep(root, abandoned)
        staging = new_staging(root)
        try:
            yield DirectoryWriter(root, staging)
        finally:
            _sweep(root, staging)
            if is_new:
                with contextlib.suppress(OSError):  # unless it is empty
                    os.rmdir(root)
    sync_folder(os.path.dirname(root))


@contextlib.contextmanager
def _locked(root: str) -> Iterator[bool]:
    """Makes the folder if it must, says whether it did, and keeps other savers waiting."""
    while True:
        try:
            os.mkdir(root)
            is_new = True
        except FileExistsError:
            is_new = False
        descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            with contextlib.suppress(OSError):  # not every file system has locks
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            if os.fstat(descriptor).st_nlink:  # unless the saver before us failed and removed it
                yield is_new
                return
        finally:
            os.close(descriptor)


def _open(path: str) -> FileSource:
    # Not blocking: a pipe in place of a record would wait for a writer.
    file = io.FileIO(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise DamagedError(f"{os.path.basename(path)!r} is not a regular file. {FETCH_AGAIN}")
    return FileSource(file)


def _read_listing(path: str) -> Listing:
    with contextlib.closing(_open(path)) as source:
        check_limit("the size of the index", source.size, MAX_METADATA_BYTES)
        return decode_listing(source.read(0, source.size))


def read_directory(root: str) -> "DirectoryReader":
    if not os.path.exists(listing := os.path.join(root, LISTING)):
        raise ForeignFileError(
            f"it is a folder without a {LISTING}. Give a file, or a folder that was saved with "
            "the layout 'directory'."
        )
    return DirectoryReader(os.path.abspath(root), listing)


def _identity(root: str) -> tuple[int, int] | None:
    """What tells the present index file from each earlier one."""
    try:
        found = os.stat(os.path.join(root, LISTING))
    except OSError:
        return None
    return found.st_ino, found.st_mtime_ns


class DirectoryReader(Reader):
    layout = "directory"

    def __init__(self, root: str, path: str) -> None:
        self._identity = _identity(root)
        listing = _read_listing(path)
        super().__init__(listing.records, listing.version)
        self._root = root

    def record(self, name: str) -> Record:
        record = super().record(name)
        self._open(record).close()
        return record

    def _open(self, record: Record) -> FileSource:
        """Links are followed, as model caches are made of them; only listed bytes pass."""
        where = f"(in {record.place})"
        try:
            source = _open(os.path.join(self._root, str(record.place)))
        except (FileNotFoundError, NotADirectoryError):
            if self._was_saved_again():
                raise AccessError(
                    "it was saved again after it was opened, and the old weights are gone. Open it "
                    "again."
                ) from None
            fault = f"{where} is missing. {FETCH_AGAIN}"
            raise DamagedError(fault).in_record(record.name) from None
        if source.size != record.size:
            with contextlib.closing(source):
                pointer = re.match(rb"version \S*git-lfs", source.read(0, min(source.size, 64)))
            if pointer:
                fault = f"{where} is a git-lfs pointer. Run `git lfs pull`."
                raise ForeignFileError(fault).in_record(record.name)
            fault = f"{where} has the wrong size. {FETCH_AGAIN}"
            raise DamagedError(fault).in_record(record.name)
        return source

    def _was_saved_again(self) -> bool:
        """Another index may even have come and gone, so this goes by the file and not its text."""
        return _identity(self._root) != self._identity

    def fetch(self, pieces: Sequence[Piece]) -> None:
        for record, start, buffer in pieces:
            with contextlib.closing(self._open(record)) as source:
                source.read_into(start, [buffer])

    def locate(self, record: Record) -> tuple[memoryview, int] | None:
        with contextlib.closing(self._open(record)) as source:
            mapping = source.mapping() if record.size >= SMALLEST_MAPPING else None
        return None if mapping is None else (mapping, 0)

    def close(self) -> None:
        """Nothing stays open between reads."""
