"""Decodes compact storages as docs/format.md describes them, with none of torchcask's code."""

import itertools
import json
import struct
from base64 import b64decode

import numpy as np
import zstandard
from xxhash import xxh3_64_digest, xxh3_128_hexdigest

BLOCK = 2_097_152
CHUNK = 262_144


def digest(data):
    chunks = (data[at : at + CHUNK] for at in range(0, len(data), CHUNK))
    return xxh3_128_hexdigest(b"".join(map(xxh3_64_digest, chunks)))


def tree(entries, take, count, size):
    entry = next(entries)
    if entry > 0:
        data = take(entry)
        return np.frombuffer(
            data if entry == count * size else zstandard.decompress(data), f"<u{size}"
        )
    if entry == -2:
        preamble = take(next(entries))
        packed = tree(entries, take, count // 2, 1)
        words = np.concatenate([packed & 15, packed >> 4]) + np.uint8(preamble[0])
        for position, word in struct.iter_unpack("<IB", preamble[1:]):
            words[position] = word
        return words
    if entry == -3:
        is_kept = np.unpackbits(tree(entries, take, -(-count // 16), 1))[: count // 2] == 1
        pairs = np.zeros(count // 2, "<u2")
        pairs[is_kept] = tree(entries, take, int(is_kept.sum()), 2)
        return pairs.view("u1")
    low, high = (tree(entries, take, count, size // 2).astype(f"<u{size}") for _ in range(2))
    return low + (high << 4 * size) if entry == 0 else (low & 0x7F) + (high << 7) + (low >> 7 << 15)


def block(row, stored, base, count, size):
    method, _, planes, changes = row
    entries = iter(planes)
    rest = iter(stored)

    def take(length):
        return bytes(itertools.islice(rest, length))

    if method == "whole":
        return tree(entries, take, count, size).tobytes()
    words = np.frombuffer(base.ljust(count * size, b"\0"), f"<u{size}", count).copy()
    if method != "same":
        where = np.cumsum(tree(entries, take, changes, 4)) if method == "changes" else slice(None)
        steps = tree(entries, take, changes or count, size)
        words[where] += np.where(steps % 2, ~(steps // 2), steps // 2)
    return words.tobytes()


def storages(records, base):
    """The bytes of each compact storage, by row. `base` has those of the base's storages."""
    manifest = json.loads(records["manifest.json"])
    table = json.loads(records[f"extensions/{len(manifest['extensions']) - 1}-0"])
    listed = json.dumps([[len(each), digest(each)] for each in base], separators=(",", ":"))
    assert table["base"][1] == xxh3_128_hexdigest(listed.encode())
    rows = [row for row, storage in enumerate(manifest["storages"]) if storage[2] == "compact"]
    found = {}
    for row, (expected, base_row, word_size, blocks) in zip(rows, table["storages"], strict=True):
        theirs = b"" if base_row is None else base[base_row]
        rest = records[f"storages/{row}"]
        found[row] = b"" if blocks else theirs
        for each in blocks:
            start = len(found[row])
            count = min(BLOCK, manifest["storages"][row][0] - start) // word_size
            stored = rest[: sum(entry for entry in each[2] if entry > 0)]
            rest = rest[len(stored) :]
            data = block(each, stored, theirs[start:], count, word_size)
            assert xxh3_64_digest(stored + data) == b64decode(each[1])
            found[row] += data
        assert digest(found[row]) == expected
    return found
