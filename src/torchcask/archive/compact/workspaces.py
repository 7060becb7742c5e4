"""What a thread needs to encode or decode a block, kept for the next block.

Made anew each time, these take a fifth of a load: zstd asks the processor what it can do, which is
slow in a virtual machine, and `malloc` hands large blocks back to the system.
"""

import contextlib
import functools
import weakref
from collections import deque
from collections.abc import Iterator

import zstandard

from torchcask.records.interface import ALIGNMENT
from torchcask.records.memory import allocate, allocate_many
from torchcask.schema.compact import COMPACT_BLOCK

# Little more than zstd's entropy coder. In weights, matches are chance, and cost room and time.
_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, compression_level=1, window_log=17, hash_log=6, min_match=7
)
# Only the pages that get used cost memory.
_SCRATCH_BYTES = 8 * COMPACT_BLOCK


class Workspace:
    """For one thread at a time."""

    def __init__(self) -> None:
        (self._memory,) = allocate_many([_SCRATCH_BYTES])
        self._used = 0

    @functools.cached_property
    def compressor(self) -> zstandard.ZstdCompressor:
        return zstandard.ZstdCompressor(compression_params=_PARAMETERS)

    @functools.cached_property
    def decompressor(self) -> zstandard.ZstdDecompressor:
        return zstandard.ZstdDecompressor(max_window_size=COMPACT_BLOCK)

    def scratch(self, size: int) -> memoryview:
        """Memory until the end of the `with` block around the call."""
        start = self._used
        if start + size > len(self._memory):
            return allocate(size)
        self._used += size + -size % ALIGNMENT
        return self._memory[start : start + size]

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        used = self._used
        try:
            yield
        finally:
            self._used = used


class Workspaces:
    """As many as have been in use at once."""

    def __init__(self) -> None:
        self._idle: deque[Workspace] = deque()

    @contextlib.contextmanager
    def lend(self) -> Iterator[Workspace]:
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = Workspace()
        try:
            with workspace.scope():
                yield workspace
        finally:
            self._idle.append(workspace)


_in_use: weakref.WeakValueDictionary[str, Workspaces] = weakref.WeakValueDictionary()


def shared_workspaces() -> Workspaces:
    """One pool for all open files, such as a thousand shards. Its memory goes with the last."""
    return _in_use.setdefault("pool", Workspaces())
