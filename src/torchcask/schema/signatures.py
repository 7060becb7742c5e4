"""Operator schemas, such as `aten::add(Tensor self, *, Scalar alpha=1) -> Tensor`, taken apart."""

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
    default: str | None
    keyword_only: bool
    alias: str  # `a` if the result may be a view of it, `a!` if it is written to


class Signature(Struct, frozen=True):
    parameters: tuple[Parameter, ...]
    variadic: bool
    returns: tuple[str, ...]

    def bind(self, node: Node) -> dict[str, Argument]:
        """The arguments that a node gives, by the names of their parameters."""
        names = [p.name for p in self.parameters if not p.keyword_only]
        return {**dict(zip(names, node.args, strict=False)), **(node.kwargs or {})}


def _split(text: str) -> list[str]:
    """Splits at the commas that are outside all brackets and strings."""
    parts: list[str] = []
    depth, quoted = 0, False
    for piece in text.split(", ") if text else ():
        if depth or quoted:
            parts[-1] += ", " + piece
        else:
            parts.append(piece)
        if '"' in piece or quoted:
            runs = piece.replace("\\\\", "").replace('\\"', "").split('"')
            piece, quoted = "".join(runs[quoted::2]), quoted ^ (len(runs) % 2 == 0)
        depth += piece.count("(") + piece.count("[") - piece.count(")") - piece.count("]")
    return parts


def _without_alias(kind: str) -> tuple[str, str]:
    if kind.startswith("Dict(") and ")(" in kind:
        head, _, rest = kind.rpartition(")(")
        alias, _, tail = rest.partition(")")
        return f"{head}){tail}", alias
    head, bracket, rest = kind.partition("(")
    if not bracket or head in ("", "Dict", "Future", "RRef", "Await", "Union"):
        return kind, ""
    alias, _, tail = rest.partition(")")
    return head + tail, alias


@functools.lru_cache(maxsize=4096)
def parse_signature(schema: str) -> Signature:
    check_limit("the length of an operator's schema", len(schema), MAX_SCHEMA_LENGTH)
    head, arrow, returns = schema.rpartition(") -> ")
    _, bracket, listed = head.partition("(")
    if not (arrow and bracket):
        raise InvalidError(f"{schema[:200]!r} is not an operator schema")
    parameters, keyword_only, variadic = [], False, False
    for text in _split(listed):
        if text == "*":
            keyword_only = True
        elif text == "...":
            variadic = True
        else:
            declared, equals, default = text.partition("=")
            kind, _, name = declared.rpartition(" ")
            kind, alias = _without_alias(kind)
            parameters.append(
                Parameter(name, kind, default if equals else None, keyword_only, alias)
            )
    results = _split(returns[1:-1]) if returns.startswith("(") else [returns]
    kinds = tuple(_without_alias(result)[0].partition(" ")[0] for result in results)
    return Signature(tuple(parameters), variadic, kinds)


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
    if type(argument) is str or (argument is None and kind.endswith("?")):
        return True
    kind = kind.rstrip("?")
    if kind.endswith("]"):
        element, _, length = kind[:-1].rpartition("[")
        if isinstance(argument, a.List | a.Tuple | a.Size):
            return all(fits(item, element) for item in argument.items)
        return bool(length) and fits(argument, element.rstrip("]"))  # `int[2]` takes one int too
    return kind not in _ACCEPTED or type(argument) in _ACCEPTED[kind]


def misfit(node: Node, signature: Signature) -> str | None:
    """Why the node's arguments do not fit the signature, or None if they do."""
    positional = [p for p in signature.parameters if not p.keyword_only]
    if len(node.args) > len(positional) and not signature.variadic:
        return f"{len(node.args)} positional arguments where it takes {len(positional)}"
    given = {p.name: argument for p, argument in zip(positional, node.args, strict=False)}
    for name, argument in (node.kwargs or {}).items():
        if name in given:
            return f"the argument {name!r} twice"
        given[name] = argument
    for parameter in signature.parameters:
        if parameter.name in given:
            if not fits(given.pop(parameter.name), parameter.type):
                return f"an argument {parameter.name!r} that is not of type {parameter.type}"
        elif parameter.default is None:
            return f"no argument {parameter.name!r}"
    return f"the unknown argument {next(iter(given))!r}" if given else None


def default_of(parameter: Parameter) -> Argument:
    """A parameter's default as an argument."""
    value = _literal(parameter.default or "None")
    length = parameter.type.rstrip("?").rpartition("[")[2][:-1]
    if length.isdigit() and len(length) < 3 and isinstance(value, int):
        return a.List((value,) * int(length))
    return value


def _literal(text: str) -> Argument:
    if text in ("None", "True", "False"):
        return None if text == "None" else text == "True"
    if text.startswith("[") and "[" not in text[1:]:
        return a.List(tuple(map(_literal, _split(text[1:-1]))))
    try:
        if text.startswith('"'):  # with C's escapes, over UTF-8
            return a.Text(text[1:-1].encode().decode("unicode_escape").encode("latin-1").decode())
        return int(text) if text.lstrip("-").isdigit() else a.encode_float(float(text))
    except ValueError:
        raise InvalidError(f"an operator schema has the unreadable default {text!r}") from None
