"""The folders in which savers of a directory write their records before moving them in.

A lock keeps the savers on one host apart. On NFS it may not reach other hosts, and Windows has
none. So each saver has a staging folder of its own, and nothing here relies on the lock.
"""

import os
import re
import socket
import time

from xxhash import xxh3_64_hexdigest

from torchcask.records import platform

_PREFIX = ".torchcask-partial"
_NAME = re.compile(rf"{re.escape(_PREFIX)}-(?P<host>\w+)-(?P<pid>\d{{1,9}})-\w+")
# If its saver is not known to have ended, a folder is abandoned after this long without a change.
_ABANDONED_SECONDS = 24 * 3600


def _host() -> str:
    """Names the processes among which this one's id is unique. Containers may share a host name."""
    return xxh3_64_hexdigest(os.fsencode(socket.gethostname() + platform.process_namespace()))


def new_staging(root: str) -> str:
    """Makes a staging folder whose name tells which process owns it, and returns its path."""
    path = os.path.join(root, f"{_PREFIX}-{_host()}-{os.getpid()}-{os.urandom(8).hex()}")
    os.mkdir(path)
    return path


def stagings(root: str) -> list[str]:
    """The paths of all staging folders in a directory."""
    with os.scandir(root) as entries:
        return [
            entry.path
            for entry in entries
            if entry.name.startswith(_PREFIX) and entry.is_dir(follow_symlinks=False)
        ]


def is_abandoned(staging: str) -> bool:
    """Whether the folder's saver has stopped without removing it."""
    owner = _NAME.fullmatch(os.path.basename(staging))
    try:
        pid = int(owner["pid"]) if owner and owner["host"] == _host() else None
        if pid is not None and platform.is_known_to_have_ended(pid):
            return True
        return time.time() - os.stat(staging).st_mtime > _ABANDONED_SECONDS
    except OSError:  # The saver is another user's process, or has just removed the folder.
        return False
