"""Picks the Reader by a file's content, and the Writer by the layout's name."""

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
    target = resolve(src, "read")
    if not isinstance(target, str):
        return sources.from_object(target)
    if not is_url(target):
        return sources.from_path(target)
    from torchcask.records.remote import RemoteSource

    return RemoteSource(target, options)


def open_reader(src: Location, options: StorageOptions = None) -> Reader:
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
    head = source.read(0, min(source.size, sources.HEAD))
    for framing in FRAMINGS.values():
        if head.startswith(framing.magic):
            return PackedReader(source, framing, head)
    if head.startswith(b"PK"):
        from torchcask.records.zips import ZipReader

        return ZipReader(source)
    from torchcask.records.foreign import foreign_file

    raise foreign_file(bytes(head))


@contextlib.contextmanager
def open_writer(dest: Location, layout: str, options: StorageOptions = None) -> Iterator[Writer]:
    """The destination changes only if the block ends well."""
    from torchcask.records.destinations import open_sink

    with contextlib.ExitStack() as stack:
        writer: Writer
        if layout == "directory":
            from torchcask.records.directory_saving import write_directory

            target = resolve(dest, "write")
            if not isinstance(target, str) or is_url(target):
                raise UsageError("the layout 'directory' needs a local path. Use 'cask' or 'zip'.")
            writer = stack.enter_context(write_directory(target))
        elif layout in FRAMINGS:
            writer = PackedWriter(stack.enter_context(open_sink(dest, options)), FRAMINGS[layout])
        else:
            from torchcask.records.zips import ZipWriter

            sink = stack.enter_context(open_sink(dest, options))
            writer = ZipWriter(sink, deflate=layout == "zip-deflated")
            stack.callback(writer.abandon)
        yield writer
        writer.finish()
