"""The zip that `.pt2` and TorchScript files both are."""

import zlib

from torchcask.errors import DamagedError, ForbiddenError, UnsupportedError
from torchcask.limits import MAX_METADATA_BYTES, check_limit
from torchcask.records.interface import ALIGNMENT, FETCH_AGAIN
from torchcask.records.memory import allocate
from torchcask.records.zips import Members


class TorchZip:
    """Members by their path below the one top folder. Each is checked as it is read."""

    def __init__(self, members: Members) -> None:
        self._members = members
        marks = [
            path for path in members.infos if path.endswith(("/archive_format", "/constants.pkl"))
        ]
        if not marks:
            raise UnsupportedError(
                "it is from a torch before 2.9. Load and save it with a newer one."
            )
        self._root = min(marks, key=len).rpartition("/")[0] + "/"
        self.paths = [
            path.removeprefix(self._root) for path in members.infos if path.startswith(self._root)
        ]
        if "byteorder" in self.paths and self.read_metadata("byteorder") != b"little":
            raise UnsupportedError("it is big-endian. Load and save it with torch on this machine.")

    def read(self, path: str) -> memoryview:
        members, full = self._members, self._root + path
        if full not in members.infos:
            raise DamagedError(f"{path!r} is missing from the zip. {FETCH_AGAIN}")
        info, start = members.infos[full], members.start(full)
        mapping = None if info.compress_type or start % ALIGNMENT else members.source.mapping()
        if mapping is None:
            members.read_into(full, 0, data := allocate(info.file_size), repr(path))
        else:
            data = mapping[start : start + info.file_size]
        # torch never looks at these, and can be told to leave them zero.
        if info.CRC and zlib.crc32(data) != info.CRC:
            raise DamagedError(f"{path!r} fails its checksum. {FETCH_AGAIN}")
        return data

    def read_metadata(self, path: str) -> bytes:
        if info := self._members.infos.get(self._root + path):
            check_limit(f"the size of {path!r}", info.file_size, MAX_METADATA_BYTES)
        return bytes(self.read(path))


def needs_trust(what: str) -> ForbiddenError:
    return ForbiddenError(f"{what}. If you trust the file, pass --trust (in Python, trust=True).")
