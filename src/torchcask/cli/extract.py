"""Writes attached files into a folder. Their names are a stranger's, and none may leave it."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from torchcask.archive.attachments import File, stored_files
from torchcask.archive.store import Store
from torchcask.errors import ForbiddenError, UsageError, about, listed
from torchcask.records.destinations import open_sink

_WAY_OUT = "Choose the others with --name, or read it with torchcask.open(...).files."
# On Windows these name a drive, a hidden stream or a device, or lose their last character.
_SPECIAL_ON_WINDOWS = re.compile(r"(?i).*:.*|.*[. ]|(con|prn|aux|nul|com\d|lpt\d) *(\..*)?")


def extract(store: Store, folder: str, names: Sequence[str], force: bool) -> Iterator[str]:
    """Yields a line for each file. Every name is checked before the first is written."""
    root = Path(os.path.realpath(os.path.expanduser(folder)))
    with store.reporting():
        files = _chosen(store, names)
        paths = _paths(files, root)
    for path in paths:
        with about(str(path)):
            _check_free(path, force)
    for file, path in zip(files, paths, strict=True):
        with about(str(path)):
            _check_free(path, force)  # Two names can be one file where case does not count.
            path.parent.mkdir(parents=True, exist_ok=True)
            with open_sink(path) as sink:
                for block in file.blocks():
                    sink.write(block)
        yield f"wrote {Path(folder, path.relative_to(root))}"
    if not files:
        yield f"{store.name} has no attached files"


def _chosen(store: Store, names: Sequence[str]) -> list[File]:
    files = {file.name: file for file in stored_files(store)}
    for name in names:
        if name not in files:
            raise UsageError(
                f"it has no attached file {name!r}. It has: {listed(files, 50) or 'none'}."
            )
    return [files[name] for name in dict.fromkeys(names or files)]


def _paths(files: Sequence[File], root: Path) -> list[Path]:
    names: dict[Path, str] = {}
    for file in files:
        path = _path(file.name, root)
        if path in names:
            raise _clash(file.name, names[path])
        names[path] = file.name
    for path, name in names.items():
        for folder in path.parents:
            if folder in names:
                raise _clash(name, names[folder])
    return list(names)


def _clash(name: str, other: str) -> ForbiddenError:
    return ForbiddenError(f"the attached files {other!r} and {name!r} need one path. {_WAY_OUT}")


def _path(name: str, root: Path) -> Path:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    is_plain = (
        parts
        and ".." not in parts
        and not re.search(r"^/|^[A-Za-z]:|[\\\0-\x1f\x7f]", name)
        and not (os.name == "nt" and any(map(_SPECIAL_ON_WINDOWS.fullmatch, parts)))
    )
    if not is_plain:
        raise ForbiddenError(
            f"the name of the attached file {name!r} is not a path inside a folder. {_WAY_OUT}"
        )
    path = root.joinpath(*parts)
    if not Path(os.path.realpath(path)).is_relative_to(root):
        raise ForbiddenError(
            f"a link would lead the attached file {name!r} out of the folder. Choose another."
        )
    return path


def _check_free(path: Path, force: bool) -> None:
    if any(folder.exists() and not folder.is_dir() for folder in path.parents):
        raise UsageError("a file is in the way of its folder. Move that, or choose another folder.")
    if not os.path.lexists(path):
        return
    if not path.is_file():
        raise UsageError("it exists, and is not a file. Move it, or choose another folder.")
    if not force:
        raise UsageError("it exists. To replace it, pass --force.")
