"""One exported program as two byte strings: its JSON, and a cask of only its weights."""

import io
from typing import Any

import msgspec
from msgspec.structs import asdict, replace
from xxhash import xxh3_64_hexdigest

from torchcask.archive.writing import Destination, verify_contents, write_contents
from torchcask.codecs import json
from torchcask.errors import DamagedError, InvalidError
from torchcask.records.interface import check_version
from torchcask.schema.contents import Contents
from torchcask.schema.details import Details
from torchcask.schema.details_verifier import verify_details
from torchcask.schema.manifest import Manifest
from torchcask.schema.program import Program
from torchcask.schema.verifier import require, verify_program
from torchcask.version import FORMAT_VERSION

_WHAT = "the program"


class Document(Program, frozen=True):
    """A program's fields, with what a file keeps elsewhere beside them."""

    format_version: int
    details: Details


class _Versioned(msgspec.Struct):
    format_version: int


def encode_pair(contents: Contents) -> tuple[bytes, bytes]:
    verify_contents(contents)
    (entry,) = contents.manifest.programs
    document = asdict(contents.programs[0])
    document["format_version"] = FORMAT_VERSION
    document["details"] = contents.details[0]
    text = json.encode(document, _WHAT)
    manifest = replace(contents.manifest, programs=(replace(entry, checksum=_checksum(text)),))
    weights = io.BytesIO()
    write_contents(Contents(manifest, contents.payloads), Destination(weights))
    return text, weights.getvalue()


def decode_document(text: bytes, manifest: Manifest) -> Document:
    """`manifest` is that of the weights."""
    kinds = [entry.kind for entry in manifest.programs]
    require(kinds[:1] == ["export"], "the state is not that of an exported program")
    entry = manifest.programs[0]
    if entry.checksum is not None and not _has_checksum(text, entry.checksum):
        raise DamagedError(
            "the program fails the checksum that its weights carry. It was changed, or is another "
            "program's; give the two parts that one call of serialize returned."
        )
    check_version(json.decode(text, _Versioned, _WHAT).format_version)
    document = json.decode(text, Document, _WHAT)
    verify_program(document, entry.weights)
    verify_details(document.details, document)
    return document


def _checksum(text: bytes) -> str:
    """Of the canonical form: no white space, sorted keys, and only the escapes that JSON needs."""
    plain = json.decode(text, dict[str, Any], _WHAT)
    return xxh3_64_hexdigest(msgspec.json.encode(plain, order="sorted"))


def _has_checksum(text: bytes, checksum: str) -> bool:
    try:
        return _checksum(text) == checksum
    except (InvalidError, RecursionError):
        return False
