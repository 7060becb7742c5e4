"""A `.pt2`'s dtypes, devices, symbolic sizes and pytrees."""

import ast
import contextlib
import json
import re
from collections.abc import Sequence

import torch

from torchcask.errors import UnsupportedError
from torchcask.export.symbols import FUNCTION_NAMES, sign_of
from torchcask.importers.pt2.json_types import Json, JsonObject
from torchcask.limits import MAX_NESTING, check_limit
from torchcask.schema import arguments as a
from torchcask.schema import program as p
from torchcask.schema.details import Symbol
from torchcask.schema.expressions import Call, Expression, linear
from torchcask.values.arguments import encode_argument

# fmt: off
# A `.pt2` stores dtypes, layouts and memory formats by these numbers.
DTYPES = {
    1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32",
    8: "float64", 9: "complex32", 10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16",
    28: "uint16", 29: "float8_e4m3fn", 30: "float8_e5m2", 31: "float8_e4m3fnuz",
    32: "float8_e5m2fnuz", 33: "float8_e8m0fnu", 34: "uint32", 35: "uint64",
}
LAYOUTS: dict[int, a.OptionName] = {
    1: "sparse_coo", 2: "sparse_csr", 3: "sparse_csc", 4: "sparse_bsr", 5: "sparse_bsc",
    6: "_mkldnn", 7: "strided",
}
MEMORY_FORMATS: dict[int, a.OptionName] = {
    1: "contiguous_format", 2: "channels_last", 3: "channels_last_3d", 4: "preserve_format",
}
_CONTAINERS: dict[str, p.TreeKind] = {
    "builtins.tuple": "tuple", "builtins.list": "list", "torch.Size": "size",
    "collections.deque": "deque", "builtins.dict": "dict",
    "collections.OrderedDict": "ordered_dict",
}
# fmt: on
_FUNCTIONS = {cls.__name__: name for cls, name in FUNCTION_NAMES.items()}
# How the key of a range constraint spells a size: `s0`, or a derived one such as `2*s0 + 1`.
_CONSTRAINED_SIZE = re.compile(
    r"(?:(?P<factor>\d+)\*)?(?P<symbol>[A-Za-z_]\w*)(?: (?P<offset>[+-] \d+))?"
)


def variant(union: JsonObject) -> tuple[str, Json]:
    """The kind and the value of a union, which is stored as an object with one key."""
    ((key, value),) = union.items()
    return key, value


def device_name(device: JsonObject) -> str:
    name: str = device["type"]
    index = device.get("index")
    suffix = "" if index is None else f":{index}"
    return name + suffix


class Sizes:
    """Reads sizes, which are stored as sympy's `srepr` text, and collects their symbols.

    Attributes:
        hints: The value that each symbol was traced with. One that depends on data has none.
    """

    def __init__(self, constraints: JsonObject) -> None:
        self.hints: dict[str, int] = {}
        self._constraints = constraints
        self._assumptions: dict[str, dict[str | None, object]] = {}  # sympy's, by symbol
        self._parsed: dict[str, Expression] = {}

    def size(self, union: JsonObject) -> Expression:
        kind, value = variant(union)
        if kind == "as_float":
            return a.encode_float(float(value))
        if kind != "as_expr":
            constant: int | bool = value
            return constant
        text = value["expr_str"]
        if text not in self._parsed:
            self._parsed[text] = self._parse(ast.parse(text, mode="eval").body, depth=0)
        expression = self._parsed[text]
        hint = (value.get("hint") or {}).get("as_int")
        if isinstance(hint, int):
            self._solve_hint(expression, hint)
        return expression

    def _solve_hint(self, expression: Expression, hint: int) -> None:
        """A `.pt2` has hints for whole sizes. One that is linear in a symbol gives the symbol's."""
        line = linear(expression)
        if line is not None:
            self.hints.setdefault(line.symbol, (hint - line.offset) // line.factor)

    def _parse(self, node: ast.expr, depth: int) -> Expression:
        check_limit("the nesting of an expression", depth, MAX_NESTING)
        match node:
            case ast.Name("true" | "false" as name):
                return name == "true"
            case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))], keywords):
                assumptions = {each.arg: ast.literal_eval(each.value) for each in keywords}
                self._assumptions.setdefault(name, assumptions)
                return name
            case ast.Call(ast.Name("Integer"), [number]):
                return int(ast.literal_eval(number))
            case ast.Call(ast.Name("Float"), [number]):
                return a.encode_float(float(ast.literal_eval(number)))
            case ast.Call(ast.Name("Piecewise"), [*cases, ast.Call(_, [otherwise, _])]):
                return self._piecewise(cases, otherwise, depth)
            case ast.Call(ast.Name(name), args) if name in _FUNCTIONS:
                parts = [self._parse(arg, depth + 1) for arg in args]
                if name in ("Add", "Mul"):
                    # sympy keeps integers first, and prints them last.
                    parts.sort(key=lambda part: not isinstance(part, int))
                return Call(_FUNCTIONS[name], tuple(parts))
            case ast.Constant(int()) | ast.UnaryOp(ast.USub(), ast.Constant(int())):
                return int(ast.literal_eval(node))
        raise UnsupportedError(
            f"the size {ast.unparse(node)[:200]!r} is not arithmetic. Export it again."
        )

    def _piecewise(self, cases: Sequence[ast.expr], otherwise: ast.expr, depth: int) -> Expression:
        """Nested calls of `where`, from cases of the form `ExprCondPair(value, condition)`."""
        result = self._parse(otherwise, depth + 1)
        for case in reversed(cases):
            value, condition = case.args  # type: ignore[attr-defined]
            test = self._parse(condition, depth + 1)
            result = Call("where", (test, self._parse(value, depth + 1), result))
        return result

    def tensor(self, meta: JsonObject) -> p.TensorType:
        shape = tuple(map(self.size, meta["sizes"]))
        no_strides = (0,) * len(shape)  # for a sparse tensor
        return p.TensorType(
            dtype=DTYPES[meta["dtype"]],
            shape=shape,
            stride=tuple(map(self.size, meta["strides"])) or no_strides,
            device=device_name(meta["device"]),
            requires_grad=bool(meta["requires_grad"]),
            offset=self.size(meta["storage_offset"]),
            layout=LAYOUTS[meta["layout"]],
        )

    def ranges(self) -> tuple[p.Range, ...]:
        """The range constraints on the symbols that have been read."""
        ranges = []
        for text, bounds in self._constraints.items():
            match = _CONSTRAINED_SIZE.fullmatch(text)
            if match is None or match["symbol"] not in self._assumptions:
                continue
            size: Expression = match["symbol"]
            if match["factor"]:
                size = Call("mul", (int(match["factor"]), size))
            if match["offset"]:
                offset = int(match["offset"].replace(" ", ""))
                size = Call("add", (offset, size))
            ranges.append(p.Range(size, lower=bounds["min_val"], upper=bounds["max_val"]))
        return tuple(ranges)

    def symbols(self) -> dict[str, Symbol]:
        """The symbols that have been read."""
        symbols = {}
        for name, assumptions in sorted(self._assumptions.items()):
            bounds = self._constraints.get(name, {})
            symbols[name] = Symbol(
                kind="int" if assumptions.get("integer") else "float",
                sign=sign_of(assumptions),
                lower=bounds.get("min_val"),
                upper=bounds.get("max_val"),
                hint=self.hints.get(name),
            )
        return symbols


def tree(text: str, namedtuples: JsonObject) -> p.Tree:
    """Reads a serialized pytree. `namedtuples` has the fields of each such class, by its name."""
    _protocol, spec = json.loads(text)
    return _tree(spec, namedtuples, depth=0)


def _tree(spec: JsonObject, namedtuples: JsonObject, depth: int) -> p.Tree:
    check_limit("the nesting of inputs or outputs", depth, MAX_NESTING)
    name = spec["type"]
    context = spec["context"]
    if name is None:
        return p.Tree("leaf")
    children = tuple(_tree(child, namedtuples, depth + 1) for child in spec["children_spec"])
    if name == "collections.namedtuple":
        keys = tuple(map(a.Text, namedtuples[context]["field_names"]))
        return p.Tree("namedtuple", children, keys=keys, cls=_global(context))
    if name == "collections.defaultdict":
        factory = a.Global(context["default_factory_module"], context["default_factory_name"])
        return p.Tree("default_dict", children, keys=_keys(context["dict_context"]), cls=factory)
    # A context is JSON text, unless the class was registered with its own way to store it.
    with contextlib.suppress(TypeError, ValueError):
        context = json.loads(context)
    kind = _CONTAINERS.get(name)
    if kind is None:
        return _class_tree(name, context, children)
    if kind in ("dict", "ordered_dict"):
        return p.Tree(kind, children, keys=_keys(context))
    return p.Tree(kind, children, context=encode_argument(context))


def _class_tree(name: str, context: Json, children: tuple[p.Tree, ...]) -> p.Tree:
    """The tree of a registered class. Its context often names its fields."""
    fields = context
    absent: list[Json] = []
    match context:
        case [list(), list()]:  # a dataclass has its fields, and then those that are None
            fields, absent = context
        case None if name.startswith("torch.return_types."):
            cls = vars(torch.return_types).get(name.rpartition(".")[2])
            fields = getattr(cls, "__match_args__", ())
    names_each_child = (
        isinstance(fields, list | tuple)
        and len(fields) == len(children)
        and all(isinstance(field, str) for field in fields)
    )
    return p.Tree(
        kind="class",
        children=children,
        keys=tuple(map(a.Text, fields)) if names_each_child else (),
        cls=_global(name),
        registered_as=name,
        context=encode_argument(context),
        absent=tuple(map(str, absent)),
    )


def _global(qualified_name: str) -> a.Global:
    module, _, name = qualified_name.rpartition(".")
    return a.Global(module, name)


def _keys(keys: Json) -> tuple[a.Argument, ...]:
    return tuple(map(_key, keys))


def _key(key: Json) -> a.Argument:
    if isinstance(key, list):  # a list cannot be a key, so this was a tuple
        return a.Tuple(_keys(key))
    if isinstance(key, dict):  # a member of an enum, whose `fqn` is `module:class`
        return a.Member(a.Global(*key["fqn"].split(":")), key["name"])
    return encode_argument(key)
