"""Reading fsspec URLs, in few requests."""

import bisect
import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import fsspec

from torchcask.errors import AccessError
from torchcask.records.backends import file_system, reported, retrying, scheme_of
from torchcask.records.locations import StorageOptions
from torchcask.records.sources import HEAD, Part, Source, ended_early

# The index, the manifest and the graphs are at the end: one request usually brings them all.
_TAIL = 512 << 10
# A gap of this size takes less time to transfer than another request does to start.
_JOINED_GAP = 64 << 10
# Besides the asynchronous back ends, these give each read a connection or a handle of its own.
# Others share one, as `ftp` and `tar` do.
_THREAD_SAFE = ("hf", "hdfs", "local", "memory")


class RemoteObject(Protocol):
    concurrency: int

    def first_part(self, size: int) -> Part:
        """Some of the object, about `size` bytes if that costs nothing more; and its size."""

    def part(self, start: int, end: int) -> Part:
        """It may hold more than was asked for."""


class _FsspecObject:
    def __init__(self, url: str, options: StorageOptions) -> None:
        self._fs, self._path = retrying(file_system)(url, options)
        is_safe = self._fs.async_impl or scheme_of(url) in _THREAD_SAFE
        self.concurrency = 8 if is_safe else 1
        self._turn = contextlib.nullcontext() if is_safe else threading.Lock()
        # Without this, `cat_file` opens a file that reads megabytes ahead.
        is_buffered = type(self._fs).cat_file is fsspec.AbstractFileSystem.cat_file
        self._settings = {"cache_type": "none"} if is_buffered and not self._fs.async_impl else {}
        self._size = 0

    @retrying
    def first_part(self, size: int) -> Part:
        info = self._fs.info(self._path)
        if info["type"] == "directory":
            raise AccessError("it is a folder. Download it, or store it as a cask or a zip.")
        self._size = info["size"] or 0  # a server need not tell
        if self._size > _TAIL:
            return Part(0, b"", self._size)
        data = self._fs.cat_file(self._path)
        return Part(0, data, len(data))

    @retrying
    def part(self, start: int, end: int) -> Part:
        with self._turn:
            data = self._fs.cat_file(self._path, start=start, end=end, **self._settings)
        return Part(0 if len(data) == self._size else start, data, self._size)


def _open_object(url: str, options: StorageOptions) -> RemoteObject:
    if scheme_of(url) not in ("http", "https"):
        return _FsspecObject(url, options)
    fsspec.get_filesystem_class("http")  # names what to install, if that is missing
    from torchcask.records.http import HttpObject

    return HttpObject(url, options)


class _Held(threading.local):
    parts: Sequence[Part] = ()  # in order, and apart


class RemoteSource(Source):
    """Ranged requests. All are checked against one index, so no two objects can mix."""

    is_remote = True

    def __init__(self, url: str, options: StorageOptions) -> None:
        self._url = url
        self._held = _Held()
        self._kept = Part(0, b"", 0)
        with reported(url):
            self._object = _open_object(url, options)
            head = self._object.first_part(HEAD)
        self.concurrency = self._object.concurrency
        self.size = head.total
        self._ends = [head]
        if len(head.data) < self.size:
            self._ends.append(self._request(max(self.size - _TAIL, 0), self.size))

    def _request(self, start: int, end: int) -> Part:
        with reported(self._url):
            part = self._object.part(start, end)
            # A server may send less than it was asked for.
            while part.data and part.start <= start <= part.end < end:
                more = self._object.part(part.end, end)
                if more.start != part.end or not more.data:
                    break
                part = part._replace(data=part.data + more.data)
        if not part.covers(start, end):
            raise ended_early(end)
        return part

    def _at_hand(self, start: int, end: int) -> Part | None:
        held = self._held.parts
        after = bisect.bisect_right(held, start, key=lambda part: part.start)
        nearby = (*self._ends, self._kept, *held[max(after - 1, 0) : after])
        return next((part for part in nearby if part.covers(start, end)), None)

    def has(self, wanted: range) -> bool:
        return not wanted or self._at_hand(wanted.start, wanted.stop) is not None

    def keep(self, wanted: range) -> None:
        if wanted:
            self._kept = self._request(wanted.start, wanted.stop)

    @contextlib.contextmanager
    def holding(self, ranges: Iterable[range]) -> Iterator[None]:
        runs: list[range] = []
        for wanted in sorted(ranges, key=lambda wanted: wanted.start):
            if self.has(wanted):
                continue
            if runs and wanted.start - runs[-1].stop <= _JOINED_GAP:
                runs[-1] = range(runs[-1].start, max(runs[-1].stop, wanted.stop))
            else:
                runs.append(wanted)
        before = self._held.parts
        if runs:
            self._held.parts = [self._request(run.start, run.stop) for run in runs]
        try:
            yield
        finally:
            self._held.parts = before

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        """Each buffer is a request, unless the caller is `holding` them."""
        for buffer in filter(len, buffers):
            end = offset + len(buffer)
            part = self._at_hand(offset, end) or self._request(offset, end)
            buffer[:] = memoryview(part.data)[offset - part.start : end - part.start]
            offset = end
