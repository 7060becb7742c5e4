"""Turns a stored method into a Python function.

The generated source contains no text from the file. Functions, floats and strings reach it as
globals with generated names, and the parameters get their names after it is compiled.

    def method(self, _p0):
     _v0 = self; _v1 = _p0
     if not isinstance(_v1, _c0): _c1(_v0, _v1)
     _v2 = _c2(_v0, _c3)
     _v3 = _v2(_v1); del _v2, _v1
     return _v3
"""

import types
from typing import Any

import msgspec
import torch

from torchcask.modules import builtins, records
from torchcask.modules.library import Library
from torchcask.modules.misses import Site
from torchcask.runtime.structure import constructor, splitter_of
from torchcask.schema import arguments as a
from torchcask.schema import model as m
from torchcask.schema.arguments import Argument, value_names
from torchcask.schema.program import Tree
from torchcask.values.arguments import BUILDERS, decode_argument
from torchcask.values.names import check_name

# Constants are interned by their JSON, since equality does not tell 1 from True.
_key = msgspec.json.Encoder().encode
_CHANGES_CONTEXT = (*m.CONTEXTS, m.LEAVE)
_HOLDS_NO_MEMORY = (m.SUBMODULE, m.MEMBER, "Tensor.size", "get.device", "get.dtype")


def generate(method: m.Method, library: Library) -> types.FunctionType:
    writer = _Writer(method, library)
    exec(compile(writer.source(), "<torchcask model>", "exec"), writer.globals)
    function: types.FunctionType = writer.globals.pop("method")
    _name_parameters(function, method)
    return function


def _header(parameters: tuple[m.Parameter, ...]) -> str:
    words = ["self"]
    for index, each in enumerate(parameters):
        if each.kind == "keyword" and not any(word.startswith("*") for word in words):
            words.append("*")
        words.append(f"{m.STARS.get(each.kind, '')}_p{index}")
    positional_only = sum(each.kind == "positional" for each in parameters)
    if positional_only:
        words.insert(positional_only + 1, "/")
    return f"def method({', '.join(words)}):"


def _name_parameters(function: types.FunctionType, method: m.Method) -> None:
    names = {f"_p{index}": each.name for index, each in enumerate(method.parameters)}
    code = function.__code__
    variables = tuple(names.get(name, name) for name in code.co_varnames)
    function.__code__ = code.replace(co_varnames=variables, co_name=method.name)
    function.__module__ = __name__
    function.__name__ = method.name
    function.__qualname__ = method.name
    optional = [each for each in method.parameters if each.default]
    function.__defaults__ = tuple(
        decode_argument(each.default[0]) for each in optional if each.kind != "keyword"
    )
    function.__kwdefaults__ = {
        each.name: decode_argument(each.default[0]) for each in optional if each.kind == "keyword"
    }


class _Writer:
    def __init__(self, method: m.Method, library: Library) -> None:
        # Without `__name__`: the compiler would look for the other globals in the module so named.
        self.globals: dict[str, Any] = {}
        self._method = method
        self._library = library
        self._lines: list[str] = []
        self._variables: dict[str, str] = {}  # by the name of the value
        self._constants: dict[object, str] = {}
        # The values that are not deleted: they are small, or a function or a context needs them.
        self._kept: set[str] = set()

    def source(self) -> str:
        method = self._method
        for step in method.body.walk():
            if type(step) is m.Call:
                for block in step.blocks:
                    self._kept.update(block.used_names())
                if step.function in _HOLDS_NO_MEMORY:
                    self._kept.add(step.name)
                if step.function in m.CONTEXTS:
                    self._kept.update(m.operands(step))
        given = ["self", *(f"_p{index}" for index in range(len(method.parameters)))]
        pairs = zip(method.body.inputs, given, strict=True)
        self._kept.update(method.body.inputs)
        self._lines.append(_header(method.parameters))
        self._lines.append(" " + "; ".join(f"{self._variable(to)} = {name}" for to, name in pairs))
        for key in method.optional:
            name = self._constant(a.Text(key))
            self._lines.append(f" if {given[-1]}.get({name}, 0) is None: del {given[-1]}[{name}]")
        self._block(method.body, " ", [])
        return "\n".join(self._lines)

    def _variable(self, name: str) -> str:
        if name not in self._variables:
            self._variables[name] = f"_v{len(self._variables)}"
        return self._variables[name]

    def _global(self, value: object) -> str:
        name = f"_c{len(self.globals)}"
        self.globals[name] = value
        return name

    def _shared(self, value: object) -> str:
        """The global for a function or class."""
        if id(value) not in self._constants:
            self._constants[id(value)] = self._global(value)
        return self._constants[id(value)]

    def _block(self, block: m.Block, margin: str, contexts: list[str]) -> None:
        """A context may span a branch, so each run of steps enters all that are in force."""
        lines = self._lines
        dying = self._last_uses(block)
        contexts = list(contexts)
        indent: str | None = None  # of the present run of steps
        for step, dead in zip(block.steps, dying, strict=True):
            if type(step) is m.Branch:
                self._branch(step, margin, contexts)
                return
            if type(step) is m.Call and step.function in _CHANGES_CONTEXT:
                is_leaving = step.function == m.LEAVE
                contexts = contexts[:-1] if is_leaving else [*contexts, self._call(step, margin)]
                lines.append(f"{margin}{self._variable(step.name)} = None")
                indent = None
                continue
            if indent is None:
                indent = f"{margin} " if contexts else margin
                if contexts:
                    lines.append(f"{margin}with {', '.join(contexts)}:")
            if type(step) is m.Guard:
                test = self._test(step.value, step.pattern)
                lines.append(f"{indent}if not ({test}): {self._miss(step)}")
            elif type(step) is m.Call:
                call = self._call(step, indent)
                lines.append(f"{indent}{self._variable(step.name)} = {call}")
            if dead:
                lines.append(f"{indent}del {', '.join(map(self._variable, dead))}")
        lines.append(f"{margin}return {self._expression(block.result)}")

    def _last_uses(self, block: m.Block) -> list[list[str]]:
        """For each step, the values whose memory can be freed after it."""
        live = self._kept | set(value_names([block.result]))
        dying = []
        for step in reversed(block.steps):
            if type(step) is m.Branch:
                live.update(*(case.block.used_names() for case in step.cases))
            names = m.operands(step)
            if type(step) is m.Call:
                names.append(step.name)
            dead = [name for name in dict.fromkeys(names) if name not in live]
            live.update(dead)
            dying.append(dead)
        return dying[::-1]

    def _branch(self, branch: m.Branch, margin: str, contexts: list[str]) -> None:
        for case in branch.cases:
            self._lines.append(f"{margin}if {self._test(branch.value, case.pattern)}:")
            self._block(case.block, f"{margin} ", contexts)
        self._lines.append(f"{margin}{self._miss(branch)}")

    def _miss(self, step: m.Guard | m.Branch) -> str:
        refuse = self._global(Site(self._method, step).refuse)
        return f"{refuse}({self._variable(m.SELF)}, {self._variable(step.value)})"

    def _test(self, name: str, pattern: m.Pattern) -> str:
        value = self._variable(name)
        if pattern.kind in builtins.TYPES:
            return f"isinstance({value}, {self._shared(builtins.TYPES[pattern.kind])})"
        if pattern.tree:
            test = self._container_test(value, pattern.tree)
            if pattern.value:
                test += f" and list({value}) == {self._expression(a.List(pattern.tree.keys))}"
            return test
        if pattern.kind == "truth":
            return value if pattern.value else f"not {value}"
        constant = self._expression(pattern.value)
        if pattern.kind == "length":
            return f"len({value}) == {constant}"
        if pattern.kind == "record":
            return f"{self._shared(records.has_layout)}({value}, {constant})"
        if pattern.value is None or isinstance(pattern.value, bool):
            return f"{value} is {constant}"
        return f"{self._shared(builtins.equals)}({value}, {constant})"

    def _container_test(self, value: str, tree: Tree) -> str:
        count = self._expression(len(tree.children))
        if tree.kind in ("tuple", "size", "list"):
            cls = "list" if tree.kind == "list" else "tuple"
            return f"isinstance({value}, {cls}) and len({value}) == {count}"
        if tree.kind == "dict":
            keys = "".join(f" and {self._expression(key)} in {value}" for key in tree.keys)
            return f"isinstance({value}, dict) and len({value}) == {count}{keys}"
        split = self._global(splitter_of(tree).split)
        return f"{self._shared(_has_length)}({split}({value}), {count})"

    def _call(self, call: m.Call, indent: str) -> str:
        call = self._library.fitted(call)
        if call.function in m.BY_NAME:
            name = decode_argument(call.args[1])
            if name != "training":
                check_name(name, "attribute")
        arguments = [self._function(block, indent) for block in call.blocks]
        arguments += map(self._expression, call.args)
        if call.kwargs:
            pairs = [(a.Text(name), value) for name, value in call.kwargs.items()]
            arguments.append(f"**{self._dict(pairs)}")
        listed = ", ".join(arguments)
        if call.function == m.CALL:
            return f"{arguments[0]}({', '.join(arguments[1:])})"
        if call.function == m.VALUE:
            return arguments[0]
        if call.function == m.BUILD and call.tree:
            return f"{self._global(constructor(call.tree))}([{listed}])"
        if call.function == m.SPLIT and call.tree:
            return f"list({self._global(splitter_of(call.tree).split)}({listed}))"
        return f"{self._shared(self._library.function(call.function))}({listed})"

    def _function(self, block: m.Block, indent: str) -> str:
        """Writes an inner function, and returns its name."""
        name = f"_f{len(self._lines)}"
        self._lines.append(f"{indent}def {name}({', '.join(map(self._variable, block.inputs))}):")
        self._block(block, f"{indent} ", [])
        return name

    def _expression(self, argument: Any) -> str:
        kind = type(argument)
        if kind is str:
            return self._variable(argument)
        if argument is None or kind is bool or (kind is int and argument.bit_length() < 64):
            return repr(argument)
        # Each call gets lists and dicts of its own, since the callee may change them.
        if kind is a.Dict:
            return self._dict(list(zip(argument.items[::2], argument.items[1::2], strict=True)))
        if kind not in BUILDERS:
            return self._constant(argument)
        items = "".join(f"{self._expression(item)}, " for item in argument.items)
        if kind is a.List:
            return f"[{items}]"
        if kind is a.Tuple:
            return f"({items})"
        return f"slice({items})" if kind is a.Slice else f"{self._shared(torch.Size)}([{items}])"

    def _dict(self, pairs: list[tuple[Any, Argument]]) -> str:
        items = (f"{self._expression(key)}: {self._expression(value)}" for key, value in pairs)
        return f"{{{', '.join(items)}}}"

    def _constant(self, argument: Argument) -> str:
        if isinstance(argument, a.Device):
            argument = a.Device(self._library.devices.get(argument.name, argument.name))
        key = _key(argument)
        if key not in self._constants:
            self._constants[key] = self._global(decode_argument(argument))
        return self._constants[key]


def _has_length(children: Any, count: int) -> bool:
    return children is not None and len(children) == count
