"""The JSON encoding: the schema's structs as msgspec writes them."""

from typing import TypeVar

import msgspec

from torchcask.codecs import ENCODINGS
from torchcask.errors import InvalidError, LimitError, UnsupportedError
from torchcask.records.interface import Reader, check_json_size
from torchcask.schema.contents import Contents

T = TypeVar("T")
_SUFFIX = ENCODINGS["json"].suffix


def encode(value: object, what: str) -> bytes:
    try:
        data = msgspec.json.encode(value)
    except UnicodeError as error:
        raise UnsupportedError(
            f"{what} has text that is not Unicode ({error}). Change it."
        ) from None
    check_json_size(what, data)
    return data


def decode(data: bytes | bytearray, cls: type[T], what: str) -> T:
    check_json_size(what, data)
    try:
        return msgspec.json.decode(data, type=cls)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidError(f"{what} does not fit the schema: {str(error)[:500]}") from None
    except RecursionError:
        raise LimitError(f"{what} is nested past the limit. Distrust the file.") from None


def encode_records(contents: Contents, layout: str) -> dict[str, bytes | None]:
    # The schema goes last, beside the index: a remote reader gets all of it in one request.
    records: dict[str, bytes | None] = dict.fromkeys(contents.manifest.payload_sizes())
    for section, value in contents.sections().items():
        records[section + _SUFFIX] = encode(value, section + _SUFFIX)
    return records


def decode_section(reader: Reader, section: str, cls: type[T]) -> T:
    record = section + _SUFFIX
    return decode(reader.read_metadata(record), cls, f"record {record!r}")
