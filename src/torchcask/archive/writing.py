"""Writes contents to a file. All that can be refused is refused before the first byte."""

import os

from torchcask.archive.contents import (
    EXTENSIONS,
    Contents,
    Payload,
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
from torchcask.schema.manifest_verifier import verify_manifest

# Protobuf counts a message's bytes in a signed 32-bit integer.
_LARGEST_MESSAGE = 2**31 - 1


# Suffixes that promise a reader another format: the one layout that keeps the promise, and advice.
_FOREIGN_SUFFIXES = {
    ".pt2": ("pt2", "For a real one, run `torchcask convert` on the saved file."),
    ".safetensors": ("safetensors", "For a real one, run `torchcask convert` on the saved file."),
    ".onnx": (
        "protobuf",
        "For ONNX runtimes, use torch.onnx.export; for viewers, give the layout 'protobuf'.",
    ),
    **dict.fromkeys((".gguf", ".h5", ".keras", ".npy", ".npz", ".pte", ".tflite"), (None, "")),
}


def suffix_of(dest: Location) -> str:
    return os.path.splitext(display_name(dest).rstrip("/"))[1].lower()


def check_suffix(dest: Location, layout: str) -> None:
    suffix = suffix_of(dest)
    fitting, advice = _FOREIGN_SUFFIXES.get(suffix, (layout, ""))
    if layout != fitting:
        raise UsageError(
            f"what reads {suffix} files cannot read the layout {layout!r}. Use another suffix, "
            f"such as .cask. {advice}".rstrip()
        )


def choose_format(dest: Location, layout: str | None, encoding: str | None) -> tuple[str, str]:
    if layout is None:
        layout = {".zip": "zip", ".pb": "protobuf"}.get(suffix_of(dest), "cask")
    check_suffix(dest, layout)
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
    payloads = contents.payloads()
    metadata = _encode(contents, encoding)
    # The metadata goes last, beside the index: a remote reader gets all of it in one request.
    records: dict[str, bytes | Payload] = {**payloads, **metadata}
    if layout == "protobuf":
        from torchcask.codecs.protobuf.message import arrange

        arranged = arrange(contents.manifest, contents.programs[0], metadata)
        records = {k: v if isinstance(v, bytes) else payloads[k] for k, v in arranged.items()}
        _check_message_size([len(v) if isinstance(v, bytes) else v for v in arranged.values()])
    with open_writer(dest, layout, options) as writer:
        for name, record in records.items():
            if isinstance(record, Payload):
                writer.write(name, record.size, record.blocks(), progress)
            else:
                writer.write(name, len(record), [record])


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
