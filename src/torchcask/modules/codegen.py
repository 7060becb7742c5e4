"""Turns a stored method into a Python function.

def method(self, _p0):
 _v0 = self; _v1 = _p0
 if not isinstance(_v1, _c0): _c1(_v0, _v1)
 _v2 = _c2(_v0, _c3)
 _v3 = _v2(_v1); del _v2, _v1
 return _v3
"""

import types
from typing import Any

from torchcask.modules import builtins, records
from torchcask.modules.library import Library
from torchcask.modules.misses import Site
from torchcask.modules.source import FunctionWriter
from torchcask.runtime.structure import constructor, splitter_of
from torchcask.schema import arguments as a
from torchcask.schema import model as m
from torchcask.schema.arguments import value_names
from torchcask.schema.program import Tree
from torchcask.values.arguments import decode_argument
from torchcask.values.names import check_name

_CHANGES_CONTEXT = (*m.CONTEXTS, m.LEAVE)
_HOLDS_NO_MEMORY = (m.SUBMODULE, m.MEMBER, "Tensor.size", "get.device", "get.dtype")


def generate(method: m.Method, library: Library) -> types.FunctionType:
    writer = _Writer(method, library)
    writer.write()
    return writer.compiled(method.name)


class _Writer(FunctionWriter):
    def __init__(self, method: m.Method, library: Library) -> None:
        super().__init__(method.parameters, library.devices)
        self._method = method
        self._library = library
        # The values that are not deleted: they are small, or a function or a context needs them.
        self._kept: set[str] = set()

    def write(self) -> None:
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
        self.lines.append(" " + "; ".join(f"{self.variable(to)} = {name}" for to, name in pairs))
        for key in method.optional:
            name = self.constant(a.Text(key))
            self.lines.append(f" if {given[-1]}.get({name}, 0) is None: del {given[-1]}[{name}]")
        self._block(method.body, " ", [])

    def _block(self, block: m.Block, margin: str, contexts: list[str]) -> None:
        """A context may span a branch, so each run of steps enters all that are in force."""
        lines = self.lines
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
                lines.append(f"{margin}{self.variable(step.name)} = None")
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
                lines.append(f"{indent}{self.variable(step.name)} = {call}")
            if dead:
                lines.append(f"{indent}del {', '.join(map(self.variable, dead))}")
        lines.append(f"{margin}return {self.expression(block.result)}")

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
            self.lines.append(f"{margin}if {self._test(branch.value, case.pattern)}:")
            self._block(case.block, f"{margin} ", contexts)
        self.lines.append(f"{margin}{self._miss(branch)}")

    def _miss(self, step: m.Guard | m.Branch) -> str:
        refuse = self.add_global(Site(self._method, step).refuse)
        return f"{refuse}({self.variable(m.SELF)}, {self.variable(step.value)})"

    def _test(self, name: str, pattern: m.Pattern) -> str:
        value = self.variable(name)
        if pattern.kind in builtins.TYPES:
            return f"isinstance({value}, {self.shared(builtins.TYPES[pattern.kind])})"
        if pattern.tree:
            test = self._container_test(value, pattern.tree)
            if pattern.value:
                test += f" and list({value}) == {self.expression(a.List(pattern.tree.keys))}"
            return test
        if pattern.kind == "truth":
            return value if pattern.value else f"not {value}"
        constant = self.expression(pattern.value)
        if pattern.kind == "length":
            return f"len({value}) == {constant}"
        if pattern.kind == "record":
            return f"{self.shared(records.has_layout)}({value}, {constant})"
        if pattern.value is None or isinstance(pattern.value, bool):
            return f"{value} is {constant}"
        return f"{self.shared(builtins.equals)}({value}, {constant})"

    def _container_test(self, value: str, tree: Tree) -> str:
        count = self.expression(len(tree.children))
        if tree.kind in ("tuple", "size", "list"):
            cls = "list" if tree.kind == "list" else "tuple"
            return f"isinstance({value}, {cls}) and len({value}) == {count}"
        if tree.kind == "dict":
            keys = "".join(f" and {self.expression(key)} in {value}" for key in tree.keys)
            return f"isinstance({value}, dict) and len({value}) == {count}{keys}"
        split = self.add_global(splitter_of(tree).split)
        return f"{self.shared(_has_length)}({split}({value}), {count})"

    def _call(self, call: m.Call, indent: str) -> str:
        call = self._library.fitted(call)
        if call.function in m.BY_NAME:
            name = decode_argument(call.args[1])
            if name != "training":
                check_name(name, "attribute")
        arguments = [self._function(block, indent) for block in call.blocks]
        arguments += self.arguments(call.args, call.kwargs)
        listed = ", ".join(arguments)
        if call.function == m.CALL:
            return f"{arguments[0]}({', '.join(arguments[1:])})"
        if call.function == m.VALUE:
            return arguments[0]
        if call.function == m.BUILD and call.tree:
            return f"{self.add_global(constructor(call.tree))}([{listed}])"
        if call.function == m.SPLIT and call.tree:
            return f"list({self.add_global(splitter_of(call.tree).split)}({listed}))"
        return f"{self.shared(self._library.function(call.function))}({listed})"

    def _function(self, block: m.Block, indent: str) -> str:
        """Writes an inner function, and returns its name."""
        name = f"_f{len(self.lines)}"
        self.lines.append(f"{indent}def {name}({', '.join(map(self.variable, block.inputs))}):")
        self._block(block, f"{indent} ", [])
        return name


def _has_length(children: Any, count: int) -> bool:
    return children is not None and len(children) == count
