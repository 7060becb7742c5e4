"""The zip that `.pt2` files and TorchScript files are, and those of `torch.save`."""

import contextlib
import re
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Iterator

from torchcask.archive.attachments import File, in_memory
from torchcask.errors import CaskWarning, DamagedError, ForbiddenError, UnsupportedError, listed
from torchcask.limits import MAX_METADATA_BYTES, check_limit
from torchcask.records.interface import ALIGNMENT, FETCH_AGAIN, scratch_blocks
from torchcask.records.memory import allocate
from torchcask.records.zips import Members

_EXTRA = "extra/"
# What says only how the zip was written; and example inputs and source text, which we never keep.
_NOT_WORTH_A_WARNING = re.compile(
    r"archive_format|archive_version|byteorder|version|\.data/(version|serialization_id)"
    r"|(data/sample_inputs|traced_inputs)/.*|code/.*\.debug_pkl"
)


class TorchZip:
    """Members by their path below the one top folder. Each is checked as it is read."""

    def __init__(self, members: Members) -> None:
        self._members = members
        marks = ("/archive_format", "/constants.pkl", "/data.pkl")
        self._root = min((p for p in members.infos if p.endswith(marks)), key=len, default="")
        if not self._root:
            raise UnsupportedError(
                "its members are not in one top folder, as torch needs. Zip the folder itself."
            )
        self._root = self._root.rpartition("/")[0] + "/"
        members.count_in(self._root + _EXTRA)
        members.count_in(self._root + ".data/")
        self.paths = [
            path.removeprefix(self._root) for path in members.infos if path.startswith(self._root)
        ]
        self._unread = dict.fromkeys(members.infos)
        if "byteorder" in self.paths and self.read_metadata("byteorder") != b"little":
            raise UnsupportedError("it is big-endian. Load and save it with torch on this machine.")

    def _info(self, path: str) -> zipfile.ZipInfo:
        full = self._root + path
        if full not in self._members.infos:
            raise DamagedError(f"{path!r:.200} is missing from the zip. {FETCH_AGAIN}")
        self._unread.pop(full, None)
        return self._members.infos[full]

    def size(self, path: str) -> int:
        return self._info(path).file_size

    def stream(self, path: str) -> Iterator[memoryview]:
        """Blocks, each valid until the next is asked for. They are checked after the last."""
        info = self._info(path)
        self._members.read_ahead(self._root + path)
        checksum = 0
        for start, block in scratch_blocks(info.file_size):
            self._members.read_into(self._root + path, start, block)
            checksum = zlib.crc32(block, checksum)
            yield block
        _check(path, info, checksum)

    def read(self, path: str) -> memoryview:
        members = self._members
        full = self._root + path
        info = self._info(path)
        members.read_ahead(full)
        start = members.start(full)
        mapping = None if info.compress_type or start % ALIGNMENT else members.source.mapping()
        if mapping is None:
            data = allocate(info.file_size)
            members.read_into(full, 0, data)
        else:
            data = mapping[start : start + info.file_size]
        _check(path, info, zlib.crc32(data))
        return data

    def read_metadata(self, path: str) -> bytes:
        info = self._members.infos.get(self._root + path)
        if info:
            check_limit(f"the size of {path!r}", info.file_size, MAX_METADATA_BYTES)
        return bytes(self.read(path))

    @contextlib.contextmanager
    def rezipped(self, paths: Iterable[str], suffix: str) -> Iterator[str]:
        """The path of a new zip of these members. In the old one, torch could see others."""
        with tempfile.NamedTemporaryFile(suffix=suffix) as copy:
            with zipfile.ZipFile(copy, "w") as checked:
                for path in paths:
                    checked.writestr(f"module/{path}", self.read(path))
            copy.flush()
            yield copy.name

    def extra_files(self) -> list[File]:
        """What torch's `extra_files` put in the zip."""
        paths = sorted(path for path in self.paths if path.startswith(_EXTRA))
        return [in_memory(path.removeprefix(_EXTRA), self.read(path)) for path in paths]

    def warn_of_unread(self) -> None:
        paths = (path.removeprefix(self._root) for path in self._unread)
        dropped = [path for path in paths if not _NOT_WORTH_A_WARNING.fullmatch(path)]
        if dropped:
            message = f"no part of the program, and left out: {listed(dropped, 50)}."
            warnings.warn(message, CaskWarning, stacklevel=4)


def _check(path: str, info: zipfile.ZipInfo, checksum: int) -> None:
    # torch never checks a member's CRC, and can be told to leave it zero.
    if info.CRC and checksum != info.CRC:
        raise DamagedError(f"{path!r} fails its checksum. {FETCH_AGAIN}")


def needs_trust(what: str) -> ForbiddenError:
    return ForbiddenError(f"{what}. If you trust the file, pass --trust (in Python, trust=True).")
