"""What every use of an fsspec back end shares: opening it, retries, and reporting its errors."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import fsspec
import tenacity

from torchcask.errors import AccessError, CaskError, NotFoundError
from torchcask.records.locations import StorageOptions, without_secrets

ATTEMPTS = 6
FIRST_WAIT_SECONDS = 0.2
# No attempt starts later than this after the first, whatever wait the server asks for.
PATIENCE_SECONDS = 120


class Part(NamedTuple):
    """Some bytes of a remote object."""

    start: int
    data: bytes
    total: int  # the size of the whole object

    @property
    def end(self) -> int:
        return self.start + len(self.data)

    def covers(self, start: int, end: int) -> bool:
        return self.start <= start and end <= self.end


class TransientError(Exception):
    """A failure that may pass. `retry_after` is the seconds that the server asked us to wait."""

    def __init__(self, retry_after: float = 0) -> None:
        self.retry_after = retry_after


_BACK_OFF = tenacity.wait_exponential(FIRST_WAIT_SECONDS)
_JITTER = tenacity.wait_random(0, FIRST_WAIT_SECONDS)


def _seconds_to_wait(state: tenacity.RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    asked_for = getattr(error, "retry_after", 0)
    return max(_BACK_OFF(state) + _JITTER(state), asked_for)


# A function with this decorator is called again after a failure that may pass.
retrying = tenacity.retry(
    retry=tenacity.retry_if_exception_type((TransientError, ConnectionError, TimeoutError)),
    wait=_seconds_to_wait,
    stop=tenacity.stop_after_attempt(ATTEMPTS) | tenacity.stop_before_delay(PATIENCE_SECONDS),
    reraise=True,
)


@contextlib.contextmanager
def reported(url: str) -> Iterator[None]:
    """Turns any error of a back end in the block into an AccessError.

    The original is not chained to it, because back ends quote the URL with its credentials.
    """
    try:
        yield
    except CaskError:
        raise
    except Exception as error:
        cause = error.__cause__ or error
        is_missing = isinstance(error, FileNotFoundError) or getattr(cause, "status", None) == 404
        raise (NotFoundError if is_missing else AccessError)(_explain(error, url)) from None


def _explain(error: Exception, url: str) -> str:
    cause = error.__cause__ or error
    if isinstance(error, ImportError):
        return f"{str(error).rstrip('.')}. Install that fsspec back end."
    if isinstance(cause, FileNotFoundError):
        return "there is no such object. Check the URL."
    if hasattr(cause, "status") and hasattr(cause, "message"):
        # This is an error of aiohttp, whose own text would repeat the URL.
        text = f"the server answers {cause.status} {cause.message}"
    else:
        text = f"{type(cause).__name__}: {cause}".rstrip(": .")
    text = without_secrets(text, url)
    if isinstance(error, TransientError) and error.retry_after:
        return f"{text}. Try again in {error.retry_after:.0f} seconds, as the server asks."
    return f"{text}. Check the URL, the connection and `storage_options`."


def file_system(url: str, options: StorageOptions) -> tuple[fsspec.AbstractFileSystem, str]:
    """The URL's back end, and its path there."""
    fs, path = fsspec.core.url_to_fs(url, **(options or {}))
    # fsspec shares back ends within a process, so this one may remember an older object.
    fs.invalidate_cache(path)
    return fs, path


def scheme_of(url: str) -> str:
    """The URL's scheme. Of a chain, such as `simplecache::s3://`, it is the outermost."""
    scheme, _, _ = url.partition(":")
    return scheme.lower()
