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

LISTING = "torchcask.json"
FOLDER = "records/"
SIGNATURE = b'{"torchcask":'
_HEAD = re.compile(
    re.escape(SIGNATURE) + rb'(0|[1-9]\d{0,8}),(?:"checksum":"(\w{16})","records":)?'
)


class Listing(NamedTuple):
    version: int
    records: list[Record]


def encode_listing(records: Sequence[Record]) -> bytes:
    """One line with no line end, which nothing that converts line ends will touch."""
    index = encode_index(records)
    checksum = xxh3_64_hexdigest(index).encode()
    return b'%s%d,"checksum":"%s","records":%s}' % (SIGNATURE, FORMAT_VERSION, checksum, index)


def decode_listing(data: bytes | bytearray) -> Listing:
    if head := _HEAD.match(data):
        check_version(int(head[1]))
        index = data[head.end() : -1]
        if data.endswith(b"}") and xxh3_64_hexdigest(index).encode() == head[2]:
            records = decode_index(index, str)
            if not all(str(record.place).startswith(FOLDER) for record in records):
                raise InvalidError(f"{LISTING} lists a path outside {FOLDER}")
            return Listing(int(head[1]), records)
    raise DamagedError(f"its index, {LISTING}, fails its checksum. {FETCH_AGAIN}")
