"""The decode boundary: a file's sections as the present schema, verified."""

from typing import TYPE_CHECKING, TypeVar

from msgspec import Struct

from torchcask.codecs import ENCODINGS, json
from torchcask.errors import InvalidError
from torchcask.kinds import KINDS
from torchcask.records.interface import Reader
from torchcask.schema import contents as c
from torchcask.schema.manifest import Manifest, extension_record
from torchcask.schema.manifest_verifier import refuse_required_extensions, verify_manifest

if TYPE_CHECKING:
    from torchcask.schema.state import State

T = TypeVar("T")


class _Requirement(Struct):
    name: str
    required: bool = False


class _Requirements(Struct):
    """The part of a manifest that no extension may change. Other fields are passed over."""

    extensions: tuple[_Requirement, ...] = ()


def read_table(reader: Reader, manifest: Manifest, cls: type[T]) -> T:
    """The record of the required extension, which its caller must verify."""
    record = extension_record(len(manifest.extensions) - 1, 0)
    return json.decode(reader.read_metadata(record), cls, f"record {record!r}")


class Decoder:
    """For the present format. An earlier one overrides what it stored differently."""

    def __init__(self, reader: Reader, encoding: str) -> None:
        self._reader = reader
        self._codec = ENCODINGS[encoding].codec()

    def _section(self, name: str, cls: type[T]) -> T:
        return self._codec.decode_section(self._reader, name, cls)

    def manifest(self) -> Manifest:
        try:
            manifest = self._section(c.MANIFEST_SECTION, Manifest)
        except InvalidError:
            # A required extension may add fields. Its name is then the error to tell.
            extensions = self._section(c.MANIFEST_SECTION, _Requirements).extensions
            refuse_required_extensions(each.name for each in extensions if each.required)
            raise
        verify_manifest(manifest)
        return manifest

    def verify_sizes(self, manifest: Manifest) -> None:
        for name, size in manifest.payload_sizes().items():
            record = self._reader.records.get(name)
            if record is None or record.size != size:
                fault = "has no record of the size that the manifest gives"
                raise InvalidError(fault).in_record(name)

    def program(self, index: int, manifest: Manifest) -> c.AnyProgram:
        entry = manifest.programs[index]
        kind = KINDS[entry.kind]
        program: c.AnyProgram = self._section(c.program_section(index), kind.program_type.get())
        kind.verify.get()(program, entry, manifest)
        return program

    def details(self, index: int, manifest: Manifest, program: c.AnyProgram) -> c.AnyDetails:
        kind = KINDS[manifest.programs[index].kind]
        details: c.AnyDetails = self._section(c.details_section(index), kind.details_type.get())
        kind.verify_details.get()(details, program)
        return details

    def state(self, manifest: Manifest) -> "State":
        from torchcask.schema.state import State
        from torchcask.schema.state_verifier import verify_state

        state = self._section(c.STATE_SECTION, State)
        verify_state(state, manifest)
        return state
