"""The folders in which savers of a directory stage their records.

A lock keeps the savers on one host apart. On NFS it may not reach other hosts, so each saver has a
folder of its own, and nothing here counts on the lock.
"""

import os
import re
import socket
import time

from xxhash import xxh3_64_hexdigest

_PREFIX = ".torchcask-partial"
_NAME = re.compile(rf"{re.escape(_PREFIX)}-(?P<host>\w+)-(?P<pid>\d{{1,9}})-\w+")
# A folder from another host counts as abandoned once no record was added to it for this long.
_ABANDONED_SECONDS = 24 * 3600


def _host() -> str:
    """Containers can share a host name, and each counts its own processes."""
    processes = "/proc/self/ns/pid"
    namespace = os.readlink(processes) if os.path.exists(processes) else ""
    return xxh3_64_hexdigest(os.fsencode(socket.gethostname() + namespace))


def new_staging(root: str) -> str:
    path = os.path.join(root, f"{_PREFIX}-{_host()}-{os.getpid()}-{os.urandom(8).hex()}")
    os.mkdir(path)
    return path


def stagings(root: str) -> list[str]:
    with os.scandir(root) as entries:
        return [
            entry.path
            for entry in entries
            if entry.name.startswith(_PREFIX) and entry.is_dir(follow_symlinks=False)
        ]


def is_abandoned(staging: str) -> bool:
    owner = _NAME.fullmatch(os.path.basename(staging))
    try:
        if owner and owner["host"] == _host():
            os.kill(int(owner["pid"]), 0)  # sends nothing, and fails if the process has ended
        return time.time() - os.stat(staging).st_mtime > _ABANDONED_SECONDS
    except ProcessLookupError:
        return True
    except OSError:  # it is another user's, or its saver has just removed it
        return False
