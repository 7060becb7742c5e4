"""Turns graphs into Python functions.

Only names that we make up enter the source. Operators, numbers and strings are the functions'
globals, so no text from a file is ever parsed as code.

    def g0(W, w, r0):
        r0 = f0(r0, next(w), next(w))
        r0 = f1(r0, c0)
        return (r0,)

`W` holds the weights by index, and `w` gives them in order of use. A register is reused once its
value is dead. That frees the value, and makes a model's layers the same text, which folds into a
loop: Python compiles some 100,000 lines a second, and that would be most of a load.
"""

import heapq
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from torchcask.errors import InvalidError
from torchcask.schema import arguments as a
from torchcask.schema.arguments import Argument
from torchcask.schema.program import FETCH, Embedded, Function, Graph, Node, Structure
from torchcask.values.arguments import BUILDERS, decode_argument
from torchcask.values.trees import decode_tree

_SHORTEST_FOLD = 16
_LONGEST_PERIOD = 2048
# Tells constants apart where equality would not: 1 and True, or lists of them.
_key = msgspec.json.Encoder().encode


class Generator:
    """Generates the functions of one program. `ops` are its operators, as arguments need them."""

    def __init__(self, ops: Sequence[Any], weights: Mapping[str, int]) -> None:
        self.ops, self.weights = ops, weights
        self.constants: dict[str, Any] = {}
        self.source: list[str] = []
        self.names: dict[bytes, str] = {}
        self.embedded: list[int] = []  # the weights that the functions look up in `W`
        self._count = 0

    def function(self, graph: Graph, weights: Mapping[str, int]) -> tuple[str, list[int]]:
        """The function's name and its order of weights. `weights` are those of its inputs."""
        name, self._count = f"g{self._count}", self._count + 1
        body = _Body(self, graph, weights)
        lines = body.lines()
        inputs = [
            body.registers.get(value) or f"_{at}"
            for at, value in enumerate(graph.inputs)
            if value not in weights
        ]
        self.source += [f"def {name}(W, w, {', '.join(inputs)}):", *_folded(lines)]
        return name, body.order[::-1]

    def constant(self, argument: Argument) -> str:
        key = _key(argument)
        if key not in self.names:
            self.names[key] = self.value(decode_argument(argument, self._operator))
        return self.names[key]

    def value(self, value: Any) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def _operator(self, argument: Argument) -> Any:
        if isinstance(argument, a.OperatorRef):
            return self.ops[argument.index]
        return decode_argument(argument)

    def bind(self, name: str, *tables: Sequence[Any]) -> list[Callable[..., Any]]:
        """The named function, once for each table of things to call for the operators."""
        code = compile("\n".join(self.source), "<torchcask program>", "exec")
        functions = []
        for table in tables:
            space = {**self.constants, **{f"f{index}": op for index, op in enumerate(table)}}
            exec(code, space)
            functions.append(space[name])
        return functions


class _Body:
    """Goes through a graph backwards, so a value's first mention is its last use."""

    def __init__(self, generator: Generator, graph: Graph, weights: Mapping[str, int]) -> None:
        self._generator, self._graph, self._weights = generator, graph, weights
        self.registers: dict[str, str] = {}
        self.order: list[int] = []  # the weights as they are used, last first
        self._free: list[str] = []
        self._count = 0
        self._result: str | None = None  # the register that this line assigns, while it is unused
        self._dying: list[str] = []
        self._fetched: dict[str, str] = {}

    def lines(self) -> list[str]:
        registers, known = self.registers, self._generator.names
        text, last_use = self._text, self._last_use
        lines = [f" return {text(self._graph.output)}"]
        for node in reversed(self._graph.nodes):
            self._result = result = registers.pop(node.name, None)
            self._dying = []
            if node.operator == FETCH:
                call = self._fetch(node)
            else:
                parts = f"**{self._keywords(node.kwargs)}" if node.kwargs else ""
                for arg in node.args[::-1]:  # `_text`, with its two usual cases written out
                    if type(arg) is str:
                        parts = f"{registers.get(arg) or last_use(arg)}, {parts}"
                    else:
                        parts = f"{known.get(_key(arg)) or text(arg)}, {parts}"
                call = f"f{node.operator}({parts})"
            line = f" {result} = {call}" if result else f" {call}"
            lines.append(f"{line}; del {', '.join(self._dying)}" if self._dying else line)
            if self._result:
                heapq.heappush(self._free, self._result)
        return lines[::-1]

    def _text(self, argument: Any) -> str:
        if type(argument) is str:
            return self.registers.get(argument) or self._last_use(argument)
        if type(argument) not in BUILDERS or not _has_values(argument):
            return self._generator.constant(argument)
        items = "".join([f"{self._text(item)}, " for item in argument.items[::-1]][::-1])
        if type(argument) in (a.List, a.Tuple):
            return f"[{items}]" if type(argument) is a.List else f"({items})"
        return f"{self._generator.value(BUILDERS[type(argument)])}([{items}])"

    def _last_use(self, name: str) -> str:
        if name in self._weights:
            self.order.append(self._weights[name])
            return "next(w)"
        if self._result:
            register, self._result = self._result, None
        else:
            self._count += not self._free
            register = heapq.heappop(self._free) if self._free else f"r{self._count}"
            self._dying.append(register)
        self.registers[name] = register
        return register

    def _keywords(self, kwargs: dict[str, Argument]) -> str:
        generator, key = self._generator, _key(kwargs)
        if key not in generator.names and not any(map(_has_values, kwargs.values())):
            items = [part for name, value in kwargs.items() for part in (a.Text(name), value)]
            generator.names[key] = generator.constant(a.Dict(tuple(items)))
        if key in generator.names:
            return generator.names[key]
        name = self._generator.constant
        pairs = [
            f"{name(a.Text(key))}: {self._text(value)}" for key, value in reversed(kwargs.items())
        ]
        return f"{{{', '.join(pairs[::-1])}}}"

    def _fetch(self, node: Node) -> str:
        generator, name = self._generator, decode_argument(node.args[0])
        if name not in self._fetched:
            match self._graph.attributes[name]:
                case Embedded(weight):
                    generator.embedded.append(generator.weights[weight])
                    text = f"W[{generator.constant(generator.weights[weight])}]"
                case Structure(tree):
                    text = generator.value(decode_tree(tree))
                case Function(operator):
                    text = generator.value(generator.ops[operator])
                case Graph() as graph:
                    inner, _ = generator.function(graph, {})
                    text = f"{generator.value(_closure)}({inner}, W, {len(graph.inputs)})"
            self._fetched[name] = text
        return self._fetched[name]


def _closure(
    function: Callable[..., Any], weights: Mapping[int, Any], count: int
) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        if len(args) != count:
            raise InvalidError(f"an inner graph with {count} inputs is given {len(args)}")
        return function(weights, None, *args)

    return call


def _has_values(argument: Any) -> bool:
    if type(argument) in a.CONTAINER_TYPES:
        return any(map(_has_values, argument.items))
    return type(argument) is str


def _folded(lines: list[str]) -> list[str]:
    """The lines, with each run of repeats as a loop."""
    # A guess at the period from each line on: the distance to where the next few lines recur.
    periods, seen = [0] * len(lines), dict[tuple[str, ...], int]()
    for at, window in reversed(list(enumerate(zip(*(lines[i:] for i in range(4)), strict=False)))):
        periods[at] = seen.get(window, at) - at
        seen[window] = at
    folded, at, last = [], 0, len(lines) - 1
    while at < len(lines):
        period, end = periods[at], at + 1
        half = at + period // 2  # a cheap test, before whole blocks are compared
        if 0 < period <= _LONGEST_PERIOD and lines[half] == lines[min(half + period, last)]:
            block, end = lines[at : at + period], at + period
            while lines[end : end + period] == block:
                end += period
        if period and end - at - period >= _SHORTEST_FOLD:
            folded += [f" for _ in range({(end - at) // period}):", *(f" {line}" for line in block)]
            at = end
        else:
            folded.append(lines[at])
            at += 1
    return folded
