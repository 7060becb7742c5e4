"""The standard streams, when they are full or closed. Exit status 1 must keep its meaning."""

import contextlib
import io
import os
import sys
from typing import Any, TextIO


class OutputError(Exception):
    """Not an OSError, which would be taken for a fault of the file that is being read."""

    def __init__(self, cause: OSError) -> None:
        super().__init__(cause.strerror)
        self.reader_left = isinstance(cause, BrokenPipeError)


class _Stream(io.FileIO):
    is_lost = False
    must_arrive = False

    def write(self, data: Any, /) -> int:
        try:
            return len(data) if self.is_lost else super().write(data)
        except OSError as error:
            self.is_lost = True  # so that nothing fails again at exit
            if self.must_arrive:
                raise OutputError(error) from None
            return len(data)


def _guarded(old: TextIO | None, must_arrive: bool) -> TextIO:
    # Python has no stream for a descriptor that was closed: whoever did that wants no output.
    raw = _Stream(old.fileno(), "w", closefd=False) if old else _Stream(os.devnull, "w")
    raw.must_arrive = must_arrive
    return io.TextIOWrapper(
        io.BufferedWriter(raw),
        old.encoding if old else "utf-8",
        "backslashreplace",
        line_buffering=raw.isatty() or not must_arrive,
    )


def guard_streams() -> None:
    """A failed write to stdout raises `OutputError`. One to stderr has nowhere to be told."""
    with contextlib.suppress(io.UnsupportedOperation):  # a caller has put its own in their place
        sys.stdout = _guarded(sys.stdout, must_arrive=True)
        sys.stderr = _guarded(sys.stderr, must_arrive=False)
