"""Writes contents to a file. All that can be refused is refused before the first byte."""

from typing import NamedTuple

from torchcask.codecs import ENCODINGS, choose_encoding
from torchcask.kinds import KINDS
from torchcask.records.interface import Progress, fingerprint
from torchcask.records.layouts import open_writer
from torchcask.records.locations import Location, StorageOptions
from torchcask.records.suffixes import choose_layout
from torchcask.schema.contents import Contents
from torchcask.schema.manifest_verifier import verify_manifest
from torchcask.schema.state_verifier import verify_state


class Destination(NamedTuple):
    location: Location
    layout: str = "cask"
    encoding: str = "json"
    storage_options: StorageOptions = None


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
    sizes = contents.manifest.payload_sizes()
    records = ENCODINGS[dest.encoding].codec().encode_records(contents, dest.layout)
    with open_writer(dest.location, dest.layout, dest.storage_options) as writer:
        for name, data in records.items():
            if data is None:
                writer.write(name, sizes[name], contents.payloads[name](), progress)
            else:
                writer.write(name, len(data), [data])
    return fingerprint(writer.records)
