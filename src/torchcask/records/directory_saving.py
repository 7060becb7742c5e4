"""Writes the `directory` layout, so that it always holds the old program or the whole new one.

A save takes five steps:

1. It writes the records into a staging folder of its own.
2. It writes a journal there, which lists the files that it will add and those that it will remove.
3. It moves the records in. Each file is named after its contents, so this changes no file that the
   old index lists.
4. It replaces the index. This is the one step that turns the old program into the new.
5. It removes the journal's files that are no longer needed, and the staging folder. If the process
   is killed first, a later save does this.
"""

import contextlib
import io
import os
import posixpath
import shutil
from collections.abc import Iterator, Sequence

from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from torchcask.errors import AccessError, CaskError
from torchcask.records import platform
from torchcask.records.destinations import Sink, replacing
from torchcask.records.directory import DirectoryReader, read_listing
from torchcask.records.interface import Reader, Record, Writer
from torchcask.records.listing import FOLDER, LISTING, SIGNATURE, encode_listing
from torchcask.records.staging import is_abandoned, new_staging, stagings

# A journal is an index in which each record's name starts with one of these.
_ADDED = "new/"
_REMOVED = "old/"


class DirectoryWriter(Writer):
    """Until `finish`, the `place` of each of its records is the path of the staged file."""

    def __init__(self, root: str, staging: str) -> None:
        super().__init__()
        self._root = root
        self._staging = staging
        index = os.path.join(root, LISTING)
        self._old_index = os.stat(index) if os.path.exists(index) else None

    def _store(self, name: str, blocks: Iterator[memoryview]) -> str:
        path = os.path.join(self._staging, str(len(self.records)))
        with io.FileIO(path, "x") as file:
            if self._old_index:
                platform.inherit_permissions(file, self._old_index)
            sink = Sink(file, on_disk=True)
            for block in blocks:
                sink.write(block)
            # Writing the journal completes this for all records at once.
            platform.sync_to_drive(file.fileno())
        return path

    def finish(self) -> None:
        records = [replace(record, place=_path_by_content(record)) for record in self.records]
        self._write_journal(records)
        for staged, record in zip(self.records, records, strict=True):
            path = _path_inside(self._root, str(record.place))
            os.makedirs(os.path.dirname(path), exist_ok=True)
            platform.replace_file(str(staged.place), path)
        for folder in {posixpath.dirname(str(record.place)) for record in records}:
            platform.sync_folder(platform.join_path(self._root, folder))
        _write_listing(self._root, records)

    def _write_journal(self, records: Sequence[Record]) -> None:
        """Tells other savers which files this save is about, even if it is cut short."""
        paths = {record.place for record in records}
        added = [replace(record, name=_ADDED + record.name) for record in records]
        removed = [
            replace(record, name=_REMOVED + record.name)
            for record in _removable_records(self._root)
            if record.place not in paths
        ]
        _write_listing(self._staging, added + removed)


@contextlib.contextmanager
def write_directory(path: str) -> Iterator[DirectoryWriter]:
    """A writer whose files are removed after the block, unless it has finished."""
    root = os.path.realpath(path)
    with _locked(root) as is_new:
        _refuse_foreign_index(root)
        for abandoned in filter(is_abandoned, stagings(root)):
            _sweep(root, abandoned)
        staging = new_staging(root)
        try:
            yield DirectoryWriter(root, staging)
        finally:
            _sweep(root, staging)
            if is_new:
                _remove_if_empty(root)
    platform.sync_folder(os.path.dirname(root))


@contextlib.contextmanager
def _locked(root: str) -> Iterator[bool]:
    """Keeps other savers waiting. Makes the folder if it is missing, and yields whether it was."""
    while True:
        try:
            os.mkdir(root)
            is_new = True
        except FileExistsError:
            is_new = False
        with platform.locked_folder(root) as still_exists:
            # A saver that made the folder and then failed has removed it again.
            if still_exists:
                yield is_new
                return


def _refuse_foreign_index(root: str) -> None:
    index = os.path.join(root, LISTING)
    if not os.path.lexists(index):
        return
    with open(index, "rb") as file:
        if os.path.islink(index) or file.read(len(SIGNATURE)) != SIGNATURE:
            raise AccessError(f"its {LISTING} is not ours. Move it, or save elsewhere.")


def _write_listing(folder: str, records: Sequence[Record]) -> None:
    with replacing(os.path.join(folder, LISTING)) as file:
        Sink(file).write(encode_listing(records))


def _path_by_content(record: Record) -> str:
    """The path that the index gives for a record's file."""
    stem, extension = posixpath.splitext(record.name)
    return f"{FOLDER}{stem}-{xxh3_64_hexdigest(record.checksums)}{extension}"


def _path_inside(root: str, relative: str) -> str:
    """The full path of a record's file. It is refused if a link leads its folder elsewhere."""
    path = platform.join_path(root, relative)
    if platform.has_links(os.path.dirname(path)):
        raise AccessError(f"the folder of {relative!r} is a link. Save to a new directory.")
    return path


def _removable_records(root: str) -> list[Record]:
    """The records of the present index, except those whose files may now be the user's.

    A file that is not named after its contents, as in an unpacked zip, must pass its checksums.
    """
    try:
        reader = DirectoryReader(root)
    except (CaskError, OSError):
        return []
    return [
        record
        for record in reader.records.values()
        if record.place == _path_by_content(record) or _is_intact(reader, record)
    ]


def _is_intact(reader: Reader, record: Record) -> bool:
    try:
        return sum(map(len, reader.stream(record.name))) == record.size
    except (CaskError, OSError):
        return False


def _read_journal(staging: str) -> list[Record]:
    try:
        return read_listing(staging).records
    except (CaskError, OSError):
        return []


def _needed_paths(root: str, ignored_staging: str) -> set[str]:
    """The files that the index lists, or that another running saver is about to list."""
    records: list[Record] = []
    # The journals are read first, since a saver removes its own only after it replaces the index.
    for staging in stagings(root):
        if staging != ignored_staging and not is_abandoned(staging):
            records += [each for each in _read_journal(staging) if each.name.startswith(_ADDED)]
    if os.path.exists(os.path.join(root, LISTING)):
        records += read_listing(root).records
    return {str(record.place) for record in records}


def _sweep(root: str, staging: str) -> None:
    """Removes a staging folder, and the files in its journal that are not needed."""
    with contextlib.suppress(CaskError, OSError):
        unneeded = _move_unneeded_files(root, staging)
        # If there is another saver, it may be about to move its files into the empty folders.
        if stagings(root) == [staging]:
            for folder in {posixpath.dirname(path) for path in unneeded}:
                _remove_if_empty(platform.join_path(root, folder))
            _remove_if_empty(platform.join_path(root, FOLDER))
    shutil.rmtree(staging, ignore_errors=True)


def _move_unneeded_files(root: str, staging: str) -> list[str]:
    """Moves the journal's files that are not needed into the staging folder, and lists them."""
    needed = _needed_paths(root, staging)
    unneeded = [str(each.place) for each in _read_journal(staging) if each.place not in needed]
    moved = {path: os.path.join(staging, f"old-{number}") for number, path in enumerate(unneeded)}
    for path, moved_path in moved.items():
        with contextlib.suppress(OSError):
            os.replace(_path_inside(root, path), moved_path)
    # Meanwhile, a saver on another host may have come to need one, for a weight that is unchanged.
    for path in moved.keys() & _needed_paths(root, staging):
        with contextlib.suppress(OSError):
            os.replace(moved[path], _path_inside(root, path))
    return unneeded


def _remove_if_empty(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(folder)
