"""Writing fsspec URLs. The old object stays until all of the new one is there."""

import contextlib
from collections.abc import Iterator
from typing import IO, Any

from torchcask.errors import AccessError
from torchcask.records.backends import file_system, reported, retrying, scheme_of
from torchcask.records.destinations import partial_name
from torchcask.records.locations import StorageOptions

# These publish an object in one step, when its file is closed. Others may empty it on opening,
# even with `autocommit=False`.
_PUBLISHED_ON_CLOSE = ("s3", "s3a", "gs", "gcs", "hf")


def exists(url: str, options: StorageOptions) -> bool:
    with reported(url):
        fs, path = _writable(url, options)
        return bool(retrying(fs.exists)(path))


def _writable(url: str, options: StorageOptions) -> tuple[Any, str]:
    # Opening an archive for writing would empty it, and with it every other member.
    if scheme_of(url) in ("http", "https", "zip", "tar"):
        raise AccessError(
            f"{scheme_of(url)}:// can only be read. Save to a path or to an object store."
        )
    return file_system(url, options)


@contextlib.contextmanager
def upload(url: str, options: StorageOptions) -> Iterator[IO[bytes]]:
    with reported(url):
        fs, path = _writable(url, options)
        publish = _on_close if scheme_of(url) in _PUBLISHED_ON_CLOSE else _by_renaming
        with publish(fs, path) as file:
            yield file


@contextlib.contextmanager
def _on_close(fs: Any, path: str) -> Iterator[IO[bytes]]:
    file = fs.open(path, "wb")
    try:
        yield file
        file.close()
    except BaseException:
        with contextlib.suppress(Exception):  # the first error is the one to tell
            file.discard()
        file.closed = True  # or it would be published when collected
        raise


@contextlib.contextmanager
def _by_renaming(fs: Any, path: str) -> Iterator[IO[bytes]]:
    if fs.isdir(path):  # a move would put the file inside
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
