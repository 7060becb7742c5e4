"""The JSON encoding: the schema's structs as msgspec writes them."""

from typing import TypeVar

import msgspec

from torchcask.errors import InvalidError, LimitError, UnsupportedError
from torchcask.records.interface import check_json_size

T = TypeVar("T")


def encode(value: object, what: str) -> bytes:
    try:
        data = msgspec.json.encode(value)
    except UnicodeError as error:
        raise UnsupportedError(
            f"{what} has text that is not Unicode ({error}). Change it."
        ) from None
    check_json_size(what, data)
    return data


def decode(data: bytes | bytearray, kind: type[T], what: str) -> T:
    check_json_size(what, data)
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidError(f"{what} does not fit the schema: {str(error)[:500]}") from None
    except RecursionError:
        raise LimitError(f"{what} is nested past the limit. Distrust the file.") from None
