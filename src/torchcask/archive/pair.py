"""One exported program as two byte strings: its JSON, and a cask of only its weights."""

import io

import msgspec
from msgspec.structs import asdict, replace

from torchcask.archive.contents import Contents, verify_any_details
from torchcask.archive.writing import verify_contents, write_contents
from torchcask.codecs import json
from torchcask.errors import InvalidError
from torchcask.records.interface import check_version
from torchcask.schema.details import Details
from torchcask.schema.manifest import Entry
from torchcask.schema.program import Program
from torchcask.schema.verifier import verify_program
from torchcask.version import FORMAT_VERSION


class Document(Program, frozen=True):
    """A program's fields, with what a file keeps elsewhere beside them."""

    format_version: int
    details: Details


class _Versioned(msgspec.Struct):
    format_version: int


def encode_pair(contents: Contents) -> tuple[bytes, bytes]:
    verify_contents(contents)
    (program,), (details,) = contents.programs, contents.details
    document = {**asdict(program), "format_version": FORMAT_VERSION, "details": details}
    write_contents(
        replace(contents, programs=(), details=()), state := io.BytesIO(), "cask", "json"
    )
    return json.encode(document, "the program"), state.getvalue()


def decode_document(data: bytes, entry: Entry) -> Document:
    check_version(json.decode(data, _Versioned, "the program").format_version)
    document = json.decode(data, Document, "the program")
    if entry.kind != "export":
        raise InvalidError("the state is not that of an exported program")
    verify_program(document, entry.weights)
    verify_any_details(document.details, document)
    return document
