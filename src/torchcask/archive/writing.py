"""Writes contents to a file. All that can be refused is refused before the first byte."""

from typing import TYPE_CHECKING, NamedTuple

from torchcask.codecs import ENCODINGS, choose_encoding
from torchcask.errors import UnsupportedError
from torchcask.kinds import KINDS
from torchcask.records.interface import Progress, fingerprint
from torchcask.records.layouts import open_writer
from torchcask.records.locations import Location, StorageOptions
from torchcask.records.suffixes import choose_layout
from torchcask.schema.contents import Contents
from torchcask.schema.manifest_verifier import verify_manifest
from torchcask.schema.state_verifier import verify_state

if TYPE_CHECKING:
    from torchcask.archive.store import Store


class Destination(NamedTuple):
    location: Location
    layout: str = "cask"
    encoding: str = "json"
    storage_options: StorageOptions = None
    compress: bool = False
    base: "Store | None" = None

    @property
    def is_compact(self) -> bool:
        return self.compress or self.base is not None

    def made_compact(self, compress: bool, base: "Store | None") -> "Destination":
        compact = self._replace(compress=compress, base=base)
        if compact.is_compact and self.encoding == "protobuf":
            raise UnsupportedError(
                "protobuf holds weights as they are, without compression or a base. Use the "
                "layout 'cask' or 'zip', with the encoding 'json'."
            )
        return compact


def choose_destination(
    dest: Location, layout: str | None, encoding: str | None, storage_options: StorageOptions
) -> Destination:
    """What the caller left out follows the suffix of `dest`."""
    layout = choose_layout(dest, layout)
    return Destination(dest, layout, choose_encoding(layout, encoding), storage_options)


def verify_contents(contents: Contents) -> None:
    manifest = contents.manifest
    verify_manifest(manifest)
    for index, program in enumerate(contents.programs):
        entry = manifest.programs[index]
        kind = KINDS[entry.kind]
        kind.verify.get()(program, entry, manifest)
        kind.verify_details.get()(contents.details[index], program)
    if contents.state is not None:
        verify_state(contents.state, manifest)


def write_contents(contents: Contents, dest: Destination, progress: Progress | None = None) -> str:
    """Returns the file's fingerprint."""
    verify_contents(contents)
    codec = ENCODINGS[dest.encoding].codec()
    records = codec.encode_records(contents, dest.layout)
    compact = None
    if dest.is_compact:
        from torchcask.archive.compact.writing import CompactWriter

        compact = CompactWriter(contents, dest.compress, dest.base)
    with open_writer(dest.location, dest.layout, dest.storage_options) as writer:
        if compact:
            # Only now is it known how each storage is kept, which the manifest must tell.
            contents = compact.write(writer, progress)
            records = codec.encode_records(contents, dest.layout)
            for written in writer.records:
                records.pop(written.name, None)
        sizes = contents.manifest.payload_sizes()
        for name, data in records.items():
            if data is None:
                writer.write(name, sizes[name], contents.payloads[name](), progress)
            else:
                writer.write(name, len(data), [data])
    return fingerprint(writer.records)
