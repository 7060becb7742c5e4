"""The ways to name a file: a path, a URL or a file object.

`import torchcask` imports this module, so what only URLs need is imported where it is used.
"""

import os
import re
from collections.abc import Mapping, Sequence
from typing import IO, Any, NamedTuple, TypeAlias

from torchcask.errors import UsageError

Location: TypeAlias = "str | os.PathLike[str] | IO[bytes]"
# One base, or those of a chain.
Bases: TypeAlias = "Location | Sequence[Location] | None"
# These are keyword arguments for the fsspec back end of a URL.
StorageOptions: TypeAlias = Mapping[str, Any] | None

# In a sharded checkpoint's folder, this file describes the whole.
SHARDS_INDEX = "index.cask"

_LONGEST_PATH = 4096
# Hiding a secret that is shorter than this would blot out ordinary text too.
_SHORTEST_SECRET = 4


class Address(NamedTuple):
    """An absolute path or a URL, with what it takes to open it."""

    path: str
    options: StorageOptions = None

    def beside(self, name: str) -> "Address":
        """The file of this name in the same folder."""
        return self._replace(path=inside(self.folder().path, name))

    def folder(self) -> "Address":
        if not is_url(self.path):
            return self._replace(path=os.path.dirname(self.path))
        url, mark, query = self.path.partition("?")
        scheme, _, rest = url.partition("://")
        return self._replace(path=f"{scheme}://{rest.rpartition('/')[0]}{mark}{query}")

    def file_name(self) -> str:
        return os.path.basename(self.path.partition("?")[0] if is_url(self.path) else self.path)


def inside(folder: str, name: str) -> str:
    """The path or URL of a file in a folder. A URL keeps its query, which may hold a token."""
    if not is_url(folder):
        return os.path.join(folder, name)
    url, mark, query = folder.partition("?")
    return f"{url.removesuffix('/')}/{name}{mark}{query}"


def resolve(location: Location, method: str) -> "str | IO[bytes]":
    """A path or URL as a string, or a file object that has `method`."""
    if isinstance(location, str | bytes | os.PathLike):
        text = os.fsdecode(location)
        if text.startswith("file://"):
            text = _path_of(text)
        if "\0" in text or not text:
            raise UsageError(f"{text!r} is not a path.")
        return os.path.expanduser(text)
    if not hasattr(location, method):
        raise UsageError(
            f"expected a path, a URL or a binary file object, not {type(location).__name__}. "
            "Bytes in memory go in an io.BytesIO."
        )
    return location


def listed_locations(base: Bases) -> list[Location]:
    if isinstance(base, Sequence) and not isinstance(base, str | bytes):
        return list(base)
    return [] if base is None else [base]


def fixed_location(dest: Location) -> "str | IO[bytes]":
    """What a destination means now, whatever the working directory is later."""
    target = resolve(dest, "write")
    return absolute(target) if isinstance(target, str) and not is_url(target) else target


def absolute(path: str) -> str:
    """Unlike `abspath`, it leaves a `..` that follows a link to the system."""
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def _path_of(file_url: str) -> str:
    """The reverse of `Path.as_uri`."""
    from urllib.parse import unquote_to_bytes

    from torchcask.records.platform import path_from_url

    escaped = re.sub(r"^file://(localhost(?=/))?", "", file_url)
    return path_from_url(os.fsdecode(unquote_to_bytes(os.fsencode(escaped))))


def is_url(text: str) -> bool:
    """Whether `text` starts with a scheme, or a chain of them. One letter is a Windows drive."""
    return "://" in text and re.match(r"[a-z][\w+.-]+(::[\w+.-]+)*://", text, re.I) is not None


def display_name(location: Location) -> str:
    """What messages call the file."""
    if isinstance(location, bytes) and (0 in location or len(location) > _LONGEST_PATH):
        raise UsageError("expected a path or a URL. Bytes in memory go in an io.BytesIO.")
    if not isinstance(location, str | bytes | os.PathLike):
        name = getattr(location, "name", None)
        return display_name(name) if isinstance(name, str) else f"<{type(location).__name__}>"
    text = os.fsdecode(location)
    if is_url(text) and not text.startswith("file:"):
        return without_secrets(text, text)
    return text


def without_secrets(text: str, url: str) -> str:
    """`text` without the user, password or query of `url`, or of any URL in it."""
    from urllib.parse import unquote

    # The login and query of `url` are removed by their exact text. They are often typed without
    # escapes, so the patterns for other URLs would stop at a `/`, an `@` or a space in them.
    password = ""
    login = re.search(r"://([^/:@]*:[^?]*|[^/@?]*)@", url)
    if login:
        _, _, password = login[1].partition(":")
        text = text.replace(login[1] + "@", "")
    text = re.sub(r"://[^/\s@]*@", "://", text)

    _, _, query = url.partition("?")
    if query:
        text = text.replace(f"?{query}", "")
    text = re.sub(r"(://[^\s?#]*)[?#]\S*", r"\1", text)

    # A back end may also quote either one apart from its URL.
    for secret in (query, password):
        if len(secret) >= _SHORTEST_SECRET:
            for spelling in {secret, unquote(secret)}:
                text = text.replace(spelling, "***")
    return text
