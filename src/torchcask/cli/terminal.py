"""All that the command shows. Text from a file stays text: no markup, no control characters."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

from torchcask.errors import printable
from torchcask.records.interface import Progress

_LONGEST_CELL = 70


def say(lines: Iterable[str]) -> None:
    for line in lines:
        print(printable(line))


def complain(label: str, message: object) -> None:
    print(printable(f"{label}: {message}"), file=sys.stderr)


def note(message: str) -> None:
    complain("note", message)


def byte_size(count: int) -> str:
    for unit, size in (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"


def shortened(text: str) -> str:
    if len(text) <= _LONGEST_CELL:
        return text
    return f"{text[:_LONGEST_CELL]}... ({len(text):,} characters)"


def table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> Iterator[str]:
    """The rows, indented, in columns. Those numbered in `right` are aligned right."""
    widths = [min(max(map(len, column)), _LONGEST_CELL) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [
            cell.rjust(widths[column]) if column in right else cell.ljust(widths[column])
            for column, cell in enumerate(row)
        ]
        yield "  " + "  ".join(cells).rstrip()


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int], Progress]]:
    """A function to tell the total to. In a pipe it shows nothing."""
    if not sys.stderr.isatty():
        yield lambda _total: lambda _count: None
        return
    from rich import console, progress

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(
        *columns, console=console.Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(printable(label), total=None)

        def start(total: int) -> Progress:
            bar.update(task, total=total)
            return lambda count: bar.advance(task, count)

        yield start
