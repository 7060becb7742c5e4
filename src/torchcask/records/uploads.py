"""Writes fsspec URLs. The old object stays until all of the new one is there."""

import contextlib
from collections.abc import Iterator
from typing import IO

from fsspec import AbstractFileSystem

from torchcask.errors import AccessError
from torchcask.records.backends import file_system, reported, retrying, scheme_of
from torchcask.records.destinations import partial_name
from torchcask.records.locations import StorageOptions

# Opening an archive for writing would empty it, and with it every other member.
_READ_ONLY = ("http", "https", "zip", "tar")
# These publish an object in one step, when its file is closed. Others may empty it on opening,
# even with `autocommit=False`.
_PUBLISHED_ON_CLOSE = ("s3", "s3a", "gs", "gcs", "hf")


def is_object_store(url: str) -> bool:
    return scheme_of(url) in _PUBLISHED_ON_CLOSE


def exists(url: str, options: StorageOptions) -> bool:
    """Whether saving to the URL would replace something."""
    with reported(url):
        fs, path = writable_file_system(url, options)
        return bool(retrying(fs.exists)(path))


def writable_file_system(url: str, options: StorageOptions) -> tuple[AbstractFileSystem, str]:
    scheme = scheme_of(url)
    if scheme in _READ_ONLY:
        raise AccessError(f"{scheme}:// can only be read. Save to a path or to an object store.")
    return file_system(url, options)


@contextlib.contextmanager
def upload(url: str, options: StorageOptions) -> Iterator[IO[bytes]]:
    """A file that becomes the URL's object if the block raises no error."""
    with reported(url):
        fs, path = writable_file_system(url, options)
        publish = _by_closing if is_object_store(url) else _by_renaming
        with publish(fs, path) as file:
            yield file


@contextlib.contextmanager
def _by_closing(fs: AbstractFileSystem, path: str) -> Iterator[IO[bytes]]:
    file = fs.open(path, "wb")
    try:
        yield file
        file.close()
    except BaseException:
        # A failure to clean up must not hide the first error.
        with contextlib.suppress(Exception):
            file.discard()
        # fsspec closes an open file when it is garbage collected, which would publish it.
        file.closed = True
        raise


@contextlib.contextmanager
def _by_renaming(fs: AbstractFileSystem, path: str) -> Iterator[IO[bytes]]:
    if fs.isdir(path):  # `mv` would put the file inside the folder.
        raise AccessError("it is a folder. Give the name of a file.")
    folder, slash, _ = path.rpartition("/")
    partial = folder + slash + partial_name()
    try:
        with fs.open(partial, "wb") as file:
            yield file
        fs.mv(partial, path)
    except BaseException:
        with contextlib.suppress(Exception):
            fs.rm_file(partial)
        raise
