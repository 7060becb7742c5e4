"""Ranged requests over HTTP, on the session of fsspec's back end."""

import email.utils
import re
import string
import time
import urllib.parse

import aiohttp
import fsspec.asyn
import yarl

from torchcask.errors import AccessError
from torchcask.records.backends import TransientError, retrying
from torchcask.records.locations import StorageOptions
from torchcask.records.sources import Part

CONNECT_SECONDS = 30
SILENCE_SECONDS = 60
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_RANGE_NOT_SATISFIABLE = 416
_LOST_CONNECTION = (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError)
_LASTING = (aiohttp.ClientSSLError, aiohttp.ClientConnectorDNSError)


class HttpObject:
    concurrency = 8

    def __init__(self, url: str, options: StorageOptions) -> None:
        settings = dict(options or {})
        # A signature covers the URL's exact spelling, also that of a redirect's target.
        client = {"trust_env": True, "requote_redirect_url": False}
        settings["client_kwargs"] = client = client | settings.get("client_kwargs", {})
        silence = settings.get("timeout", SILENCE_SECONDS)
        if "timeout" not in client and not isinstance(silence, aiohttp.ClientTimeout):
            # aiohttp's default bounds the whole transfer, and not a silence.
            settings["timeout"] = aiohttp.ClientTimeout(
                sock_connect=CONNECT_SECONDS, sock_read=silence
            )
        self._fs = fsspec.filesystem("http", **settings)
        self._url = _as_given(url)

    def first_part(self, size: int) -> Part:
        return self.part(0, size)

    @retrying
    def part(self, start: int, end: int) -> Part:
        found: Part = fsspec.asyn.sync(self._fs.loop, self._attempt, start, end)
        return found

    async def _attempt(self, start: int, end: int) -> Part:
        try:
            return await self._get({"Range": f"bytes={start}-{end - 1}"})
        except aiohttp.ClientResponseError as error:
            if error.status not in _TRANSIENT_STATUSES:
                raise
            asked = error.headers.get("Retry-After", "") if error.headers else ""
            raise TransientError(_seconds(asked)) from error
        except _LASTING:
            raise
        except _LOST_CONNECTION as error:
            raise TransientError from error

    async def _get(self, wanted: dict[str, str]) -> Part:
        session = await self._fs.set_session()
        request = dict(self._fs.kwargs)
        # A range of an encoded body is not a range of the file.
        request["headers"] = {"Accept-Encoding": "identity", **request.get("headers", {}), **wanted}
        async with session.get(self._url, **request) as answer:
            if answer.status == _RANGE_NOT_SATISFIABLE:  # it is empty, or was replaced
                return Part(0, b"", 0)
            answer.raise_for_status()
            data = await answer.read()
        if answer.status >= 300:
            raise AccessError("the server redirects, and does not say where. Check the URL.")
        told = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", answer.headers.get("Content-Range", ""))
        if told:
            return Part(int(told[1]), data, int(told[2]))
        if answer.status != 206:  # a server that ignores Range has sent everything
            return Part(0, data, len(data))
        if not wanted:
            raise AccessError("the server sends a part, and does not say which. Download the file.")
        return await self._get({})


def _as_given(url: str) -> yarl.URL:
    """Only what cannot be sent is escaped: spaces, and letters outside ASCII."""
    parts = urllib.parse.urlsplit(url)
    authority = yarl.URL(f"{parts.scheme}://{parts.netloc}").raw_authority
    rest = url[len(f"{parts.scheme}://{parts.netloc}") :]
    escaped = urllib.parse.quote(rest, safe=string.punctuation)
    return yarl.URL(f"{parts.scheme}://{authority}{escaped}", encoded=True)


def _seconds(retry_after: str) -> float:
    """The header is a number of seconds or a date."""
    if retry_after.isascii() and retry_after.isdigit():
        return float(retry_after)
    date = email.utils.parsedate_tz(retry_after)
    return max(email.utils.mktime_tz(date) - time.time(), 0) if date else 0
