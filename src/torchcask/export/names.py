"""FX pastes names into the source that it runs, so those from a file must be harmless there."""

import re

from torchcask.errors import ForbiddenError
from torchcask.values.names import check_name

_ADVICE = "Use torchcask.load, which takes any name."
# FX puts a name between quotes without escaping it.
_ESCAPES = re.compile(r'["\\]')


def check_identifier(name: str, what: str) -> str:
    if not name.isidentifier():
        raise ForbiddenError(
            f"the {what} {name[:200]!r} is not an identifier, as FX needs. {_ADVICE}"
        )
    return name


def check_quotable(name: str, what: str) -> str:
    if _ESCAPES.search(name) or not name.isprintable():
        raise ForbiddenError(f"the {what} {name[:200]!r} would be read as code by FX. {_ADVICE}")
    return name


def check_path(name: str, what: str, owner: type | None = None) -> str:
    """A dotted name that becomes attributes, the first of them on an instance of `owner`."""
    check_name(check_quotable(name, what), what)
    if owner and hasattr(owner, first := name.partition(".")[0]):
        raise ForbiddenError(
            f"the {what} {name!r} would replace FX's attribute {first!r}. {_ADVICE}"
        )
    return name
