"""Picks the Reader by a file's content, and the Writer by the layout's name.

Loading a local cask has to be quick, so what it does not need is imported where it is used.
"""

import contextlib
import os
from collections.abc import Iterator

from torchcask.errors import UsageError
from torchcask.records import sources
from torchcask.records.interface import Reader, Writer
from torchcask.records.locations import Location, StorageOptions, is_url, resolve
from torchcask.records.packed import FRAMINGS, PackedReader, PackedWriter

LAYOUTS = ("cask", "zip", "zip-deflated", "directory", "protobuf")


def open_source(src: Location, options: StorageOptions = None) -> sources.Source:
    """The bytes of a file, whatever they are."""
    target = resolve(src, "read")
    if not isinstance(target, str):
        return sources.from_object(target)
    if not is_url(target):
        return sources.from_path(target)
    from torchcask.records.remote import RemoteSource

    return RemoteSource(target, options)


def open_reader(src: Location, options: StorageOptions = None) -> Reader:
    """The records of a file or directory in any layout."""
    target = resolve(src, "read")
    if isinstance(target, str) and os.path.isdir(target):
        from torchcask.records.directory import read_directory

        return read_directory(target)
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
    if head.startswith(b"PK"):
        from torchcask.records.zipped import ZipReader

        return ZipReader(source)
    from torchcask.records.foreign import foreign_file

    raise foreign_file(bytes(head))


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
            writer.abandon()
