"""Strings, which to the interpreter are bytes of UTF-8, and the text that it gives other values."""

import enum
import math
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch

from torchcask.transpile.equivalents.containers import take_slice

# The interpreter's `%` knows no flags, widths or precisions.
_PERCENT_FIELD = re.compile(r"%(.?)", re.DOTALL)
# The last four are the bytes of Unicode's own separators, which the interpreter takes one by one.
_BREAKS = rb"\n\r\v\f\x1c\x1d\x1e\x85\xe2\x80\xa8\xa9"
_LINE_BREAK = re.compile(rb"([%s])" % _BREAKS)
_SPACE = re.compile(rb"[ \t%s]" % _BREAKS)
_INTEGER = re.compile(r"\s*[-+]?[0-9]+", re.ASCII)
_FLOAT = re.compile(
    r"\s*[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf(inity)?|nan)", re.ASCII | re.IGNORECASE
)


def _to_bytes(value: Any) -> Any:
    """A part of a character, which slicing can make, is kept as a lone surrogate."""
    if isinstance(value, list):
        return [_to_bytes(item) for item in value]
    return value.encode("utf-8", "surrogateescape") if isinstance(value, str) else value


def _to_text(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_to_text, value))
    return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else value


def _on_bytes(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments: _to_text(function(*map(_to_bytes, arguments)))


def spell(value: Any) -> str:
    """What `str(value)` gives in a script. A tensor reads as it does in Python."""
    if isinstance(value, float):
        return _spell_float(value)
    if isinstance(value, complex):
        sign = "-" if value.imag < 0 else "+"
        return f"{_spell_float(value.real)}{sign}{_spell_float(abs(value.imag))}j"
    if isinstance(value, list):
        return f"[{', '.join(map(spell, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(spell, value))}{',' if len(value) == 1 else ''})"
    if isinstance(value, dict):
        pairs = (f"{spell(key)}: {spell(item)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, enum.Enum):
        return f"Enum<{type(value).__name__}.{value.name}>"
    return str(value)


def _spell_float(number: float) -> str:
    if math.isnan(number) and math.copysign(1, number) < 0:
        return "-nan"
    if -(2**63) <= number < 2**63 and number == int(number):
        return f"{int(number)}."
    return f"{number:.17g}"


def _format(template: str, *arguments: Any) -> str:
    """Only `{}` is a field. Python's `format` would let a file read any attribute of a value."""
    first, *rest = template.split("{}")
    if len(arguments) < len(rest):
        raise IndexError(f"Too few arguments for format string: {template}")
    filled = (spell(value) + text for value, text in zip(arguments, rest, strict=False))
    return first + "".join(filled)


def _percent_format(template: str, *arguments: Any) -> str:
    is_tuple = len(arguments) == 1 and isinstance(arguments[0], tuple)
    remaining = list(reversed(arguments[0] if is_tuple else arguments))

    def fill(field: re.Match[str]) -> str:
        if field[1] == "%":
            return "%"
        if not remaining:
            raise TypeError("Too few arguments for format string")
        return _percent_field(field[1], remaining.pop())

    return _PERCENT_FIELD.sub(fill, template)


def _percent_field(letter: str, value: Any) -> str:
    is_number = isinstance(value, int | float | torch.SymInt)
    if letter == "s":
        return spell(value)
    if letter in ("d", "i") and is_number and not isinstance(value, float):
        return str(int(value))
    if letter in ("e", "E", "f", "F") and is_number:
        return format(float(value), letter.replace("F", "f"))
    if letter == "c" and isinstance(value, int):
        return str(_to_text(bytes([value % 256])))
    if letter == "c" and isinstance(value, str) and len(_to_bytes(value)) == 1:
        return value
    raise TypeError(f"the format %{letter} cannot take a {type(value).__name__}")


def _parse_int(text: str) -> int:
    if not _INTEGER.fullmatch(text) or not -(2**63) <= int(text) < 2**63:
        raise ValueError(f"invalid literal for int() with base 10: '{text}'")
    return int(text)


def _parse_float(text: str) -> float:
    if text.lower().lstrip(" +-").startswith("0x"):
        return float.fromhex(text)
    if not _FLOAT.fullmatch(text):
        raise ValueError(f"could not convert string to float: '{text}'")
    return float(text)


def _bounds(text: bytes, start: int, end: int) -> tuple[int, int]:
    """Of the part to search. An end of -1 is the end of the text."""
    if start < 0:
        start = max(0, len(text) + start)
    if end < 0:
        end = max(0, len(text) + end + 1)
    return start, end


def _part(text: bytes, start: int, end: int) -> bytes:
    if start > len(text):
        raise IndexError("the search starts beyond the end of the string")
    return text[start:end] if end >= start else text[start:]


def _finding(search: Callable[[bytes, bytes], int], must_find: bool) -> Callable[..., int]:
    def find(text: bytes, wanted: bytes, start: int, end: int) -> int:
        start, end = _bounds(text, start, end)
        found = search(_part(text, start, end) if end > start else b"", wanted)
        if found < 0 and must_find:
            raise ValueError("substring not found")
        return found if found < 0 else start + found

    return find


def _in_bounds(test: Callable[[bytes, bytes], bool]) -> Callable[..., bool]:
    return lambda text, wanted, start, end: test(_part(text, *_bounds(text, start, end)), wanted)


def _count(text: bytes, wanted: bytes, start: int, end: int) -> int:
    """A match counts if it starts before the end."""
    start, end = _bounds(text, start, end)
    return text.count(wanted, start, end + len(wanted) - 1) if end > start else 0


def _split(text: bytes, separator: bytes | None, most: int) -> list[bytes]:
    """At white space, there is no limit to the number of parts."""
    if separator is None:
        return [word for word in _SPACE.split(text) if word]
    return text.split(separator, most)


def _split_lines(text: bytes, keep_ends: bool) -> list[bytes]:
    """Each byte of a line break ends a line, and is kept as an item of its own."""
    *parts, last = _LINE_BREAK.split(text)
    return (parts if keep_ends else parts[::2]) + ([last] if last else [])


def _expand_tabs(text: bytes, size: int) -> bytes:
    """A line break does not restart the count of columns."""
    expanded, *rest = text.split(b"\t")
    for part in rest:
        expanded += (b" " * (size - len(expanded) % size) if size > 0 else b"") + part
    return expanded


def _character(text: bytes, index: int) -> bytes:
    return bytes([text[index]])


def _ordinal(text: bytes) -> int:
    if len(text) != 1:
        raise TypeError(f"String for ord() must be 1 character, found {len(text)}")
    return text[0]


def _from_ordinal(number: int) -> bytes:
    if not 0 <= number < 0x110000:
        raise ValueError(f"chr() arg not in range(0x110000), found {number}")
    return bytes([number % 256])


def _is_identifier(text: bytes) -> bool:
    return text.isalnum() and not text[:1].isdigit()


def _warn(message: str, _stacklevel: int) -> None:
    if not torch.compiler.is_compiling():
        warnings.warn(message, UserWarning, stacklevel=2)


_LIKE_PYTHONS = """
    capitalize center isalnum isalpha isdigit islower isspace istitle isupper join ljust lower
    lstrip partition replace rjust rpartition rsplit rstrip strip swapcase title upper
"""
_ON_BYTES: dict[str, Callable[..., Any]] = {
    **{f"aten::{name}": getattr(bytes, name) for name in _LIKE_PYTHONS.split()},
    "aten::split.str": _split,
    "aten::len.str": len,
    "aten::add.str": lambda a, b: a + b,
    "aten::__getitem__.str": _character,
    "prim::StringIndex": _character,
    "aten::slice.str": take_slice,
    "aten::list": lambda text: [bytes([each]) for each in text],
    "aten::zfill": lambda text, width: text.rjust(width, b"0"),
    "aten::ord": _ordinal,
    "aten::chr": _from_ordinal,
    "aten::splitlines": _split_lines,
    "aten::expandtabs": _expand_tabs,
    "aten::count": _count,
    "aten::find": _finding(bytes.find, must_find=False),
    "aten::rfind": _finding(bytes.rfind, must_find=False),
    "aten::index.str": _finding(bytes.find, must_find=True),
    "aten::rindex": _finding(bytes.rfind, must_find=True),
    "aten::startswith": _in_bounds(bytes.startswith),
    "aten::endswith": _in_bounds(bytes.endswith),
    "aten::isdecimal": bytes.isdigit,
    "aten::isnumeric": bytes.isdigit,
    "aten::isidentifier": _is_identifier,
    "aten::isprintable": lambda text: all(32 <= each < 127 for each in text),
}

EQUIVALENTS: dict[str, Callable[..., Any]] = {
    **{name: _on_bytes(function) for name, function in _ON_BYTES.items()},
    "aten::str": spell,
    "aten::format": _format,
    "aten::percentFormat": _percent_format,
    "aten::Int.str": _parse_int,
    "aten::Float.str": _parse_float,
    "aten::warn": _warn,
    "prim::Print": lambda *values: print(*map(spell, values)),
}
