"""Turns graphs into Python functions.

The generated code contains no text from the file. Operators, numbers and strings reach it as
globals with generated names, so nothing in a file is ever parsed as code.

    def g0(W, w, r0):
        r0 = f0(r0, next(w), next(w))
        r0 = f1(r0, c0)
        return (r0,)

`g` names a graph, `f` an operator, `c` a constant and `r` a register. `W` holds the weights by
index, and the iterator `w` yields them in the order of their use.

A register is reused once its value is dead. That frees the value's memory. It also gives the
repeated layers of a model identical lines, which are then folded into a loop. Python compiles only
some 100,000 lines a second, so without the folding, compiling would take most of a load's time.
"""

import heapq
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import torch
from msgspec import Struct

from torchcask.errors import InvalidError
from torchcask.operators.naming import Op
from torchcask.schema import arguments as a
from torchcask.schema.arguments import Argument
from torchcask.schema.program import FETCH, Embedded, Function, Graph, Node, Structure
from torchcask.values.arguments import BUILDERS, decode_argument
from torchcask.values.trees import decode_tree

# A generated function. It takes `W`, `w`, and then the graph's inputs that are not weights.
GraphFunction = Callable[..., Any]

_FEWEST_LINES_SAVED = 16  # by a loop that is worth making
_LONGEST_PERIOD = 2048  # in lines
_WINDOW = 4  # the number of lines that must recur to suggest a period

# Constants are interned by their JSON, since equality does not tell 1 from True.
_key = msgspec.json.Encoder().encode


class Definition(Struct, frozen=True):
    """A function in the generated source."""

    name: str
    weight_order: list[int]  # the indices of the weights that `w` must yield


class Generator:
    """Generates the functions of one program.

    Args:
        ops: The program's operators, for the nodes that take one as an argument.
        weights: The index in `W` for the name of each weight.
    """

    def __init__(self, ops: Sequence[Op], weights: Mapping[str, int]) -> None:
        self.ops = ops
        self.weights = weights
        self.constant_names: dict[bytes, str] = {}  # by the constant's `_key`
        self.embedded: list[int] = []  # the weights that the functions look up in `W`
        self._globals: dict[str, object] = {}
        self._source: list[str] = []
        self._function_count = 0

    def function(self, graph: Graph, weight_inputs: Mapping[str, int]) -> Definition:
        """Adds a function for the graph. `weight_inputs` are the inputs that it takes from `w`."""
        name = f"g{self._function_count}"
        self._function_count += 1
        body = _Body(self, graph, weight_inputs)
        lines = body.lines()
        # An input that nothing reads has no register.
        parameters = [
            body.registers.get(value) or f"_{index}"
            for index, value in enumerate(graph.inputs)
            if value not in weight_inputs
        ]
        self._source.append(f"def {name}(W, w, {', '.join(parameters)}):")
        self._source += _folded(lines)
        return Definition(name, body.weights_last_first[::-1])

    def constant(self, argument: Argument) -> str:
        """The name of the global that holds this constant. Equal constants share one."""
        key = _key(argument)
        if key not in self.constant_names:
            value = decode_argument(argument, self._decode_operator)
            self.constant_names[key] = self.add_global(value)
        return self.constant_names[key]

    def add_global(self, value: object) -> str:
        """The name of a new global that holds `value`."""
        name = f"c{len(self._globals)}"
        self._globals[name] = value
        return name

    def _decode_operator(self, argument: Argument) -> Any:
        if isinstance(argument, a.OperatorRef):
            return self.ops[argument.index]
        return decode_argument(argument)

    def bind(self, name: str, *tables: Sequence[Op]) -> list[GraphFunction]:
        """Compiles the source, and returns the named function once for each table of operators."""
        code = compile("\n".join(self._source), "<torchcask program>", "exec")
        functions = []
        for table in tables:
            namespace: dict[str, Any] = dict(self._globals)
            namespace |= {f"f{index}": op for index, op in enumerate(table)}
            exec(code, namespace)
            functions.append(namespace[name])
        return functions


class _Body:
    """Writes the lines of one function, and allocates its registers.

    It visits the nodes, and the arguments of each, from last to first. So the first time that it
    meets a value is that value's last use, after which the register can be deleted or reused.
    """

    def __init__(self, generator: Generator, graph: Graph, weights: Mapping[str, int]) -> None:
        self._generator = generator
        self._graph = graph
        self._weights = weights
        self.registers: dict[str, str] = {}  # by the name of each value that is live here
        self.weights_last_first: list[int] = []
        self._free: list[str] = []  # a heap, so that repeated layers pick the same registers
        self._register_count = 0
        # The register that the current line assigns, until one of its arguments has reused it.
        self._reusable: str | None = None
        self._dying: list[str] = []  # the registers to delete after the current line
        self._fetched: dict[str, str] = {}  # the expression for each of the graph's attributes

    def lines(self) -> list[str]:
        # The loop runs for every argument in a model, so it keeps what it needs in locals.
        registers = self.registers
        constant_names = self._generator.constant_names
        expression = self._expression
        last_use = self._last_use
        lines = [f" return {expression(self._graph.output)}"]
        for node in reversed(self._graph.nodes):
            result = registers.pop(node.name, None)
            self._reusable = result
            self._dying = []
            if node.operator == FETCH:
                call = self._fetch(node)
            else:
                arguments = f"**{self._keywords(node.kwargs)}" if node.kwargs else ""
                # This inlines the two common cases of `_expression`.
                for arg in node.args[::-1]:
                    if type(arg) is str:
                        arguments = f"{registers.get(arg) or last_use(arg)}, {arguments}"
                    else:
                        arguments = (
                            f"{constant_names.get(_key(arg)) or expression(arg)}, {arguments}"
                        )
                call = f"f{node.operator}({arguments})"
            line = f" {result} = {call}" if result else f" {call}"
            if self._dying:
                line = f"{line}; del {', '.join(self._dying)}"
            lines.append(line)
            if self._reusable:
                heapq.heappush(self._free, self._reusable)
        return lines[::-1]

    def _expression(self, argument: Any) -> str:
        """The Python expression for an `Argument`."""
        kind = type(argument)
        if kind is str:
            return self.registers.get(argument) or self._last_use(argument)
        if kind not in BUILDERS or not _has_values(argument):
            return self._generator.constant(argument)
        last_first = [f"{self._expression(item)}, " for item in argument.items[::-1]]
        items = "".join(last_first[::-1])
        if kind is a.List:
            return f"[{items}]"
        if kind is a.Tuple:
            return f"({items})"
        return f"{self._generator.add_global(BUILDERS[kind])}([{items}])"

    def _last_use(self, name: str) -> str:
        """The expression for a value that has no register yet: a weight, or one that dies here."""
        if name in self._weights:
            self.weights_last_first.append(self._weights[name])
            return "next(w)"
        if self._reusable:
            # The line's assignment overwrites the value, so no `del` is needed.
            register = self._reusable
            self._reusable = None
        elif self._free:
            register = heapq.heappop(self._free)
            self._dying.append(register)
        else:
            self._register_count += 1
            register = f"r{self._register_count}"
            self._dying.append(register)
        self.registers[name] = register
        return register

    def _keywords(self, kwargs: dict[str, Argument]) -> str:
        """The expression for a dict of keyword arguments. Their names are constants too."""
        generator = self._generator
        key = _key(kwargs)
        if key in generator.constant_names:
            return generator.constant_names[key]
        if not any(map(_has_values, kwargs.values())):
            items = [part for name, value in kwargs.items() for part in (a.Text(name), value)]
            generator.constant_names[key] = generator.constant(a.Dict(tuple(items)))
            return generator.constant_names[key]
        last_first = [
            f"{generator.constant(a.Text(name))}: {self._expression(value)}"
            for name, value in reversed(kwargs.items())
        ]
        return f"{{{', '.join(last_first[::-1])}}}"

    def _fetch(self, node: Node) -> str:
        """The expression for the graph attribute that the node fetches."""
        name = decode_argument(node.args[0])
        if name not in self._fetched:
            self._fetched[name] = self._attribute(self._graph.attributes[name])
        return self._fetched[name]

    def _attribute(self, attribute: Graph | Embedded | Structure | Function) -> str:
        generator = self._generator
        match attribute:
            case Embedded(weight):
                index = generator.weights[weight]
                generator.embedded.append(index)
                return f"W[{generator.constant(index)}]"
            case Structure(tree):
                return generator.add_global(decode_tree(tree))
            case Function(operator):
                return generator.add_global(generator.ops[operator])
            case Graph():
                subgraph = generator.function(attribute, weight_inputs={})
                closure = generator.add_global(_closure)
                return f"{closure}({subgraph.name}, W, {len(attribute.inputs)})"


def _closure(
    function: GraphFunction, weights: Mapping[int, torch.Tensor], input_count: int
) -> Callable[..., Any]:
    """A subgraph's function as a higher-order operator calls it: with its inputs alone."""

    def call(*args: Any) -> Any:
        if len(args) != input_count:
            raise InvalidError(f"an inner graph with {input_count} inputs is given {len(args)}")
        return function(weights, None, *args)

    return call


def _has_values(argument: Any) -> bool:
    """Whether an `Argument` refers to any value of the graph, and so is not a constant."""
    if type(argument) in a.CONTAINER_TYPES:
        return any(map(_has_values, argument.items))
    return type(argument) is str


def _folded(lines: list[str]) -> list[str]:
    """The lines, with each long run of a repeated block replaced by a loop."""
    periods = _likely_periods(lines)
    last = len(lines) - 1
    folded = []
    start = 0
    while start <= last:
        period = periods[start]
        middle = start + period // 2
        # Comparing one line rules out most guesses, before whole blocks are compared.
        if 0 < period <= _LONGEST_PERIOD and lines[middle] == lines[min(middle + period, last)]:
            block = lines[start : start + period]
            end = start + period
            while lines[end : end + period] == block:
                end += period
            if end - start - period >= _FEWEST_LINES_SAVED:
                folded.append(f" for _ in range({(end - start) // period}):")
                folded += [f" {line}" for line in block]
                start = end
                continue
        folded.append(lines[start])
        start += 1
    return folded


def _likely_periods(lines: list[str]) -> list[int]:
    """For each line, the distance to where it and the next few lines recur, or 0 if they do not."""
    windows = list(zip(*(lines[offset:] for offset in range(_WINDOW)), strict=False))
    periods = [0] * len(lines)
    next_start: dict[tuple[str, ...], int] = {}
    for start in reversed(range(len(windows))):
        window = windows[start]
        periods[start] = next_start.get(window, start) - start
        next_start[window] = start
    return periods
