"""An open file: what `torchcask.open` returns, and what the loaders read from."""

import functools
from collections.abc import Callable, Iterator, Mapping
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
from torchcask.errors import InvalidError, UsageError, about
from torchcask.records.bulk import verify_records
from torchcask.records.interface import Progress, Reader
from torchcask.schema.manifest import Entry, Manifest, Weight, storage_record
from torchcask.schema.program import Program
from torchcask.schema.verifier import verify_manifest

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
            self._verify_storages()
        except BaseException:
            reader.close()
            raise
        self._entries = {entry.name: (i, entry) for i, entry in enumerate(self.manifest.programs)}
        reader.describe = functools.partial(_describe, self.manifest)

    @property
    def metadata(self) -> dict[str, Any]:
        """What was given to `save` as `metadata`."""
        return self.manifest.metadata

    @property
    def programs(self) -> Mapping[str, AnyProgram]:
        """Each program by name, as plain data. A lone program is named `forward`."""
        return _Programs(self)

    @property
    def tensors(self) -> dict[str, "StoredTensor"]:
        """Each weight by name."""
        return {weight.name: StoredTensor(self, weight) for weight in self.manifest.weights}

    def entry(self, name: str) -> Entry:
        if name not in self._entries:
            listed = ", ".join(map(repr, self._entries))
            raise UsageError(f"it has no program {name!r}. Choose one of: {listed}.")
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
            index: functools.partial(self._stream, storage_record(index))
            for index, storage in enumerate(self.manifest.storages)
            if storage.device != "meta"
        }
        details = [self.details(name) for name in self._entries]
        return Contents(self.manifest, list(self.programs.values()), details, storages)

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

    def _stream(self, record: str) -> Iterator[memoryview]:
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

    def _verify_storages(self) -> None:
        for index, storage in enumerate(self.manifest.storages):
            record = self.reader.records.get(storage_record(index))
            if storage.device != "meta" and (record is None or record.size != storage.size):
                what = _describe(self.manifest, storage_record(index))
                raise InvalidError(f"{what} has no record of the size that the manifest gives")


def _describe(manifest: Manifest, record: str) -> str:
    for weight in manifest.weights:
        if any(storage_record(view.storage) == record for view in manifest.views(weight.tensor)):
            return f"weight {weight.name!r}"
    return f"record {record!r}"


class _Programs(Mapping[str, AnyProgram]):
    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._names = dict.fromkeys(entry.name for entry in archive.manifest.programs)

    def __getitem__(self, name: str) -> AnyProgram:
        if name not in self._names:
            raise KeyError(name)
        return self._archive.program(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<programs {list(self._names)}>"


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
