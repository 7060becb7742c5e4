"""The files that travel with a model: from the caller's bytes, text and paths to records."""

import contextlib
import functools
import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from msgspec.structs import replace

from torchcask.archive.store import Store
from torchcask.errors import AccessError, UnsupportedError, UsageError, placed
from torchcask.limits import MAX_PATH_DEPTH, check_limit
from torchcask.records.interface import BLOCK
from torchcask.records.locations import Location, resolve
from torchcask.schema.contents import Blocks, Contents
from torchcask.schema.manifest import Attachment, file_record

Files: TypeAlias = Mapping[str, bytes | bytearray | memoryview | str | os.PathLike[str]]
# A file up to this size is read in one go, so that a log that grows meanwhile does no harm.
_READ_AT_ONCE = 1 << 20
# So many of those bytes are held at most. Later files are read as they are written.
_HELD_BYTES = 64 << 20


class File(NamedTuple):
    name: str
    size: int
    blocks: Blocks


def in_memory(name: str, data: bytes | memoryview) -> File:
    return File(name, len(data), lambda: [data])


def stored_files(store: Store) -> list[File]:
    return [
        File(file.name, file.size, functools.partial(store.stream, file_record(index)))
        for index, file in enumerate(store.manifest.files)
    ]


def with_files(contents: Contents, files: Sequence[File]) -> Contents:
    table = tuple(Attachment(file.name, file.size) for file in files)
    payloads = {file_record(index): file.blocks for index, file in enumerate(files)}
    return replace(
        contents,
        manifest=replace(contents.manifest, files=table),
        payloads={**contents.payloads, **payloads},
    )


def given_files(files: Files, dest: Location) -> list[File]:
    """What the caller's `files=` stands for. `dest` is left out of any folder that it lies in."""
    if not isinstance(files, Mapping):
        raise UsageError(
            f"files is a {type(files).__name__}. Give a dict, such as "
            '{"config.json": pathlib.Path("config.json")}.'
        )
    collector = _Collector(dest)
    for name, content in files.items():
        if not isinstance(name, str):
            raise UsageError(f"the name {name!r} in files is not a string. Make it one.")
        with placed(f"files[{name!r}]"):
            collector.add(name, content)
    return list(collector.files.values())


class _Collector:
    def __init__(self, dest: Location) -> None:
        self.files: dict[str, File] = {}
        self._held = 0
        target = resolve(dest, "write")
        is_there = isinstance(target, str) and os.path.exists(target)
        self._dest = os.stat(str(target)) if is_there else None

    def add(self, name: str, content: object) -> None:
        if isinstance(content, os.PathLike):
            self._add_path(name, os.path.expanduser(os.fsdecode(content)), ())
        elif isinstance(content, str):
            self._add_file(in_memory(name, _utf8(content)))
        elif isinstance(content, bytes | bytearray | memoryview):
            self._add_file(in_memory(name, bytes(content)))
        else:
            raise UsageError(
                f"it is a {type(content).__name__}. Give the content as bytes or a string, or a "
                "pathlib.Path to copy."
            )

    def _add_file(self, file: File) -> None:
        if not file.name:
            raise UsageError("only a folder can go without a name. Give the file one.")
        if file.name in self.files:
            raise UsageError(f"two files would be named {file.name!r}. Rename one.")
        self.files[file.name] = file

    def _add_path(self, name: str, path: str, ancestors: tuple[os.stat_result, ...]) -> None:
        """Links are followed, as model caches are made of them."""
        with _reading(path):
            status = os.stat(path)
            if ancestors and self._dest and os.path.samestat(status, self._dest):
                return
            if stat.S_ISDIR(status.st_mode):
                if any(os.path.samestat(status, ancestor) for ancestor in ancestors):
                    raise UsageError(f"{path!r} links to a folder that it is in. Remove the link.")
                check_limit("the depth of a folder", len(ancestors), MAX_PATH_DEPTH)
                prefix = "" if name in ("", ".") else name.rstrip("/") + "/"
                for child in sorted(os.listdir(path)):
                    self._add_path(prefix + child, os.path.join(path, child), (*ancestors, status))
            elif not stat.S_ISREG(status.st_mode):
                raise UsageError(f"{path!r} is not a regular file. Give its content as bytes.")
            elif status.st_size <= _READ_AT_ONCE and self._held < _HELD_BYTES:
                with open(path, "rb") as file:
                    self._add_file(in_memory(name, file.read()))
                self._held += status.st_size
            else:
                blocks = functools.partial(_read_blocks, os.path.abspath(path), status.st_size)
                self._add_file(File(name, status.st_size, blocks))


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeError as error:
        raise UnsupportedError(f"its text is not Unicode ({error}). Give it as bytes.") from None


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise AccessError(
            f"{path!r} cannot be attached ({error.strerror}). Check the path and its permissions."
        ) from error


def _read_blocks(path: str, size: int) -> Iterator[bytes]:
    total = 0
    with _reading(path), open(path, "rb") as file:
        while total <= size and (block := file.read(BLOCK)):
            total += len(block)
            yield block
    if total != size:
        raise AccessError(f"{path!r} changed while it was being attached. Attach a copy of it.")
