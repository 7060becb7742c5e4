"""Picks the Reader by a file's content, and the Writer by the layout's name.

Loading a local cask has to be quick, so what it does not need is imported where it is used.
"""

import contextlib
import importlib
import os
from collections.abc import Iterator

from torchcask.errors import FolderError, NotFoundError, UsageError, about
from torchcask.records import sources
from torchcask.records.interface import Reader, Writer
from torchcask.records.locations import (
    SHARDS_INDEX,
    Address,
    Location,
    StorageOptions,
    display_name,
    inside,
    is_url,
    resolve,
)
from torchcask.records.packed import FRAMINGS, PackedReader, PackedWriter

LAYOUTS = ("cask", "zip", "zip-deflated", "directory", "protobuf")
_WRITER_MODULES = {"zip": ["zipped"], "zip-deflated": ["zipped"], "directory": ["directory_saving"]}


def open_source(src: Location, options: StorageOptions = None) -> sources.Source:
    """The bytes of a file, whatever they are. Of a sharded checkpoint, those of its index."""
    target = resolve(src, "read")
    if not isinstance(target, str):
        return sources.from_object(target)
    if not is_url(target):
        return sources.from_path(inside(target, SHARDS_INDEX) if os.path.isdir(target) else target)
    from torchcask.records.remote import RemoteSource

    if not target.partition("?")[0].endswith("/"):
        with contextlib.suppress(FolderError):
            return RemoteSource(target, options)
    try:
        return RemoteSource(inside(target, SHARDS_INDEX), options)
    except NotFoundError:
        raise NotFoundError(
            f"it is a folder without the {SHARDS_INDEX} of a finished, sharded checkpoint. If it "
            "has the layout 'directory', download it, or store it as a cask or a zip."
        ) from None


def open_beside(address: Address | None, name: str) -> sources.Source:
    """One of the files that an index lists in its own folder. Errors name that file."""
    if address is None:
        raise UsageError("it is the index of several files. Give its path, or its folder's.")
    path, options = address.beside(name)
    with about(display_name(path)):
        source = open_source(path, options) if is_url(path) else sources.ReopenedSource(path)
    source.address = Address(path, options)
    return source


def is_directory(target: object) -> bool:
    """Whether it is a local folder, other than a sharded checkpoint's."""
    if not isinstance(target, str) or not os.path.isdir(target):
        return False
    from torchcask.records.listing import LISTING

    names = os.listdir(target)
    return LISTING in names or SHARDS_INDEX not in names


def open_reader(src: Location, options: StorageOptions = None) -> Reader:
    """The records of a file or directory in any layout."""
    target = resolve(src, "read")
    if is_directory(target):
        from torchcask.records.directory import read_directory

        return read_directory(str(target))
    source = open_source(target, options)
    try:
        return read_source(source)
    except BaseException:
        source.close()
        raise


def read_source(source: sources.Source) -> Reader:
    """The records in a source. Closing the reader closes the source."""
    head = source.read(0, min(source.size, sources.HEAD))
    for framing in FRAMINGS.values():
        if head.startswith(framing.magic):
            return PackedReader(source, framing, head)
    from torchcask.records.foreign import foreign_file, is_safetensors

    if head.startswith(b"PK") and not is_safetensors(bytes(head)):
        from torchcask.records.zipped import ZipReader

        return ZipReader(source)
    raise foreign_file(bytes(head))


def import_writer(dest: Location, layout: str) -> None:
    """Imports what `open_writer` will. A fork while another thread imports can hang the child."""
    target = resolve(dest, "write")
    modules = ["destinations", *_WRITER_MODULES.get(layout, ())]
    if isinstance(target, str) and is_url(target):
        modules.append("uploads")
    for module in modules:
        importlib.import_module(f"torchcask.records.{module}")


@contextlib.contextmanager
def open_writer(dest: Location, layout: str, options: StorageOptions = None) -> Iterator[Writer]:
    """A writer that is finished after the block. If the block raises, the old file stays."""
    if layout == "directory":
        opened = _directory_writer(dest)
    else:
        opened = _file_writer(dest, layout, options)
    with opened as writer:
        yield writer
        writer.finish()


def _directory_writer(dest: Location) -> contextlib.AbstractContextManager[Writer]:
    from torchcask.records.directory_saving import write_directory

    target = resolve(dest, "write")
    if not isinstance(target, str) or is_url(target):
        raise UsageError("the layout 'directory' needs a local path. Use 'cask' or 'zip'.")
    return write_directory(target)


@contextlib.contextmanager
def _file_writer(dest: Location, layout: str, options: StorageOptions) -> Iterator[Writer]:
    from torchcask.records.destinations import open_sink

    with open_sink(dest, options) as sink:
        if layout in FRAMINGS:
            yield PackedWriter(sink, FRAMINGS[layout])
            return
        from torchcask.records.zipped import ZipWriter

        writer = ZipWriter(sink, deflate=layout == "zip-deflated")
        try:
            yield writer
        finally:
            writer.zip.abandon()
