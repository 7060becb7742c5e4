"""What all fsspec back ends are called through: their errors become ours, after retries."""

import contextlib
from collections.abc import Iterator
from typing import Any

import fsspec
import tenacity

from torchcask.errors import AccessError, CaskError
from torchcask.records.locations import StorageOptions, without_secrets

ATTEMPTS = 6
FIRST_WAIT_SECONDS = 0.2
# No attempt starts later than this after the first, whatever wait the server asks for.
PATIENCE_SECONDS = 120


class TransientError(Exception):
    """A failure that may pass. `retry_after` is the seconds that the server asked us to wait."""

    def __init__(self, retry_after: float = 0) -> None:
        self.retry_after = retry_after


_BACK_OFF = tenacity.wait_exponential(FIRST_WAIT_SECONDS) + tenacity.wait_random(
    0, FIRST_WAIT_SECONDS
)


def _wait(state: tenacity.RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    return max(_BACK_OFF(state), getattr(error, "retry_after", 0))


retrying = tenacity.retry(
    retry=tenacity.retry_if_exception_type((TransientError, ConnectionError, TimeoutError)),
    wait=_wait,
    stop=tenacity.stop_after_attempt(ATTEMPTS) | tenacity.stop_before_delay(PATIENCE_SECONDS),
    reraise=True,
)


@contextlib.contextmanager
def reported(url: str) -> Iterator[None]:
    """Each back end has its own errors, and they quote the URL with its credentials."""
    try:
        yield
    except CaskError:
        raise
    except Exception as error:
        raise AccessError(_explain(error, url)) from None


def _explain(error: Exception, url: str) -> str:
    cause = error.__cause__ or error
    if isinstance(error, ImportError):
        return f"{str(error).rstrip('.')}. Install that fsspec back end."
    if isinstance(cause, FileNotFoundError):
        return "there is no such object. Check the URL."
    text = f"{type(cause).__name__}: {cause}".rstrip(": .")
    if hasattr(cause, "status") and hasattr(cause, "message"):  # aiohttp's text adds the URL
        text = f"the server answers {cause.status} {cause.message}"
    text = without_secrets(text, url)
    if isinstance(error, TransientError) and error.retry_after:
        return f"{text}. Try again in {error.retry_after:.0f} seconds, as the server asks."
    return f"{text}. Check the URL, the connection and `storage_options`."


def file_system(url: str, options: StorageOptions) -> tuple[Any, str]:
    """The URL's back end, and its path there."""
    fs, path = fsspec.core.url_to_fs(url, **(options or {}))
    fs.invalidate_cache(path)
    return fs, path


def scheme_of(url: str) -> str:
    """Of a chain, such as `simplecache::s3://`, the outermost."""
    return url.partition(":")[0].lower()
