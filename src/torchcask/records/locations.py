"""The ways to name a file: a path, a URL or a file object."""

import os
import re
from collections.abc import Mapping
from typing import IO, Any, TypeAlias

from torchcask.errors import UsageError

Location: TypeAlias = "str | os.PathLike[str] | IO[bytes]"
StorageOptions: TypeAlias = Mapping[str, Any] | None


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


def _path_of(file_url: str) -> str:
    """The reverse of `Path.as_uri`."""
    from urllib.parse import unquote_to_bytes

    path = re.sub(r"^file://(localhost(?=/))?", "", file_url)
    return os.fsdecode(unquote_to_bytes(os.fsencode(path)))


def is_url(text: str) -> bool:
    return "://" in text and re.match(r"[a-z][\w+.-]+(::[\w+.-]+)*://", text, re.I) is not None


def display_name(location: Location) -> str:
    """What messages call the file."""
    if isinstance(location, bytes) and (0 in location or len(location) > 4096):
        raise UsageError("expected a path or a URL. Bytes in memory go in an io.BytesIO.")
    if not isinstance(location, str | bytes | os.PathLike):
        name = getattr(location, "name", None)
        return display_name(name) if isinstance(name, str) else f"<{type(location).__name__}>"
    text = os.fsdecode(location)
    return without_secrets(text, text) if is_url(text) and not text.startswith("file:") else text


def without_secrets(text: str, url: str) -> str:
    """`text` without the user, password or query of `url`, or of any URL in it."""
    from urllib.parse import unquote

    # A password is often typed unescaped, with a `/` or an `@` in it.
    login = re.search(r"://([^/:@]*:[^?]*|[^/@?]*)@", url)
    password = login[1].partition(":")[2] if login else ""
    if login:
        text = text.replace(login[1] + "@", "")
    text = re.sub(r"://[^/\s@]*@", "://", text)
    # A query may hold quotes. One that was typed may hold spaces too.
    query = url.partition("?")[2]
    text = text.replace(f"?{query}", "") if query else text
    text = re.sub(r"(://[^\s?#]*)[?#]\S*", r"\1", text)
    for secret in (query, password):
        for spelling in {secret, unquote(secret)} if len(secret) > 3 else ():
            text = text.replace(spelling, "***")
    return text
