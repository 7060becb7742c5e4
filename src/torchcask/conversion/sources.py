"""Opens one of our files or another format's, by its content. Only torch's formats need torch."""

import contextlib
import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from torchcask.archive.attachments import with_files
from torchcask.archive.store import Store
from torchcask.archive.unwritten import store_of
from torchcask.archive.writing import verify_contents
from torchcask.errors import ForeignFileError, about
from torchcask.importers import indexes
from torchcask.kinds import KINDS
from torchcask.records import foreign
from torchcask.records.layouts import is_directory, open_source, read_source
from torchcask.records.listing import LISTING
from torchcask.records.locations import Location, StorageOptions, display_name, resolve
from torchcask.records.sources import HEAD, Source, temporary_copy
from torchcask.records.zips import Members
from torchcask.schema.contents import Contents

if TYPE_CHECKING:
    from torchcask.importers.checkpoints.files import Checkpoint
    from torchcask.importers.torch_zip import TorchZip

_PROGRAM_FORMATS = {"pt2": "pt2", "torchscript": "TorchScript"}
_SHARD_NAME = re.compile(r"-\d+-of-\d+\.")


class Request(NamedTuple):
    """Which program or method a conversion is about, and what that may call."""

    program: str | None
    allow: tuple[str, ...]


class Foreign(NamedTuple):
    kind: str  # "pt2" or "torchscript"
    archive: "TorchZip"
    is_trusted: bool


class SourceFile(NamedTuple):
    """An open source.

    Attributes:
        store: The file; or, for another format's, what stands for the file that it would become.
        foreign: The file itself, if it holds programs in another format.
    """

    store: Store
    foreign: Foreign | None = None

    @property
    def has_methods(self) -> bool:
        """Whether it holds a model or TorchScript, and not exported programs or state."""
        return any(KINDS[entry.kind].export for entry in self.store.manifest.programs)


def open_source_file(
    src: Location, trust: bool, options: StorageOptions, stack: contextlib.ExitStack
) -> SourceFile:
    """`stack` closes it."""
    name = display_name(src)
    target = resolve(src, "read")
    if is_directory(target):
        weights = _weights_in(str(target))
        if weights is None:
            return SourceFile(stack.enter_context(Store.open(src)))
        target = weights
        name = display_name(weights)
    source = stack.enter_context(contextlib.closing(open_source(target, options)))
    file = _File(name, source)
    if file.kind in _PROGRAM_FORMATS:
        return _import_programs(file, trust)
    if file.kind in ("safetensors", "checkpoint"):
        return _import_state(name, {name: file}, None, trust, stack)
    if file.kind == "index":
        listed = indexes.read_index(source)
        shards = indexes.open_shards(source, listed)
        files = {shard: _File(each.name, each) for shard, each in shards.items()}
        return _import_state(name, files, listed, trust, stack)
    return SourceFile(Store(name, read_source(source)))


def _weights_in(folder: str) -> str | None:
    """Of a folder as transformers saves one, the index or the one file of its weights."""
    names = [name for name in os.listdir(folder) if not name.startswith(".")]
    if LISTING in names:
        return None
    for suffix in (".safetensors.index.json", ".safetensors", ".bin.index.json"):
        found = [name for name in names if name.endswith(suffix)]
        if found:
            # A folder that was saved to twice may have both forms, and either may be the newer.
            has_rival = any(f"{name}.index.json" == found[0] for name in names)
            is_plain = len(found) == 1 and not (has_rival or _SHARD_NAME.search(found[0]))
            return os.path.join(folder, found[0]) if is_plain else None
    return None


class _File:
    """A source, and what its first bytes tell.

    Attributes:
        kind: Which other format it is in, if any.
        members: If it is a zip.
    """

    def __init__(self, name: str, source: Source) -> None:
        self.name = name
        self.source = source
        self.members: Members | None = None
        self.kind: str | None
        with about(name):
            self.head = bytes(source.read(0, min(source.size, HEAD)))
            if self.head.startswith(b"PK") and not foreign.is_safetensors(self.head):
                self.members = Members(source)
                self.kind = foreign.torch_zip_kind(list(self.members.infos))
            else:
                self.kind = foreign.state_kind(self.head)

    def checkpoint(self, stack: contextlib.ExitStack) -> "Checkpoint":
        from torchcask.importers.checkpoints.files import LegacyCheckpoint, ZipCheckpoint

        if self.members:
            return ZipCheckpoint(self.members)
        source = self.source
        if source.is_remote:
            # Its storages are in no useful order, and each would cost a request.
            copy = temporary_copy(source.stream(range(source.size)))
            source = stack.enter_context(contextlib.closing(copy))
        return LegacyCheckpoint(source)


def _stand_in(name: str, contents: Contents, format_title: str) -> Store:
    store = store_of(name, contents)
    store.converted_from = format_title
    return store


def _import_programs(file: _File, trust: bool) -> SourceFile:
    from torchcask.importers.torch_zip import TorchZip

    if file.kind == "pt2":
        from torchcask.importers.pt2.programs import import_pt2 as importer
    else:
        from torchcask.importers.torchscript import import_torchscript as importer

    assert file.members is not None and file.kind is not None
    archive = TorchZip(file.members)
    contents = with_files(importer(archive, trust), archive.extra_files())
    verify_contents(contents)
    store = _stand_in(file.name, contents, _PROGRAM_FORMATS[file.kind])
    archive.warn_of_unread()
    return SourceFile(store, Foreign(file.kind, archive, trust))


def _import_state(
    name: str,
    files: Mapping[str, _File],
    index: Mapping[str, str] | None,
    trust: bool,
    stack: contextlib.ExitStack,
) -> SourceFile:
    """Without an index, there is one file."""
    kind = next((file.kind for file in files.values() if file.kind), None)
    for file in files.values():
        if file.kind != kind or kind not in ("safetensors", "checkpoint"):
            with about(file.name):
                raise foreign.foreign_shard(file.head)
    if kind == "safetensors":
        return SourceFile(_stand_in(name, _from_safetensors(files, index), "safetensors"))
    contents = _from_checkpoints(files, index, trust, stack)
    return SourceFile(_stand_in(name, contents, "torch.save"))


def _joined(trees: Mapping[str, Any], index: Mapping[str, str] | None) -> Any:
    return next(iter(trees.values())) if index is None else indexes.join(index, trees)


def _from_safetensors(files: Mapping[str, _File], index: Mapping[str, str] | None) -> Contents:
    from torchcask.importers.safetensors import import_safetensors, read_header

    metadata: dict[str, Any] = {}
    tensors = {}
    for shard, file in files.items():
        with about(file.name):
            header = read_header(file.source, file.name)
        metadata = header.metadata | metadata
        tensors[shard] = header.tensors
    return import_safetensors(_joined(tensors, index), metadata)


def _from_checkpoints(
    files: Mapping[str, _File],
    index: Mapping[str, str] | None,
    trust: bool,
    stack: contextlib.ExitStack,
) -> Contents:
    from torchcask.importers.checkpoints.importing import CheckpointImporter

    importer = CheckpointImporter(trust)
    trees = {}
    for shard, file in files.items():
        with about(file.name):
            trees[shard] = importer.read(file.checkpoint(stack), file.name)
            if index is not None and not isinstance(trees[shard], dict):
                raise ForeignFileError("it is a shard, and holds no state dict. Fetch it again.")
    return importer.encode(_joined(trees, index))
