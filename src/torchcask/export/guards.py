"""Guards, from the Python source that torch keeps to expression trees, and back.

The source is parsed and never run. In it, `L['x']` is the caller's argument `x`.
"""

import ast
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torchcask import compat
from torchcask.errors import UnsupportedError
from torchcask.export.native import FakeValue, SymNumber
from torchcask.limits import MAX_NESTING, check_limit, limited_text
from torchcask.runtime.structure import keys_of
from torchcask.schema.arguments import encode_float
from torchcask.schema.expressions import MATH_FUNCTIONS, Call, Expression, Probe, spell
from torchcask.schema.program import Convention, Tree

# fmt: off
_OPERATORS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.FloorDiv: "floordiv",
    ast.Mod: "mod", ast.Pow: "pow", ast.LShift: "lshift", ast.RShift: "rshift",
    ast.BitAnd: "bit_and", ast.BitOr: "bit_or", ast.BitXor: "bit_xor", ast.USub: "neg",
    ast.Not: "not", ast.And: "and", ast.Or: "or", ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt",
    ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
}
# How torch spells the functions that it does not call by our name for them.
_SPELLINGS = {
    "float": "torch.sym_float", "round_to": "round",
    "is_dense": "IsNonOverlappingAndDenseIndicator",
    **{name: f"math.{name}" for name in ("floor", "ceil", "trunc", *MATH_FUNCTIONS)},
}
# Our name for each function that a guard may call.
_FUNCTIONS = {text: name for name, text in _SPELLINGS.items()} | {
    "min": "min", "max": "max", "abs": "abs", "round": "round", "float": "float", "int": "trunc",
    "torch.sym_min": "min", "torch.sym_max": "max", "torch.sym_not": "not",
    "torch.sym_int": "trunc", "torch.sym_ite": "where", "math.pow": "float_pow",
    **{f"torch._sym_{name}": name for name in MATH_FUNCTIONS},
}
# fmt: on

# A size, stride or offset of an input's base: the tensor that the example input was a view of.
_OF_BASE = re.compile(r"L\[[^ ]*?\._base\.(?:(?:size|stride)\(\)\[\d+\]|storage_offset\(\))")


def without_bases(sources: Sequence[str], inputs: Sequence[FakeValue]) -> list[str]:
    """Rewrites the guards that mention an input's base, which a later input need not have.

    Each size, stride or offset of a base is replaced by one of the `inputs` that equals it. If none
    does, the graph cannot depend on that number, and the guard is dropped.
    """
    if not any("._base." in source for source in sources):
        return list(sources)
    replacements: dict[str, str] = {}
    for index, value in enumerate(inputs):
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            continue
        for accessor, number in _geometry(value).items():
            for name in _source_names(number):
                replacements.setdefault(name, f"L['flat_args'][{index}].{accessor}")
    rewritten = []
    for source in sources:
        if all(name in replacements for name in _OF_BASE.findall(source)):
            rewritten.append(_OF_BASE.sub(lambda match: replacements[match[0]], source))
    return rewritten


def _geometry(tensor: torch.Tensor) -> dict[str, SymNumber]:
    """A tensor's sizes, strides and offset, by the code with which a guard reads each."""
    numbers: dict[str, SymNumber] = {}
    for dim, size in enumerate(tensor.shape):
        numbers[f"size()[{dim}]"] = size
    for dim, stride in enumerate(tensor.stride()):
        numbers[f"stride()[{dim}]"] = stride
    numbers["storage_offset()"] = tensor.storage_offset()
    return numbers


def _source_names(number: SymNumber) -> Iterator[str]:
    """Every name by which a guard may refer to a symbolic number."""
    if not isinstance(number, torch.SymInt):
        return
    shape_env = number.node.shape_env
    for symbol, sources in shape_env.var_to_sources.items():
        if shape_env.replace(symbol) == number.node.expr:
            yield from map(compat.source_name, sources)


def encode_guards(sources: Sequence[str], convention: Convention) -> tuple[Expression, ...]:
    parser = _Parser(convention)
    guards = []
    for source in sources:
        try:
            tree = ast.parse(source, mode="eval")
            guards.append(parser.parse(tree.body, depth=0))
        except (SyntaxError, ValueError, TypeError, LookupError, RecursionError, MemoryError):
            raise UnsupportedError(
                f"the guard {source[:300]!r} is not arithmetic on the inputs' sizes, so it could "
                "not be enforced. Export with explicit torch.export.Dim ranges."
            ) from None
    return tuple(guards)


def decode_guards(guards: Sequence[Expression], convention: Convention) -> list[str]:
    """The guards as source, for torch's tools. A loaded program itself enforces the trees."""
    paths = []
    for name, tree in convention.parameters():
        paths += tree.leaf_paths(f"L[{name!r}]")
    for index, path in enumerate(paths):
        # A dict's key may have no literal, as with an enum's member. Then the input goes by number.
        if not _is_path(path):
            paths[index] = f"L['flat_args'][{index}]"
    sources = (spell(guard, paths, _SPELLINGS) for guard in guards)
    return list(limited_text("the guards", sources))


def _is_path(text: str) -> bool:
    try:
        return bool(_path(ast.parse(text, mode="eval").body))
    except (SyntaxError, ValueError, TypeError):
        return False


def _path(node: ast.expr) -> list[Any]:
    """The keys that lead to an input: `L['x'].mask[0]` gives `['x', 'mask', 0]`."""
    match node:
        case ast.Name("L"):
            return []
        case ast.Attribute(base, name):
            return [*_path(base), name]
        case ast.Subscript(base, key):
            return [*_path(base), ast.literal_eval(key)]
    raise ValueError


def _child_index(tree: Tree, key: object) -> int:
    """Which child of a pytree a key selects. Anything but a dict may also be indexed by number."""
    keys = keys_of(tree)
    if key in keys or "dict" in tree.kind:
        return keys.index(key)
    return range(len(keys)).index(key)  # type: ignore[arg-type]


class _Parser:
    """Parses guards. Anything that is not arithmetic on the inputs raises a built-in error."""

    def __init__(self, convention: Convention) -> None:
        self._convention = convention
        parameters = convention.parameters()
        self._names = [name for name, _ in parameters]
        self._trees = [tree for _, tree in parameters]
        self._positional_count = len(convention.inputs.children[0].children)

    def _input(self, node: ast.expr) -> int:
        """The index, among the flattened inputs, of the input that `node` names."""
        root, *keys = _path(node)
        if root in self._names:
            parameter = self._names.index(root)
        elif root == "flat_args":
            return range(self._convention.inputs.count_leaves()).index(keys[0])
        else:
            parameter = self._variadic_parameter(root, keys.pop(0))
        index = sum(earlier.count_leaves() for earlier in self._trees[:parameter])
        tree = self._trees[parameter]
        for key in keys:
            child = _child_index(tree, key)
            index += sum(earlier.count_leaves() for earlier in tree.children[:child])
            tree = tree.children[child]
        if tree.kind != "leaf":
            raise ValueError
        return index

    def _variadic_parameter(self, root: str, key: Any) -> int:
        """Which parameter `root[key]` is, where `forward` takes `*root` or `**root`."""
        if isinstance(key, str):
            return self._names.index(key, self._positional_count)
        name = f"{root}_{key}"
        if name in self._names:
            return self._names.index(name)
        return range(self._positional_count).index(key)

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
            case ast.Name("inf" | "nan" as name):
                return encode_float(float(name))
            case ast.Attribute(ast.Name("math"), "inf" | "nan" as name):
                return encode_float(float(name))
            case ast.BinOp(op=ast.Add() | ast.Mult()):
                return call(_OPERATORS[type(node.op)], *_chained_operands(node))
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
                if known == "round" and len(args) == 2:
                    known = "round_to"
                return call(known, *args)
        return Probe(self._input(node), "value")


def _chained_operands(node: ast.BinOp) -> list[ast.expr]:
    """The operands of `a + b + c`. Nested as Python has them, a long sum would be too deep."""
    operands = []
    left: ast.expr = node
    while isinstance(left, ast.BinOp) and type(left.op) is type(node.op):
        operands.append(left.right)
        left = left.left
    return [left, *reversed(operands)]
