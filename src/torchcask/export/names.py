"""Checks on the names from a file, which FX pastes into the Python source that it runs."""

import re

from torchcask.errors import ForbiddenError
from torchcask.values.names import check_name

_ADVICE = "Use torchcask.load, which takes any name."
# FX puts a name between quotes without escaping it.
_ESCAPES = re.compile(r'["\\]')


def check_identifier(name: str, what: str) -> str:
    """Returns a name that FX will write as a variable or a keyword, or refuses it."""
    if not name.isidentifier():
        raise ForbiddenError(
            f"the {what} {name[:200]!r} is not an identifier, as FX needs. {_ADVICE}"
        )
    return name


def check_quotable(name: str, what: str) -> str:
    """Returns a name that FX will write as a string, or refuses it."""
    if _ESCAPES.search(name) or not name.isprintable():
        raise ForbiddenError(f"the {what} {name[:200]!r} would be read as code by FX. {_ADVICE}")
    return name


def check_path(name: str, what: str, owner: type | None = None) -> str:
    """Returns an attribute path, or refuses it. It starts on an instance of `owner`, if given."""
    check_name(check_quotable(name, what), what)
    first = name.partition(".")[0]
    if owner and hasattr(owner, first):
        raise ForbiddenError(
            f"the {what} {name!r} would replace FX's attribute {first!r}. {_ADVICE}"
        )
    return name
