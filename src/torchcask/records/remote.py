"""Reads fsspec URLs, in few requests."""

import bisect
import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import fsspec

from torchcask.errors import FolderError
from torchcask.records.backends import Part, file_system, reported, retrying, scheme_of
from torchcask.records.locations import Address, StorageOptions
from torchcask.records.ranges import joined
from torchcask.records.sources import HEAD, Source, ended_early

# The index, the manifest and the graphs are at the end, and this many bytes usually hold them all.
_TAIL = 512 << 10
# A gap of this size takes less time to transfer than another request does to start.
_JOINED_GAP = 64 << 10
# Like the asynchronous back ends, these give each read a connection or a handle of its own. Others,
# such as `ftp` and `tar`, share one.
_THREAD_SAFE = ("hf", "hdfs", "local", "memory")


class RemoteObject(Protocol):
    """One object on a server. `concurrency` is how many requests are worth running at once."""

    concurrency: int

    def first_part(self, size: int) -> Part:
        """The object's size, with about `size` of its first bytes if they cost nothing more."""

    def part(self, start: int, end: int) -> Part:
        """The bytes from `start` to `end`. A server may send more than that, or fewer."""


class _FsspecObject:
    """The `RemoteObject` for every scheme but http and https."""

    def __init__(self, url: str, options: StorageOptions) -> None:
        self._fs, self._path = retrying(file_system)(url, options)
        self._size = 0
        is_thread_safe = self._fs.async_impl or scheme_of(url) in _THREAD_SAFE
        self.concurrency = 8 if is_thread_safe else 1
        self._lock = contextlib.nullcontext() if is_thread_safe else threading.Lock()
        # The default `cat_file` opens a file that reads megabytes ahead, unless it has no cache.
        has_default_cat = type(self._fs).cat_file is fsspec.AbstractFileSystem.cat_file
        reads_ahead = has_default_cat and not self._fs.async_impl
        self._cat_options = {"cache_type": "none"} if reads_ahead else {}

    @retrying
    def first_part(self, size: int) -> Part:
        info = self._fs.info(self._path)
        if info["type"] == "directory":
            raise FolderError("it is a folder. Give a file in it.")
        # An object whose size the server does not tell is fetched whole, like a small one.
        self._size = info["size"] or 0
        if self._size > _TAIL:
            return Part(start=0, data=b"", total=self._size)
        data = self._fs.cat_file(self._path)
        return Part(start=0, data=data, total=len(data))

    @retrying
    def part(self, start: int, end: int) -> Part:
        with self._lock:
            data = self._fs.cat_file(self._path, start=start, end=end, **self._cat_options)
        # A back end may ignore the range.
        is_whole = len(data) == self._size
        return Part(start=0 if is_whole else start, data=data, total=self._size)


def _open_object(url: str, options: StorageOptions) -> RemoteObject:
    if scheme_of(url) not in ("http", "https"):
        return _FsspecObject(url, options)
    # aiohttp is optional. If it is missing, this raises an error that says what to install.
    fsspec.get_filesystem_class("http")
    from torchcask.records.http import HttpObject

    return HttpObject(url, options)


class _Held(threading.local):
    """What one thread holds in a `holding` block. The parts are sorted, and do not overlap."""

    parts: Sequence[Part] = ()


class RemoteSource(Source):
    """Reads an object by ranged requests.

    The object may be replaced between two requests. Every record is checked against the one index
    that was read first, so bytes of two objects cannot be mixed unnoticed.
    """

    is_remote = True

    def __init__(self, url: str, options: StorageOptions) -> None:
        self._url = url
        self.address = Address(url, options)
        self._held = _Held()
        self._kept = Part(start=0, data=b"", total=0)
        with reported(url):
            self._object = _open_object(url, options)
            head = self._object.first_part(HEAD)
        self.concurrency = self._object.concurrency
        self.size = head.total
        self._head_and_tail = [head]
        if len(head.data) < self.size:
            tail = self._request(max(self.size - _TAIL, 0), self.size)
            self._head_and_tail.append(tail)

    def _request(self, start: int, end: int) -> Part:
        """A part that covers the range, also from a server that sends less than it is asked for."""
        with reported(self._url):
            part = self._object.part(start, end)
            while part.data and part.start <= start <= part.end < end:
                more = self._object.part(part.end, end)
                if more.start != part.end or not more.data:
                    break
                part = part._replace(data=part.data + more.data)
        if not part.covers(start, end):
            raise ended_early(end)
        return part

    def _in_memory(self, start: int, end: int) -> Part | None:
        """A part that covers the range and has already been fetched, if there is one."""
        candidates = [*self._head_and_tail, self._kept]
        held = self._held.parts
        # Of the held parts, only the last that does not start after the range can cover it.
        after = bisect.bisect_right(held, start, key=lambda part: part.start)
        if after:
            candidates.append(held[after - 1])
        return next((part for part in candidates if part.covers(start, end)), None)

    def has(self, wanted: range) -> bool:
        return not wanted or self._in_memory(wanted.start, wanted.stop) is not None

    def keep(self, wanted: range) -> None:
        if wanted:
            self._kept = self._request(wanted.start, wanted.stop)

    @contextlib.contextmanager
    def holding(self, ranges: Iterable[range]) -> Iterator[None]:
        missing = joined((wanted for wanted in ranges if not self.has(wanted)), _JOINED_GAP)
        held_before = self._held.parts
        if missing:
            self._held.parts = [self._request(wanted.start, wanted.stop) for wanted in missing]
        try:
            yield
        finally:
            self._held.parts = held_before

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        """Each buffer costs a request, unless the caller is `holding` its bytes."""
        for buffer in filter(len, buffers):
            end = offset + len(buffer)
            part = self._in_memory(offset, end) or self._request(offset, end)
            buffer[:] = memoryview(part.data)[offset - part.start : end - part.start]
            offset = end
