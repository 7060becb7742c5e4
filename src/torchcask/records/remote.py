"""Reading and writing fsspec URLs."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import IO, Any

import fsspec

from torchcask.errors import AccessError, CaskError
from torchcask.records.locations import StorageOptions, without_secrets
from torchcask.records.sources import Source, ended_early

CONNECT_SECONDS = 30
SILENCE_SECONDS = 60
# The index, the manifest and the graphs are at the end: one request usually brings them all.
_TAIL = 512 << 10


@contextlib.contextmanager
def _reported(url: str) -> Iterator[None]:
    """Each back end has its own errors, and they quote the URL with its credentials."""
    try:
        yield
    except CaskError:
        raise
    except Exception as error:
        cause = error.__cause__ or error
        text = without_secrets(f"{type(cause).__name__}: {cause}".rstrip(": ."), url)
        if isinstance(error, ImportError):
            text, advice = str(error).rstrip("."), "Install that fsspec back end."
        elif isinstance(cause, FileNotFoundError):
            text, advice = "there is no such object", "Check the URL."
        else:
            advice = "Check the URL, the connection and `storage_options`."
        raise AccessError(f"{text}. {advice}") from None


def _file_system(url: str, options: StorageOptions) -> tuple[Any, str]:
    options = dict(options or {})
    if url.startswith(("http://", "https://")) and "timeout" not in options.get(
        "client_kwargs", {}
    ):
        fsspec.get_filesystem_class("http")  # names what to install, if that is missing
        from aiohttp import ClientTimeout

        # aiohttp's default bounds the whole transfer, and not a silence.
        silence = options.get("timeout", SILENCE_SECONDS)
        if not isinstance(silence, ClientTimeout):
            options["timeout"] = ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=silence)
    fs, path = fsspec.core.url_to_fs(url, **options)
    fs.invalidate_cache(path)
    return fs, path


def exists(url: str, options: StorageOptions) -> bool:
    with _reported(url):
        fs, path = _file_system(url, options)
        return bool(fs.exists(path))


class RemoteSource(Source):
    """Ranged requests. All are checked against one index, so no two objects can mix."""

    concurrency = 8

    def __init__(self, url: str, options: StorageOptions) -> None:
        self._url = url
        with _reported(url):
            self._fs, self._path = _file_system(url, options)
            info = self._fs.info(self._path)
            if info["type"] == "directory":
                raise AccessError("it is a folder. Download it, or store it as a cask or a zip.")
            size = info["size"] or 0  # a server need not tell
            start = max(size - _TAIL, 0)
            bounds = {"start": start, "end": size} if start else {}
            self._tail = self._fs.cat_file(self._path, **bounds)
        # A server that ignores Range has now sent everything.
        self.size = size if start and len(self._tail) == _TAIL else len(self._tail)

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        size = sum(map(len, buffers))
        if (at := offset - (self.size - len(self._tail))) >= 0 or not size:
            data = memoryview(self._tail)[at : at + size]
        else:
            with _reported(self._url):
                data = memoryview(self._fs.cat_file(self._path, start=offset, end=offset + size))
            if len(data) == self.size:
                data = data[offset : offset + size]
        if len(data) != size:
            raise ended_early(offset + size)
        for buffer in buffers:
            buffer[:], data = data[: len(buffer)], data[len(buffer) :]


@contextlib.contextmanager
def upload(url: str, options: StorageOptions) -> Iterator[IO[bytes]]:
    """The object appears only once all of it is there."""
    with _reported(url):
        fs, path = _file_system(url, options)
        file = fs.open(path, "wb", autocommit=False)
        try:
            yield file
            file.close()
            file.commit()
        except BaseException:
            with contextlib.suppress(Exception):  # the first error is the one to tell
                file.discard()
            with contextlib.suppress(AttributeError):
                file.closed = True  # or it would be flushed when collected
            raise
