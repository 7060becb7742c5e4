"""What a file holds, as the layers above hand it down, and the names of its records."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

from msgspec import Struct

from torchcask.schema.manifest import Entry, Manifest, file_record, storage_record
from torchcask.schema.program import Program
from torchcask.schema.verifier import verify_program

if TYPE_CHECKING:
    from torchcask.schema.details import Details
    from torchcask.schema.script import Script, Shapes

AnyProgram: TypeAlias = "Program | Script"
AnyDetails: TypeAlias = "Details | Shapes"
Blocks = Callable[[], Iterable[bytes | memoryview]]

EXTENSIONS = {"json": ".json", "protobuf": ".onnx"}


class Payload(Struct, frozen=True):
    size: int
    blocks: Blocks


class Contents(Struct, frozen=True):
    manifest: Manifest
    programs: Sequence[AnyProgram]  # in the manifest's order
    details: Sequence[AnyDetails]
    storages: Mapping[int, Blocks]  # all but those on `meta`
    files: Sequence[Blocks] = ()  # in the manifest's order

    def payloads(self) -> dict[str, Payload]:
        """The records that are stored as they are, by name."""
        found = {
            storage_record(index): Payload(self.manifest.storages[index].size, blocks)
            for index, blocks in self.storages.items()
        }
        for index, (file, blocks) in enumerate(zip(self.manifest.files, self.files, strict=True)):
            found[file_record(index)] = Payload(file.size, blocks)
        return found


def manifest_record(encoding: str) -> str:
    return f"manifest{EXTENSIONS[encoding]}"


def program_record(index: int, encoding: str) -> str:
    return f"programs/{index}{EXTENSIONS[encoding]}"


def details_record(index: int, encoding: str) -> str:
    return f"details/{index}{EXTENSIONS[encoding]}"


def verify_any_program(program: AnyProgram, entry: Entry, manifest: Manifest) -> None:
    if isinstance(program, Program):
        return verify_program(program, entry.weights)
    from torchcask.schema.script_verifier import verify_script

    verify_script(program, len(manifest.tensors))


def verify_any_details(details: AnyDetails, program: AnyProgram) -> None:
    from torchcask.schema.details import Details

    if isinstance(details, Details) and isinstance(program, Program):
        from torchcask.schema.details_verifier import verify_details

        verify_details(details, program)
    elif not isinstance(details, Details) and not isinstance(program, Program):
        from torchcask.schema.script_verifier import verify_shapes

        verify_shapes(details, program)
