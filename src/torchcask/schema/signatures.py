"""Parses operator schemas, and checks a node's arguments against them.

A schema is torch's text for a signature: `aten::add(Tensor self, *, Scalar alpha=1) -> Tensor`.
"""

import functools

from msgspec import Struct

from torchcask.errors import InvalidError
from torchcask.limits import MAX_SCHEMA_LENGTH, check_limit
from torchcask.schema import arguments as a
from torchcask.schema.arguments import Argument
from torchcask.schema.program import Node


class Parameter(Struct, frozen=True):
    name: str
    type: str  # without its alias annotation
    default: str | None  # as the schema spells it
    keyword_only: bool
    alias: str  # `a` if the result may be a view of it, `a!` if it is written to


class Signature(Struct, frozen=True):
    parameters: tuple[Parameter, ...]
    variadic: bool
    returns: tuple[str, ...]

    def bind(self, node: Node) -> dict[str, Argument]:
        """The arguments that a node gives, by the names of their parameters."""
        names = [parameter.name for parameter in self.parameters if not parameter.keyword_only]
        bound = dict(zip(names, node.args, strict=False))
        bound.update(node.kwargs or {})
        return bound


# The types whose parentheses hold other types, and not an alias annotation. A tuple has no name.
_GENERIC_TYPES = ("", "Dict", "Future", "RRef", "Await", "Union")


@functools.lru_cache(maxsize=4096)
def parse_signature(schema: str) -> Signature:
    check_limit("the length of an operator's schema", len(schema), MAX_SCHEMA_LENGTH)
    head, arrow, returns = schema.rpartition(") -> ")
    _, bracket, listed = head.partition("(")
    if not (arrow and bracket):
        raise InvalidError(f"{schema[:200]!r} is not an operator schema")
    parameters = []
    keyword_only = False
    variadic = False
    for text in _split(listed):
        if text == "*":
            keyword_only = True
        elif text == "...":
            variadic = True
        else:
            parameters.append(_parse_parameter(text, keyword_only))
    return Signature(tuple(parameters), variadic, _parse_returns(returns))


def _parse_parameter(text: str, keyword_only: bool) -> Parameter:
    declared, equals, default = text.partition("=")
    annotated, _, name = declared.rpartition(" ")
    kind, alias = _split_alias(annotated)
    return Parameter(
        name=name,
        type=kind,
        default=default if equals else None,
        keyword_only=keyword_only,
        alias=alias,
    )


def _parse_returns(text: str) -> tuple[str, ...]:
    """The types of the results, without their names."""
    results = _split(text[1:-1]) if text.startswith("(") else [text]
    kinds = []
    for result in results:
        declared, _ = _split_alias(result)
        kinds.append(declared.partition(" ")[0])
    return tuple(kinds)


def _split(text: str) -> list[str]:
    """Splits at the commas that are outside all brackets and strings."""
    if not text:
        return []
    parts: list[str] = []
    depth = 0
    in_string = False
    for piece in text.split(", "):
        if depth or in_string:
            parts[-1] += ", " + piece
        else:
            parts.append(piece)
        if in_string or '"' in piece:
            piece, in_string = _without_strings(piece, in_string)
        depth += piece.count("(") + piece.count("[")
        depth -= piece.count(")") + piece.count("]")
    return parts


def _without_strings(text: str, starts_in_string: bool) -> tuple[str, bool]:
    """The text that is outside string literals, and whether it ends inside one."""
    unescaped = text.replace("\\\\", "").replace('\\"', "")
    runs = unescaped.split('"')
    outside = runs[1::2] if starts_in_string else runs[::2]
    has_odd_quotes = len(runs) % 2 == 0
    return "".join(outside), starts_in_string != has_odd_quotes


def _split_alias(kind: str) -> tuple[str, str]:
    """Takes the alias annotation out of a type: `Tensor(a!)[]` gives `Tensor[]` and `a!`."""
    if kind.startswith("Dict(") and ")(" in kind:
        head, _, rest = kind.rpartition(")(")
        alias, _, tail = rest.partition(")")
        return f"{head}){tail}", alias
    head, bracket, rest = kind.partition("(")
    if not bracket or head in _GENERIC_TYPES:
        return kind, ""
    alias, _, tail = rest.partition(")")
    return head + tail, alias


_NUMBERS = (bool, int, a.Float, a.Complex)
# The literals that torch accepts for each type. It prints some enums as `int`.
_ACCEPTED: dict[str, tuple[type, ...]] = {
    "Tensor": (*_NUMBERS, type(None)),
    "Scalar": _NUMBERS,
    "complex": _NUMBERS,
    "float": (bool, int, a.Float),
    "int": (bool, int, a.DType, a.Option),
    "SymInt": (bool, int),
    "bool": (bool, int, a.Float, type(None)),
    "SymBool": (bool, int),
    "str": (a.Text,),
    "ScalarType": (int, a.DType),
    "Layout": (int, a.Option),
    "MemoryFormat": (int, a.Option),
    "Device": (a.Device, a.Text),
    "Generator": (),
    "Storage": (),
}


def fits(argument: Argument, kind: str) -> bool:
    """Whether a parameter of this type takes the argument. Values of the graph fit anywhere."""
    if type(argument) is str:
        return True
    if argument is None and kind.endswith("?"):
        return True
    kind = kind.rstrip("?")
    if kind.endswith("]"):
        element, _, length = kind[:-1].rpartition("[")
        if isinstance(argument, a.List | a.Tuple | a.Size):
            return all(fits(item, element) for item in argument.items)
        # A list of fixed length, such as `int[2]`, also takes a single element.
        return bool(length) and fits(argument, element.rstrip("]"))
    return kind not in _ACCEPTED or type(argument) in _ACCEPTED[kind]


def misfit(node: Node, signature: Signature) -> str | None:
    """Why the node's arguments do not fit the signature, or None if they do."""
    positional = [each.name for each in signature.parameters if not each.keyword_only]
    if len(node.args) > len(positional) and not signature.variadic:
        return f"{len(node.args)} positional arguments where it takes {len(positional)}"
    given = dict(zip(positional, node.args, strict=False))
    for name, argument in (node.kwargs or {}).items():
        if name in given:
            return f"the argument {name!r} twice"
        given[name] = argument
    for parameter in signature.parameters:
        if parameter.name in given:
            argument = given.pop(parameter.name)
            if not fits(argument, parameter.type):
                return f"an argument {parameter.name!r} that is not of type {parameter.type}"
        elif parameter.default is None:
            return f"no argument {parameter.name!r}"
    if given:
        return f"the unknown argument {next(iter(given))!r}"
    return None


def default_of(parameter: Parameter) -> Argument:
    """A parameter's default as an argument. That of `int[2] stride=1` is the list `[1, 1]`."""
    value = _literal(parameter.default or "None")
    _, _, bracketed = parameter.type.rstrip("?").rpartition("[")
    length = bracketed[:-1]
    if length.isdigit() and len(length) < 3 and isinstance(value, int):
        return a.List((value,) * int(length))
    return value


_KEYWORDS = {"None": None, "True": True, "False": False}


def _literal(text: str) -> Argument:
    if text in _KEYWORDS:
        return _KEYWORDS[text]
    if text.startswith("[") and "[" not in text[1:]:
        items = _split(text[1:-1])
        return a.List(tuple(map(_literal, items)))
    try:
        if text.startswith('"'):
            return a.Text(_unescape(text[1:-1]))
        if text.lstrip("-").isdigit():
            return int(text)
        return a.encode_float(float(text))
    except ValueError:
        raise InvalidError(f"an operator schema has the unreadable default {text!r}") from None


def _unescape(text: str) -> str:
    """torch prints a string with C's escapes, applied to the bytes of its UTF-8."""
    utf8 = text.encode().decode("unicode_escape").encode("latin-1")
    return utf8.decode()
