"""Every error that torchcask raises. Each says what is wrong, where, and the way out."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class CaskError(Exception):
    """The base of every torchcask error.

    Attributes:
        file: The name of the file that it is about, if there is one.
        record: The record of that file that is at fault, such as `storages/3`, if one is.
        subject: What the message calls that record, such as the weight that it holds.
    """

    file: str | None = None
    record: str | None = None
    subject: str | None = None

    def __str__(self) -> str:
        message = super().__str__()
        if self.subject:
            message = f"{self.subject} {message}"
        if self.file:
            message = f"{self.file}: {message}"
        return printable(message)

    def in_record(self, record: str) -> "CaskError":
        """Makes a record the subject of the message. A layer above may know a better name."""
        self.record = record
        self.subject = f"record {record!r}"
        return self


class AccessError(CaskError):
    """A file or URL cannot be read or written."""


class NotFoundError(AccessError):
    """There is no such file or object."""


class FolderError(AccessError):
    """A URL names a folder."""


class ForeignFileError(CaskError):
    """The input is not a torchcask file."""


class DamagedError(CaskError):
    """The file's bytes are not the ones that were saved."""


class InvalidError(CaskError):
    """The checksums hold, but the contents break the format's rules."""

    def __str__(self) -> str:
        return f"{super().__str__()}. Save it again from the original program."


class LimitError(CaskError):
    """The input is past one of the limits in `torchcask.limits`."""


class VersionError(CaskError):
    """The file needs another version of torchcask, of torch or of an operator."""


class UnsupportedError(CaskError):
    """Something cannot be stored, converted or moved exactly."""


class UnknownOperatorError(CaskError):
    """The program calls an operator that this process has not registered."""


class UnknownClassError(CaskError):
    """A weight is of a class that this process has not imported."""


class ForbiddenError(CaskError):
    """The file asks for something that only a trusted file may."""


class UsageError(CaskError, ValueError):
    """A torchcask function was given a wrong argument."""


class InputError(CaskError, ValueError):
    """A loaded program was called with inputs that it was not exported for."""


class CaskWarning(UserWarning):
    """Something that affects no result was left out, or a request had no effect."""


def listed(names: Iterable[str], most: int = 8) -> str:
    found = list(names)
    rest = f" and {len(found) - most:,} more" if len(found) > most else ""
    return ", ".join(map(repr, found[:most])) + rest


def no_such_program(name: str, known: Iterable[str]) -> UsageError:
    return UsageError(f"it has no program {name!r}. Choose one of: {listed(known, 50)}.")


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


@contextmanager
def placed(where: str) -> Iterator[None]:
    """Puts `where`, such as a node or a weight, in front of any error from the block."""
    try:
        yield
    except CaskError as error:
        error.args = (f"{where}: {error.args[0]}",)
        raise


@contextmanager
def about(file: str) -> Iterator[None]:
    """Names `file` in any error from the block, and reports the system's errors as ours."""
    try:
        try:
            yield
        except OSError as error:
            cause = error.strerror or str(error) or type(error).__name__
            cls = NotFoundError if isinstance(error, FileNotFoundError) else AccessError
            raise cls(f"{cause}. Check the path, its permissions and the free space.") from error
    except CaskError as error:
        error.file = error.file or file
        raise
