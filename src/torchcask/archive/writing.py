"""Writes contents to a file. All that can be refused is refused before the first byte."""

import os

from torchcask.archive.contents import (
    EXTENSIONS,
    Contents,
    details_record,
    manifest_record,
    program_record,
    verify_any_details,
    verify_any_program,
)
from torchcask.codecs import json
from torchcask.errors import UnsupportedError, UsageError
from torchcask.records.interface import CHUNK, Progress
from torchcask.records.layouts import LAYOUTS, open_writer
from torchcask.records.locations import Location, StorageOptions, display_name
from torchcask.schema.manifest import storage_record
from torchcask.schema.verifier import verify_manifest

# Protobuf counts a message's bytes in a signed 32-bit integer.
_LARGEST_MESSAGE = 2**31 - 1


def choose_format(dest: Location, layout: str | None, encoding: str | None) -> tuple[str, str]:
    if layout is None:
        suffix = os.path.splitext(display_name(dest))[1].lower()
        layout = {".zip": "zip", ".pb": "protobuf"}.get(suffix, "cask")
    if encoding is None:
        encoding = "protobuf" if layout == "protobuf" else "json"
    for what, value, known in (("layout", layout, LAYOUTS), ("encoding", encoding, (*EXTENSIONS,))):
        if value not in known:
            raise UsageError(f"there is no {what} {value!r}. Choose one of: {', '.join(known)}.")
    if layout == "protobuf" and encoding != "protobuf":
        raise UsageError("the layout 'protobuf' has only the encoding 'protobuf'. Leave it out.")
    return layout, encoding


def verify_contents(contents: Contents) -> None:
    manifest = contents.manifest
    verify_manifest(manifest)
    for entry, program, details in zip(
        manifest.programs, contents.programs, contents.details, strict=False
    ):
        verify_any_program(program, entry, manifest)
        verify_any_details(details, program)


def write_contents(
    contents: Contents,
    dest: Location,
    layout: str,
    encoding: str,
    options: StorageOptions = None,
    progress: Progress | None = None,
) -> None:
    verify_contents(contents)
    manifest, metadata = contents.manifest, _encode(contents, encoding)
    # The metadata goes last, beside the index: a remote reader gets all of it in one request.
    records: dict[str, bytes | int] = {storage_record(i): i for i in contents.storages}
    records |= metadata
    if layout == "protobuf":
        from torchcask.codecs.protobuf.message import arrange

        records = arrange(manifest, contents.programs[0], metadata)
    sizes = [manifest.storages[v].size if isinstance(v, int) else len(v) for v in records.values()]
    if layout == "protobuf":
        _check_message_size(sizes)
    with open_writer(dest, layout, options) as writer:
        for (name, value), size in zip(records.items(), sizes, strict=True):
            if isinstance(value, int):
                writer.write(name, size, contents.storages[value](), progress)
            else:
                writer.write(name, size, [value])


def _check_message_size(records: list[int]) -> None:
    # The index takes under 100 bytes for each record, and 11 for each chunk.
    if (total := sum(size + 100 + size // CHUNK * 11 for size in records)) > _LARGEST_MESSAGE:
        raise UnsupportedError(
            f"one protobuf message holds 2 GiB, and this program takes {total:,} bytes. Use the "
            "layout 'cask', 'zip', 'zip-deflated' or 'directory', in either encoding."
        )


def _encode(contents: Contents, encoding: str) -> dict[str, bytes]:
    count = range(len(contents.programs))
    names = [
        *(details_record(index, encoding) for index in count),
        *(program_record(index, encoding) for index in count),
        manifest_record(encoding),
    ]
    if encoding == "json":
        values = [*contents.details, *contents.programs, contents.manifest]
        return {name: json.encode(value, name) for name, value in zip(names, values, strict=True)}
    from torchcask.codecs.protobuf.models import encode_all

    encoded = encode_all(contents.manifest, contents.programs, contents.details)
    return dict(zip(names, encoded, strict=True))
