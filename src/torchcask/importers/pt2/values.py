"""A `.pt2`'s dtypes, devices, symbolic sizes and call structures."""

import ast
import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

import torch

from torchcask.errors import UnsupportedError
from torchcask.export.symbols import FUNCTION_NAMES, sign_of
from torchcask.limits import MAX_NESTING, check_limit
from torchcask.schema import arguments as a
from torchcask.schema import program as p
from torchcask.schema.details import Symbol
from torchcask.schema.expressions import Call, Expression, linear
from torchcask.values.arguments import encode_argument

# fmt: off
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
_DERIVED = re.compile(r"(?:(\d+)\*)?([A-Za-z_]\w*)(?: ([+-] \d+))?")


def variant(union: Mapping[str, Any]) -> tuple[str, Any]:
    """A union is an object with one key."""
    ((key, value),) = union.items()
    return key, value


def device_name(device: Mapping[str, Any]) -> str:
    return device["type"] + ("" if device.get("index") is None else f":{device['index']}")  # type: ignore[no-any-return]


class Sizes:
    """Reads sizes, which are stored as sympy's `srepr` text, and collects their symbols."""

    def __init__(self, constraints: Mapping[str, Any]) -> None:
        self._constraints = constraints
        self._assumptions: dict[str, dict[str | None, Any]] = {}
        self.hints: dict[str, int] = {}
        self._parsed: dict[str, Expression] = {}

    def size(self, union: Mapping[str, Any]) -> Expression:
        kind, value = variant(union)
        if kind != "as_expr":
            return a.encode_float(float(value)) if kind == "as_float" else value
        text = value["expr_str"]
        if text not in self._parsed:
            self._parsed[text] = self._parse(ast.parse(text, mode="eval").body, 0)
        hint = (value.get("hint") or {}).get("as_int")
        if isinstance(hint, int) and (solved := linear(self._parsed[text])):
            self.hints.setdefault(solved[0], (hint - solved[2]) // solved[1])
        return self._parsed[text]

    def _parse(self, node: ast.expr, depth: int) -> Expression:
        check_limit("the nesting of an expression", depth, MAX_NESTING)
        match node:
            case ast.Name("true" | "false" as name):
                return name == "true"
            case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))], keywords):
                self._assumptions.setdefault(
                    name, {k.arg: ast.literal_eval(k.value) for k in keywords}
                )
                return name
            case ast.Call(ast.Name("Integer"), [number]):
                return int(ast.literal_eval(number))
            case ast.Call(ast.Name("Float"), [number]):
                return a.encode_float(float(ast.literal_eval(number)))
            case ast.Call(ast.Name("Piecewise"), [*cases, ast.Call(_, [otherwise, _])]):
                result = self._parse(otherwise, depth + 1)
                for value, condition in (case.args for case in reversed(cases)):  # type: ignore[attr-defined]
                    result = Call(
                        "where",
                        (self._parse(condition, depth + 1), self._parse(value, depth + 1), result),
                    )
                return result
            case ast.Call(ast.Name(name), args) if name in _FUNCTIONS:
                parts = [self._parse(arg, depth + 1) for arg in args]
                if name in ("Add", "Mul"):  # as sympy keeps them
                    parts.sort(key=lambda part: not isinstance(part, int))
                return Call(_FUNCTIONS[name], tuple(parts))
            case ast.Constant(int()) | ast.UnaryOp(ast.USub(), ast.Constant(int())):
                return int(ast.literal_eval(node))
        raise UnsupportedError(
            f"the size {ast.unparse(node)[:200]!r} is not arithmetic. Export it again."
        )

    def tensor(self, meta: Mapping[str, Any]) -> p.TensorType:
        shape = tuple(map(self.size, meta["sizes"]))
        return p.TensorType(
            DTYPES[meta["dtype"]],
            shape,
            tuple(map(self.size, meta["strides"])) or (0,) * len(shape),
            device_name(meta["device"]),
            bool(meta["requires_grad"]),
            self.size(meta["storage_offset"]),
            LAYOUTS[meta["layout"]],
        )

    def ranges(self) -> tuple[p.Range, ...]:
        """Their keys are sizes in another notation: `s0`, or `2*s0 + 1`."""
        found = []
        for text, bounds in self._constraints.items():
            if (match := _DERIVED.fullmatch(text)) and match[2] in self._assumptions:
                size: Expression = Call("mul", (int(match[1]), match[2])) if match[1] else match[2]
                size = Call("add", (int(match[3].replace(" ", "")), size)) if match[3] else size
                found.append(p.Range(size, bounds["min_val"], bounds["max_val"]))
        return tuple(found)

    def symbols(self) -> dict[str, Symbol]:
        found = {}
        for name, facts in sorted(self._assumptions.items()):
            bounds = self._constraints.get(name, {})
            found[name] = Symbol(
                "int" if facts.get("integer") else "float",
                sign_of(facts),
                bounds.get("min_val"),
                bounds.get("max_val"),
                self.hints.get(name),
            )
        return found


def tree(text: str, namedtuples: Mapping[str, Any]) -> p.Tree:
    _, spec = json.loads(text)
    return _tree(spec, namedtuples, 0)


def _tree(spec: Mapping[str, Any], namedtuples: Mapping[str, Any], depth: int) -> p.Tree:
    check_limit("the nesting of inputs or outputs", depth, MAX_NESTING)
    name, context = spec["type"], spec["context"]
    if name is None:
        return p.Tree()
    children = tuple(_tree(child, namedtuples, depth + 1) for child in spec["children_spec"])
    if name == "collections.namedtuple":
        return p.Tree(
            "namedtuple",
            children,
            tuple(map(a.Text, namedtuples[context]["field_names"])),
            _global(context),
        )
    if name == "collections.defaultdict":
        factory = a.Global(context["default_factory_module"], context["default_factory_name"])
        return p.Tree("default_dict", children, tuple(map(_key, context["dict_context"])), factory)
    with contextlib.suppress(TypeError, ValueError):  # the class has its own way to store it
        context = json.loads(context)
    if "dict" in _CONTAINERS.get(name, ""):
        return p.Tree(_CONTAINERS[name], children, tuple(map(_key, context)))
    if name in _CONTAINERS:
        return p.Tree(_CONTAINERS[name], children, context=encode_argument(context))
    names = context
    absent: list[Any] = []
    match context:
        case [list(names), list(absent)]:  # a dataclass: its fields, and those that are None
            pass
        case None if name.startswith("torch.return_types."):
            names = getattr(
                vars(torch.return_types).get(name.rpartition(".")[2]), "__match_args__", ()
            )
    named = (
        isinstance(names, list | tuple)
        and len(names) == len(children)
        and all(isinstance(n, str) for n in names)
    )
    keys = tuple(map(a.Text, names)) if named else ()
    return p.Tree(
        "class",
        children,
        keys,
        _global(name),
        name,
        encode_argument(context),
        tuple(map(str, absent)),
    )


def _global(name: str) -> a.Global:
    module, _, last = name.rpartition(".")
    return a.Global(module, last)


def _key(key: Any) -> a.Argument:
    if isinstance(key, list):  # a list is no key, so it was a tuple
        return a.Tuple(tuple(map(_key, key)))
    if isinstance(key, dict):
        return a.Member(a.Global(*key["fqn"].split(":")), key["name"])
    return encode_argument(key)
