"""The schema as bytes. Each encoding is a module that does what `Codec` says."""

import importlib
from typing import Protocol, TypeVar, cast

from msgspec import Struct

from torchcask.errors import InvalidError, UsageError
from torchcask.records.interface import Reader
from torchcask.schema.contents import MANIFEST_SECTION, Contents

T = TypeVar("T")


class Codec(Protocol):
    def encode_records(self, contents: Contents, layout: str) -> dict[str, bytes | None]:
        """Every record of the file, in order. None stands for the payload of that name."""

    def decode_section(self, reader: Reader, section: str, cls: type[T]) -> T: ...


class Encoding(Struct, frozen=True):
    module: str
    suffix: str  # of the records that hold schema
    packages: tuple[str, ...] = ()  # that reading it needs

    def codec(self) -> Codec:
        return cast("Codec", importlib.import_module(f"{__name__}.{self.module}"))


ENCODINGS = {
    "json": Encoding("json", ".json"),
    "protobuf": Encoding("protobuf.records", ".onnx", ("onnx",)),
}


def encoding_of(reader: Reader) -> str:
    found = [
        name
        for name, encoding in ENCODINGS.items()
        if MANIFEST_SECTION + encoding.suffix in reader.records
    ]
    if len(found) != 1:
        raise InvalidError(f"it has {len(found)} manifests")
    return found[0]


def choose_encoding(layout: str, encoding: str | None) -> str:
    if encoding is None:
        return "protobuf" if layout == "protobuf" else "json"
    if encoding not in tuple(ENCODINGS):
        known = ", ".join(ENCODINGS)
        raise UsageError(f"there is no encoding {encoding!r}. Choose one of: {known}.")
    if layout == "protobuf" and encoding != "protobuf":
        raise UsageError("the layout 'protobuf' has only the encoding 'protobuf'. Leave it out.")
    return encoding
