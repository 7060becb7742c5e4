"""An open file: what `torchcask.open` returns, and what the loaders read from."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from torchcask.archive.contents import (
    EXTENSIONS,
    AnyDetails,
    AnyProgram,
    Contents,
    details_record,
    manifest_record,
    program_record,
    verify_any_details,
    verify_any_program,
)
from torchcask.codecs import json
from torchcask.errors import InvalidError, about, no_such_program
from torchcask.records.bulk import verify_records
from torchcask.records.interface import Progress, Reader
from torchcask.schema.manifest import Entry, Manifest, Weight, file_record, storage_record
from torchcask.schema.manifest_verifier import verify_manifest
from torchcask.schema.program import Program

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
# Reads part of a tensor. It needs torch, so it is handed down from above.
TensorReader = Callable[["Archive", int, Any], "torch.Tensor"]


class Archive:
    """A torchcask file's index and manifest. All else is read, and checked, when asked for."""

    def __init__(self, name: str, reader: Reader, read_tensor: TensorReader) -> None:
        self.name, self.reader, self._read_tensor = name, reader, read_tensor
        self.layout = reader.layout
        self.format_version = reader.version
        self._programs: dict[str, AnyProgram] = {}
        try:
            found = [each for each in EXTENSIONS if manifest_record(each) in reader.records]
            if len(found) != 1:
                raise InvalidError(f"it has {len(found)} manifests")
            self.encoding = found[0]
            self.manifest = self._decode(manifest_record(self.encoding), Manifest)
            verify_manifest(self.manifest)
            self._verify_sizes()
        except BaseException:
            reader.close()
            raise
        self._entries = {entry.name: (i, entry) for i, entry in enumerate(self.manifest.programs)}

    @property
    def metadata(self) -> dict[str, Any]:
        """What was given to `save` as `metadata`."""
        return self.manifest.metadata

    @property
    def programs(self) -> Mapping[str, AnyProgram]:
        """Each program by name, as plain data. A lone program is named `forward`."""
        return _OnDemand("programs", self._entries, self.program)

    @property
    def tensors(self) -> Mapping[str, "StoredTensor"]:
        """Each weight by name."""
        weights = self._weights
        return _OnDemand("tensors", weights, lambda name: StoredTensor(self, weights[name]))

    @property
    def files(self) -> Mapping[str, bytes]:
        """The bytes of each attached file by name. They are read, and checked, when asked for."""
        return _OnDemand("files", self._file_records, self._read_file)

    @functools.cached_property
    def _weights(self) -> dict[str, Weight]:
        return {weight.name: weight for weight in self.manifest.weights}

    @functools.cached_property
    def _file_records(self) -> dict[str, str]:
        return {file.name: file_record(index) for index, file in enumerate(self.manifest.files)}

    def _read_file(self, name: str) -> bytes:
        return b"".join(map(bytes, self.stream(self._file_records[name])))

    def entry(self, name: str) -> Entry:
        if name not in self._entries:
            raise no_such_program(name, self._entries)
        return self._entries[name][1]

    def program(self, name: str) -> AnyProgram:
        if name not in self._programs:
            with about(self.name):
                entry = self.entry(name)
                record = program_record(self._entries[name][0], self.encoding)
                program: AnyProgram
                if entry.kind == "export":
                    program = self._decode(record, Program)
                else:
                    from torchcask.schema.script import Script

                    program = self._decode(record, Script)
                verify_any_program(program, entry, self.manifest)
                if self.format_version == 1 and not isinstance(program, Program):
                    from torchcask.archive.format1 import migrate_script

                    program = migrate_script(program, self.manifest.weights)
                self._programs[name] = program
        return self._programs[name]

    def details(self, name: str) -> AnyDetails:
        """A program's value types, module stacks and source places."""
        program = self.program(name)
        with about(self.name):
            record = details_record(self._entries[name][0], self.encoding)
            details: AnyDetails
            if isinstance(program, Program):
                from torchcask.schema.details import Details

                details = self._decode(record, Details)
            else:
                from torchcask.schema.script import Shapes

                details = self._decode(record, Shapes)
            verify_any_details(details, program)
            return details

    def verify(self, progress: Progress | None = None) -> None:
        """Checks every byte, and the schema. Raises a `CaskError` at the first fault."""
        with about(self.name):
            verify_records(self.reader, progress or (lambda _: None))
        for name in self._entries:
            self.details(name)

    def contents(self) -> Contents:
        """Everything, ready to be written again."""
        storages = {
            index: functools.partial(self.stream, storage_record(index))
            for index, storage in enumerate(self.manifest.storages)
            if storage.device != "meta"
        }
        details = [self.details(name) for name in self._entries]
        files = [functools.partial(self.stream, name) for name in self._file_records.values()]
        return Contents(self.manifest, list(self.programs.values()), details, storages, files)

    def close(self) -> None:
        self.reader.close()

    def __enter__(self) -> "Archive":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Archive {self.name!r}: {self.layout}, programs {list(self._entries)}>"

    def stream(self, record: str) -> Iterator[memoryview]:
        """A record's checked blocks, each valid until the next is asked for."""
        with about(self.name):
            yield from self.reader.stream(record)

    def _decode(self, record: str, kind: type[T]) -> T:
        data = self.reader.read_metadata(record)
        if self.encoding == "json":
            return json.decode(data, kind, f"record {record!r}")
        from torchcask.codecs.protobuf.message import GRAPH_RECORD, with_graph
        from torchcask.codecs.protobuf.models import decode

        if self.layout == "protobuf" and record == program_record(0, self.encoding):
            data = with_graph(data, self.reader.read_metadata(GRAPH_RECORD))
        return decode(data, kind, f"record {record!r}")

    def _verify_sizes(self) -> None:
        sizes = {
            storage_record(index): storage.size
            for index, storage in enumerate(self.manifest.storages)
            if storage.device != "meta"
        }
        sizes |= {file_record(index): file.size for index, file in enumerate(self.manifest.files)}
        for name, size in sizes.items():
            record = self.reader.records.get(name)
            if record is None or record.size != size:
                what = _RecordNames(self.manifest).describe(name)
                raise InvalidError(f"{what} has no record of the size that the manifest gives")


class _RecordNames:
    """What messages call the records: a storage goes by the first weight on it."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest

    @functools.cached_property
    def _names(self) -> dict[str, str]:
        manifest = self._manifest
        names = {file_record(i): f"the file {file.name!r}" for i, file in enumerate(manifest.files)}
        for weight in manifest.weights:
            for view in manifest.views(weight.tensor):
                names.setdefault(storage_record(view.storage), f"weight {weight.name!r}")
        return names

    def describe(self, record: str) -> str:
        return self._names.get(record) or f"record {record!r}"


class _OnDemand(Mapping[str, T]):
    def __init__(self, what: str, names: Collection[str], get: Callable[[str], T]) -> None:
        self._what = what
        self._names = names
        self._get = get

    def __getitem__(self, name: str) -> T:
        if name not in self._names:
            raise KeyError(name)
        return self._get(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<{self._what} {list(self._names)}>"


class StoredTensor:
    """One weight in an open file. Reading it, or a slice of it, imports torch."""

    def __init__(self, archive: Archive, weight: Weight) -> None:
        form = archive.manifest.tensors[weight.tensor].form
        self._archive = archive
        self.name, self.role = weight.name, weight.role
        self.dtype, self.shape = form.dtype, form.shape
        self.index = weight.tensor  # the same for tied weights

    @property
    def nbytes(self) -> int:
        return self._archive.manifest.nbytes(self.index)

    def read(self) -> "torch.Tensor":
        """The whole tensor, on the CPU."""
        return self[...]

    def __getitem__(self, index: Any) -> "torch.Tensor":
        """The part that integers and slices select. Only its chunks are read and checked."""
        with about(self._archive.name):
            return self._archive._read_tensor(self._archive, self.index, index)

    def __repr__(self) -> str:
        return f"<StoredTensor {self.name!r}: {self.dtype}{list(self.shape)}>"
