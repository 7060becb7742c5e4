"""The index file that zips and directories share, so that either can become the other."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from torchcask.errors import DamagedError, InvalidError
from torchcask.records.interface import (
    FETCH_AGAIN,
    Record,
    check_version,
    decode_index,
    encode_index,
)
from torchcask.version import FORMAT_VERSION

# This is the name of the index file.
LISTING = "torchcask.json"
# The path of every record starts with this.
FOLDER = "records/"
# The text of the index file starts with this.
SIGNATURE = b'{"torchcask":'
# The version matches alone, so that a newer format is recognised whatever follows it.
_HEAD = re.compile(
    re.escape(SIGNATURE)
    + rb"(?P<version>0|[1-9]\d{0,8}),"
    + rb'(?:"checksum":"(?P<checksum>\w{16})","records":)?'
)


class Listing(NamedTuple):
    version: int
    records: list[Record]


def encode_listing(records: Sequence[Record]) -> bytes:
    """The text has no line ends, so tools that convert them leave it alone."""
    index = encode_index(records)
    checksum = xxh3_64_hexdigest(index).encode()
    return b'%s%d,"checksum":"%s","records":%s}' % (SIGNATURE, FORMAT_VERSION, checksum, index)


def decode_listing(data: bytes | bytearray) -> Listing:
    head = _HEAD.match(data)
    if head is None:
        raise _damaged()
    version = int(head["version"])
    check_version(version)
    index = data[head.end() : -1]
    if not data.endswith(b"}") or xxh3_64_hexdigest(index).encode() != head["checksum"]:
        raise _damaged()
    records = decode_index(index, str)
    if not all(str(record.place).startswith(FOLDER) for record in records):
        raise InvalidError(f"{LISTING} lists a path outside {FOLDER}")
    return Listing(version, records)


def _damaged() -> DamagedError:
    return DamagedError(f"its index, {LISTING}, fails its checksum. {FETCH_AGAIN}")
