"""Ranged requests over HTTP, on the aiohttp session of fsspec's back end."""

import email.utils
import re
import string
import time
import urllib.parse
from http import HTTPStatus

import aiohttp
import fsspec.asyn
import yarl

from torchcask.errors import AccessError
from torchcask.records.backends import Part, TransientError, retrying
from torchcask.records.locations import StorageOptions

CONNECT_SECONDS = 30
# A request fails when the server has sent nothing for this long.
SILENCE_SECONDS = 60
_TRANSIENT_STATUSES = (
    HTTPStatus.REQUEST_TIMEOUT,
    HTTPStatus.TOO_MANY_REQUESTS,
    HTTPStatus.INTERNAL_SERVER_ERROR,
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
)
_LOST_CONNECTION = (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError)
# These are connection errors too, but another attempt would end the same way.
_LASTING_ERRORS = (aiohttp.ClientSSLError, aiohttp.ClientConnectorDNSError)
_CONTENT_RANGE = re.compile(r"bytes (?P<start>\d+)-\d+/(?P<total>\d+)")


class HttpObject:
    """The `RemoteObject` for an http or https URL."""

    concurrency = 8

    def __init__(self, url: str, options: StorageOptions) -> None:
        self._fs = _http_file_system(options)
        self._url = _as_given(url)

    def first_part(self, size: int) -> Part:
        return self.part(0, size)

    @retrying
    def part(self, start: int, end: int) -> Part:
        part: Part = fsspec.asyn.sync(self._fs.loop, self._attempt, start, end)
        return part

    async def _attempt(self, start: int, end: int) -> Part:
        """Makes one request, and raises TransientError if another may do better."""
        try:
            return await self._get({"Range": f"bytes={start}-{end - 1}"})
        except aiohttp.ClientResponseError as error:
            if error.status not in _TRANSIENT_STATUSES:
                raise
            retry_after = error.headers.get("Retry-After", "") if error.headers else ""
            raise TransientError(_seconds(retry_after)) from error
        except _LASTING_ERRORS:
            raise
        except _LOST_CONNECTION as error:
            raise TransientError from error

    async def _get(self, range_header: dict[str, str]) -> Part:
        """Gets the range, or the whole object if `range_header` is empty."""
        session = await self._fs.set_session()
        request = dict(self._fs.kwargs)
        request["headers"] = {
            # A range of a compressed body would not be that range of the file.
            "Accept-Encoding": "identity",
            **request.get("headers", {}),
            **range_header,
        }
        async with session.get(self._url, **request) as response:
            if response.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                # The object is empty, or was replaced by a shorter one.
                return Part(start=0, data=b"", total=0)
            response.raise_for_status()
            data = await response.read()
        if response.status >= HTTPStatus.MULTIPLE_CHOICES:
            raise AccessError("the server redirects, and does not say where. Check the URL.")
        sent = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
        if sent:
            return Part(start=int(sent["start"]), data=data, total=int(sent["total"]))
        if response.status != HTTPStatus.PARTIAL_CONTENT:
            # The server ignores ranges, and has sent the whole object.
            return Part(start=0, data=data, total=len(data))
        if not range_header:
            raise AccessError("the server sends a part, and does not say which. Download the file.")
        # A part is of no use without its offset and the object's size.
        return await self._get({})


def _http_file_system(options: StorageOptions) -> fsspec.AbstractFileSystem:
    """fsspec's back end, with our defaults for what the user's options leave open."""
    settings = dict(options or {})
    client_settings = {
        "trust_env": True,
        # The signature of a signed URL covers its exact spelling, also after a redirect.
        "requote_redirect_url": False,
        **settings.get("client_kwargs", {}),
    }
    settings["client_kwargs"] = client_settings
    timeout = settings.get("timeout", SILENCE_SECONDS)
    if "timeout" not in client_settings and not isinstance(timeout, aiohttp.ClientTimeout):
        # aiohttp's default limits the whole transfer, which a slow connection would exceed.
        settings["timeout"] = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=timeout)
    return fsspec.filesystem("http", **settings)


def _as_given(url: str) -> yarl.URL:
    """The URL with only what cannot be sent escaped: spaces, and letters outside ASCII."""
    parts = urllib.parse.urlsplit(url)
    origin = f"{parts.scheme}://{parts.netloc}"
    authority = yarl.URL(origin).raw_authority
    rest = urllib.parse.quote(url[len(origin) :], safe=string.punctuation)
    return yarl.URL(f"{parts.scheme}://{authority}{rest}", encoded=True)


def _seconds(retry_after: str) -> float:
    """The wait that a Retry-After header asks for. It holds a number of seconds or a date."""
    if retry_after.isascii() and retry_after.isdigit():
        return float(retry_after)
    date = email.utils.parsedate_tz(retry_after)
    if date is None:
        return 0
    return max(email.utils.mktime_tz(date) - time.time(), 0)
