"""The folder of a sharded checkpoint, on a disk or in an object store."""

import contextlib
import os
import posixpath
from abc import ABC, abstractmethod

from torchcask.errors import AccessError
from torchcask.records import platform
from torchcask.records.backends import reported, retrying
from torchcask.records.locations import StorageOptions, inside, is_url
from torchcask.records.uploads import is_object_store, writable_file_system


class Folder(ABC):
    """Lists and removes files by name. They are read and written by their `path`.

    Attributes:
        is_local: Whether it is on a disk, which can fill up, and can be locked.
        is_thread_safe: Whether several threads may use it at once.
    """

    is_local: bool
    is_thread_safe = True

    def __init__(self, location: str, options: StorageOptions) -> None:
        self.location = location
        self.options = options

    def path(self, name: str) -> str:
        return inside(self.location, name)

    @abstractmethod
    def make(self) -> None:
        """Makes it and its parents, if they are missing."""

    @abstractmethod
    def names(self) -> list[str]:
        """Of what is in it now."""

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def remove(self, name: str) -> None: ...

    def locked(self) -> contextlib.AbstractContextManager[object]:
        """Keeps other savers waiting, where there are locks."""
        return contextlib.nullcontext()


def folder_at(location: str, options: StorageOptions) -> Folder:
    return (_RemoteFolder if is_url(location) else _LocalFolder)(location, options)


def _is_a_file() -> AccessError:
    return AccessError("it is a file, and a sharded checkpoint is a folder. Give another name.")


class _LocalFolder(Folder):
    is_local = True

    def make(self) -> None:
        if os.path.isfile(self.location):
            raise _is_a_file()
        if not os.path.isdir(self.location):
            os.makedirs(self.location, exist_ok=True)
            platform.sync_folder(os.path.dirname(os.path.realpath(self.location)))

    def names(self) -> list[str]:
        return os.listdir(self.location)

    def has(self, name: str) -> bool:
        return os.path.isfile(self.path(name))

    def remove(self, name: str) -> None:
        os.unlink(self.path(name))

    def locked(self) -> contextlib.AbstractContextManager[object]:
        return platform.locked_folder(self.location)


class _RemoteFolder(Folder):
    is_local = False

    def __init__(self, location: str, options: StorageOptions) -> None:
        super().__init__(location, options)
        with reported(location):
            self._fs, self._path = writable_file_system(location, options)
        self.is_thread_safe = bool(self._fs.async_impl)

    def make(self) -> None:
        with reported(self.location):
            if retrying(self._fs.isfile)(self._path):
                raise _is_a_file()
            # An object store has no folders. Its back end would make a bucket of a mistyped name.
            if not is_object_store(self.location):
                retrying(self._fs.makedirs)(self._path, exist_ok=True)

    def names(self) -> list[str]:
        with reported(self.location), contextlib.suppress(FileNotFoundError):
            self._fs.invalidate_cache(self._path)
            paths = retrying(self._fs.ls)(self._path, detail=False)
            return [posixpath.basename(path.rstrip("/")) for path in paths]
        return []

    def has(self, name: str) -> bool:
        with reported(self.location):
            self._fs.invalidate_cache(self._path)
            return bool(retrying(self._fs.exists)(posixpath.join(self._path, name)))

    def remove(self, name: str) -> None:
        with reported(self.location):
            retrying(self._fs.rm_file)(posixpath.join(self._path, name))
