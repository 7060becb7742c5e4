"""Opens one of our files, a `.pt2` or a TorchScript file. Only the last two need torch."""

import contextlib
import os
import tempfile
from typing import TYPE_CHECKING, NamedTuple

from torchcask.archive.attachments import with_files
from torchcask.archive.store import Store
from torchcask.archive.writing import Destination, verify_contents, write_contents
from torchcask.kinds import KINDS
from torchcask.records.foreign import torch_zip_kind
from torchcask.records.layouts import open_source, read_source
from torchcask.records.locations import Location, StorageOptions, display_name, resolve
from torchcask.schema.contents import Contents

if TYPE_CHECKING:
    from torchcask.importers.torch_zip import TorchZip

_TITLES = {"pt2": "pt2", "torchscript": "TorchScript"}


class Request(NamedTuple):
    """Which program or method a conversion is about, and what that may call."""

    program: str | None
    allow: tuple[str, ...]


class Foreign(NamedTuple):
    kind: str  # "pt2" or "torchscript"
    archive: "TorchZip"
    is_trusted: bool


class SourceFile:
    """An open file, which `stack` closes.

    Attributes:
        found: A store for one of our files, and the contents of another format's.
        foreign: The file itself, if it is in another format.
    """

    def __init__(
        self,
        name: str,
        found: Store | Contents,
        foreign: Foreign | None,
        stack: contextlib.ExitStack,
    ) -> None:
        self.name = name
        self.found = found
        self.foreign = foreign
        self._stack = stack

    @property
    def has_methods(self) -> bool:
        """Whether it holds a model or TorchScript, and not exported programs or state."""
        return any(KINDS[entry.kind].export for entry in self.found.manifest.programs)

    def store(self) -> Store:
        """For another format's file, that of a temporary cask, which stands for it from now on."""
        store = self.found = as_store(self.found, self._stack)
        if self.foreign:
            store.name = self.name
            store.converted_from = _TITLES[self.foreign.kind]
        return store


def open_source_file(
    src: Location, trust: bool, options: StorageOptions, stack: contextlib.ExitStack
) -> SourceFile:
    name = display_name(src)
    target = resolve(src, "read")
    if isinstance(target, str) and os.path.isdir(target):
        return SourceFile(name, stack.enter_context(Store.open(src)), None, stack)
    source = stack.enter_context(contextlib.closing(open_source(target, options)))
    if source.read(0, min(source.size, 2)) == b"PK":
        from torchcask.records.zips import Members

        members = Members(source)
        kind = torch_zip_kind(list(members.infos))
        if kind in _TITLES:
            from torchcask.importers.torch_zip import TorchZip

            foreign = Foreign(str(kind), TorchZip(members), trust)
            return SourceFile(name, _import(foreign), foreign, stack)
    return SourceFile(name, Store(name, read_source(source)), None, stack)


def _import(foreign: Foreign) -> Contents:
    if foreign.kind == "pt2":
        from torchcask.importers.pt2.programs import import_pt2 as importer
    else:
        from torchcask.importers.torchscript import import_torchscript as importer

    archive = foreign.archive
    contents = with_files(importer(archive, foreign.is_trusted), archive.extra_files())
    verify_contents(contents)
    archive.warn_of_unread()
    return contents


def as_contents(found: Store | Contents) -> Contents:
    return found.contents() if isinstance(found, Store) else found


def as_store(found: Store | Contents, stack: contextlib.ExitStack) -> Store:
    """From one foreign format to another goes by way of ours."""
    if isinstance(found, Store):
        return found
    file = stack.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
    write_contents(found, Destination(file))
    file.seek(0)
    return stack.enter_context(Store.open(file))
