"""Guards: torch keeps them as Python source, and we as trees. The source is parsed, never run."""

import ast
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torchcask import compat
from torchcask.errors import UnsupportedError
from torchcask.limits import MAX_NESTING, check_limit, limited_text
from torchcask.runtime.structure import keys_of
from torchcask.schema.arguments import encode_float
from torchcask.schema.expressions import MATH_FUNCTIONS, Call, Expression, Probe, spell
from torchcask.schema.program import Convention

# fmt: off
_OPERATORS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.FloorDiv: "floordiv",
    ast.Mod: "mod", ast.Pow: "pow", ast.LShift: "lshift", ast.RShift: "rshift",
    ast.BitAnd: "bit_and", ast.BitOr: "bit_or", ast.BitXor: "bit_xor", ast.USub: "neg",
    ast.Not: "not", ast.And: "and", ast.Or: "or", ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt",
    ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
}
_SPELLINGS = {
    "float": "torch.sym_float", "round_to": "round",
    "is_dense": "IsNonOverlappingAndDenseIndicator",
    **{name: f"math.{name}" for name in ("floor", "ceil", "trunc", *MATH_FUNCTIONS)},
}
_FUNCTIONS = {text: name for name, text in _SPELLINGS.items()} | {
    "min": "min", "max": "max", "abs": "abs", "round": "round", "float": "float", "int": "trunc",
    "torch.sym_min": "min", "torch.sym_max": "max", "torch.sym_not": "not",
    "torch.sym_int": "trunc", "torch.sym_ite": "where", "math.pow": "float_pow",
    **{f"torch._sym_{name}": name for name in MATH_FUNCTIONS},
}
# fmt: on


# What tracing calls a size, stride or offset of the tensor that an example input was a view of.
_OF_BASE = re.compile(r"L\[[^ ]*?\._base\.(?:(?:size|stride)\(\)\[\d+\]|storage_offset\(\))")


def without_bases(sources: Sequence[str], inputs: Sequence[Any]) -> list[str]:
    """Restates guards on the tensors that the example `inputs` were views of: a call has none.

    Each such number becomes the size or stride of an input that equals it. If there is none the
    graph cannot depend on it, and the guard goes.
    """
    if not any("._base." in source for source in sources):
        return list(sources)
    spellings: dict[str, str] = {}
    for at, value in enumerate(inputs):
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            numbers: dict[str, Any] = {
                f"size()[{dim}]": size for dim, size in enumerate(value.shape)
            }
            numbers |= {f"stride()[{dim}]": step for dim, step in enumerate(value.stride())}
            numbers["storage_offset()"] = value.storage_offset()
            for what, number in numbers.items():
                for name in _sources_of(number):
                    spellings.setdefault(name, f"L['flat_args'][{at}].{what}")
    kept = [s for s in sources if spellings.keys() >= set(_OF_BASE.findall(s))]
    return [_OF_BASE.sub(lambda match: spellings[match[0]], source) for source in kept]


def _sources_of(number: Any) -> Iterator[str]:
    if isinstance(number, torch.SymInt):
        shape_env = number.node.shape_env
        for symbol, sources in shape_env.var_to_sources.items():
            if shape_env.replace(symbol) == number.node.expr:
                yield from map(compat.source_name, sources)


def encode_guards(sources: Sequence[str], convention: Convention) -> tuple[Expression, ...]:
    parser, guards = _Parser(convention), []
    for source in sources:
        try:
            guards.append(parser.parse(ast.parse(source, mode="eval").body, 0))
        except (SyntaxError, ValueError, TypeError, LookupError, RecursionError, MemoryError):
            raise UnsupportedError(
                f"the guard {source[:300]!r} is not arithmetic on the inputs' sizes, so it could "
                "not be enforced. Export with explicit torch.export.Dim ranges."
            ) from None
    return tuple(guards)


def decode_guards(guards: Sequence[Expression], convention: Convention) -> list[str]:
    """In torch's notation, for its tools. We enforce the trees."""
    paths = []
    for name, tree in convention.parameters():
        paths += tree.leaf_paths(f"L[{name!r}]")
    # A key with no literal, such as an enum's member, leaves only the input's number.
    paths = [path if _is_path(path) else f"L['flat_args'][{at}]" for at, path in enumerate(paths)]
    return list(limited_text("the guards", (spell(guard, paths, _SPELLINGS) for guard in guards)))


def _is_path(text: str) -> bool:
    try:
        return bool(_path(ast.parse(text, mode="eval").body))
    except (SyntaxError, ValueError, TypeError):
        return False


def _path(node: ast.expr) -> list[Any]:
    """`L['x'].mask[0]` as `['x', 'mask', 0]`."""
    match node:
        case ast.Name("L"):
            return []
        case ast.Attribute(base, name):
            return [*_path(base), name]
        case ast.Subscript(base, key):
            return [*_path(base), ast.literal_eval(key)]
    raise ValueError


class _Parser:
    def __init__(self, convention: Convention) -> None:
        self._convention, self._parameters = convention, convention.parameters()

    def _input(self, node: ast.expr) -> int:
        """The place among the flat inputs of the one that `node` names."""
        root, *path = _path(node)
        names = [name for name, _ in self._parameters]
        positional = len(self._convention.inputs.children[0].children)
        if root in names:
            at = names.index(str(root))
        elif root == "flat_args":
            return range(self._convention.inputs.count_leaves()).index(path[0])
        elif isinstance(key := path.pop(0), str):  # one of a `**root`
            at = names.index(key, positional)
        else:  # one of a `*root`
            name = f"{root}_{key}"
            at = names.index(name) if name in names else range(positional).index(key)
        start = sum(before.count_leaves() for _, before in self._parameters[:at])
        tree = self._parameters[at][1]
        for key in path:
            keys = keys_of(tree)
            by_name = key in keys or "dict" in tree.kind
            at = (keys if by_name else range(len(keys))).index(key)
            start += sum(before.count_leaves() for before in tree.children[:at])
            tree = tree.children[at]
        if tree.kind != "leaf":
            raise ValueError
        return start

    def parse(self, node: ast.expr, depth: int) -> Expression:
        check_limit("the nesting of a guard", depth, MAX_NESTING)

        def call(name: str, *args: ast.expr) -> Call:
            return Call(name, tuple(self.parse(arg, depth + 1) for arg in args))

        match node:
            case ast.Constant(int(value)):
                return value
            case ast.Constant(float(value)):
                return encode_float(value)
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as value)):
                return self.parse(ast.Constant(-value), depth)
            case ast.Name("inf" | "nan" as name) | ast.Attribute(
                ast.Name("math"), "inf" | "nan" as name
            ):
                return encode_float(float(name))
            case ast.BinOp(left, ast.Add() | ast.Mult() as op, right):
                chain = [right]
                while isinstance(left, ast.BinOp) and type(left.op) is type(op):
                    chain.insert(0, left.right)
                    left = left.left
                return call(_OPERATORS[type(op)], left, *chain)
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                return call(_OPERATORS[type(operator)], left, right)
            case ast.UnaryOp(unary, operand):
                return call(_OPERATORS[type(unary)], operand)
            case ast.BoolOp(joint, values):
                return call(_OPERATORS[type(joint)], *values)
            case ast.IfExp(test, yes, no):
                return call("where", test, yes, no)
            case ast.Subscript(
                ast.Call(ast.Attribute(source, "size" | "stride" as what), [], []),
                ast.Constant(int(dim)),
            ):
                return Probe(self._input(source), what, dim)
            case ast.Call(ast.Attribute(source, "storage_offset"), [], []):
                return Probe(self._input(source), "storage_offset")
            case ast.Call(function, args, []):
                known = _FUNCTIONS[ast.unparse(function)]
                return call("round_to" if known == "round" and len(args) == 2 else known, *args)
        return Probe(self._input(node), "value")
