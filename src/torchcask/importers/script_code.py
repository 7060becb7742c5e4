"""Finds the code of a TorchScript file that would run while torch loads it.

That is every `__setstate__`, and the default values. The `__setstate__`s of torch's quantized
layers only pack weights. Their text differs between versions, so it is judged by what it can do.
"""

import ast
import re
from collections.abc import Iterator

from torchcask.importers.torch_zip import needs_trust
from torchcask.schema.script import NATIVE_PREFIX

# The functions that torch calls when it prints a constant. They are harmless to run.
_CONSTRUCTORS = ("annotate", "torch.device", "float", "complex")
_QUANTIZED_LAYERS = re.compile(r"code/__torch__/torch/(ao/)?nn/(intrinsic/)?quantized/.*")
# What the `__setstate__` of such a layer may call, besides the layer's own methods.
_PACKING = re.compile(
    r"ops\.quantized\.(linear|conv[123]?d?|conv_transpose[123]d|embedding_bag)_prepack(_fp16)?"
    r"|ops\.prim\.RaiseException|torch\.(eq|ne|len|__contains__|__is__|__isnot__|__not__)"
    r"|annotate|bool|float|int"
)
_BUILT_IN_NAMES = frozenset(("annotate", "bool", "float", "int", "ops", "self", "torch"))
# Statements without loops or `with`, and expressions without operators.
_PLAIN_NODES = (
    ast.Assign, ast.AnnAssign, ast.Attribute, ast.Call, ast.Constant, ast.Expr, ast.If, ast.List,
    ast.Load, ast.Name, ast.Pass, ast.Return, ast.Store, ast.Subscript, ast.Tuple,
)  # fmt: skip
_MOST_CALLS = 16
STRING_LITERAL = re.compile(rb'"(?:[^"\\\n]|\\.)*"')
# Outside strings, what torch's parser and Python's might not read alike.
_AMBIGUOUS = re.compile(rb"[^\n -~]|[#'\"\\]")


def check_harmless(path: str, code: bytes) -> None:
    """Refuses code of which more than the packing of weights would run."""
    if b"__setstate__" in code and not (
        _QUANTIZED_LAYERS.fullmatch(path) and _only_packs(path, code)
    ):
        raise needs_trust(f"{path} has a __setstate__, which would run while it is loaded")
    _check_defaults(path, list(ast.walk(_parse(path, code))))


def _parse(path: str, code: bytes) -> ast.Module:
    try:
        return ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise needs_trust(f"{path} cannot be checked for code that would run on loading") from None


def _only_packs(path: str, code: bytes) -> bool:
    bare = STRING_LITERAL.sub(b"None", code)
    if b'"""' in code or _AMBIGUOUS.search(bare):
        return False
    classes = [each for each in _parse(path, bare).body if isinstance(each, ast.ClassDef)]
    restoring = [cls for cls in classes if _methods_named(cls, "__setstate__")]
    return len(restoring) == code.count(b"__setstate__") and all(map(_class_only_packs, restoring))


def _methods_named(cls: ast.ClassDef, name: str) -> list[ast.FunctionDef]:
    return [each for each in cls.body if isinstance(each, ast.FunctionDef) and each.name == name]


def _class_only_packs(cls: ast.ClassDef) -> bool:
    """No value may be of another scripted class, for `x[0]` or `if x` would call its methods."""
    attributes = set()
    for member in cls.body:
        if isinstance(member, ast.FunctionDef):
            is_special = member.name.startswith("__")
            if member.decorator_list or (is_special and not member.name.endswith("etstate__")):
                return False
        elif isinstance(member, ast.AnnAssign) and not _names_a_class(member):
            attributes.add(ast.unparse(member.target))
        elif not re.match(r"__(parameters|buffers)__ = ", ast.unparse(member)):
            return False
    pending = ["__setstate__"]
    for _ in range(_MOST_CALLS):
        if not pending:
            return True
        name = pending.pop()
        methods = _methods_named(cls, name)
        if name in attributes or len(methods) != 1 or not _is_plain(methods[0]):
            return False
        nodes = (node for node in ast.walk(methods[0]) if isinstance(node, ast.Call))
        for callee in (ast.unparse(node.func) for node in nodes):
            if callee.startswith("self."):
                pending.append(callee.removeprefix("self."))
            elif not _PACKING.fullmatch(callee):
                return False
    return False


def _is_plain(method: ast.FunctionDef) -> bool:
    """Whether it runs straight through, and each of `_BUILT_IN_NAMES` means what it should."""
    this, *parameters = [*method.args.args, *method.args.kwonlyargs] or [ast.arg("")]
    nodes = [node for statement in method.body for node in ast.walk(statement)]
    names = (node for node in nodes if isinstance(node, ast.Name))
    assigned = [name.id for name in names if isinstance(name.ctx, ast.Store)]
    return (
        this.arg == "self"
        and all(isinstance(node, _PLAIN_NODES) for node in nodes)
        and _BUILT_IN_NAMES.isdisjoint([*assigned, *(each.arg for each in parameters)])
        and not any(map(_names_a_class, [*parameters, *method.body]))
    )


def _names_a_class(node: ast.AST) -> bool:
    return "__torch__" in ast.unparse(node).replace(NATIVE_PREFIX, "")


def _check_defaults(path: str, nodes: list[ast.AST]) -> None:
    for default in _default_values(nodes):
        for node in ast.walk(default):
            if not isinstance(node, ast.Call):
                continue
            name = ast.unparse(node.func)
            if name not in _CONSTRUCTORS:
                raise needs_trust(
                    f"a default value in {path} would call {name[:100]} while it is loaded"
                )


def _default_values(nodes: list[ast.AST]) -> Iterator[ast.expr]:
    """The defaults of parameters and of class attributes, which the compiler evaluates."""
    for node in nodes:
        if isinstance(node, ast.arguments):
            yield from node.defaults
            yield from filter(None, node.kw_defaults)
    for node in nodes:
        if isinstance(node, ast.ClassDef):
            for statement in node.body:
                if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
                    yield statement.value
