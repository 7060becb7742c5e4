"""All that a file holds, as the layers above hand it down, and the names of its sections."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from torchcask.schema.manifest import RAW, Extension, Manifest, extension_record

if TYPE_CHECKING:
    from torchcask.schema.details import Details
    from torchcask.schema.model import Model, NoDetails
    from torchcask.schema.program import Program
    from torchcask.schema.script import Script, Shapes
    from torchcask.schema.state import State

Graphs: TypeAlias = "Program | Script"  # the kinds that bake their devices in
AnyProgram: TypeAlias = "Graphs | Model"
AnyDetails: TypeAlias = "Details | Shapes | NoDetails"
# Gives a record's bytes. Each block is valid until the next is asked for.
Blocks = Callable[[], Iterable[bytes | memoryview]]

# The records that hold schema. Their names end in the suffix of the file's encoding.
MANIFEST_SECTION = "manifest"
STATE_SECTION = "state"


def program_section(index: int) -> str:
    return f"programs/{index}"


def details_section(index: int) -> str:
    return f"details/{index}"


class Contents(Struct, frozen=True):
    manifest: Manifest
    payloads: Mapping[str, Blocks]  # one for each of `manifest.payload_sizes()`
    programs: Sequence[AnyProgram] = ()  # in the manifest's order
    details: Sequence[AnyDetails] = ()
    state: "State | None" = None

    def sections(self) -> dict[str, object]:
        """By name, in the file's order: what every load needs is nearest to the index."""
        found: dict[str, object] = {}
        for index, details in enumerate(self.details):
            found[details_section(index)] = details
        for index, program in enumerate(self.programs):
            found[program_section(index)] = program
        if self.state is not None:
            found[STATE_SECTION] = self.state
        found[MANIFEST_SECTION] = self.manifest
        return found


def with_table(contents: Contents, keeping: str, rows: Container[int], table: bytes) -> Contents:
    """`contents`, with these storages left to a required extension whose record is `table`."""
    manifest = contents.manifest
    record = extension_record(len(manifest.extensions), 0)
    manifest = replace(
        manifest,
        storages=tuple(
            replace(storage, kept=keeping) if row in rows else storage
            for row, storage in enumerate(manifest.storages)
        ),
        extensions=(*manifest.extensions, Extension(keeping, required=True, sizes=(len(table),))),
    )
    return replace(
        contents, manifest=manifest, payloads={**contents.payloads, record: [table].copy}
    )


def without_table(manifest: Manifest) -> Manifest:
    """The manifest of a file that holds the same storages raw."""
    if manifest.keeping == RAW:
        return manifest
    storages = tuple(replace(storage, kept=RAW) for storage in manifest.storages)
    return replace(manifest, storages=storages, extensions=manifest.extensions[:-1])
