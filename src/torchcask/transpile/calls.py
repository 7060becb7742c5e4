"""Writes the statements that call an operator or its equivalent."""

from collections.abc import Callable
from typing import Any, cast

import torch

from torchcask.schema.arguments import Argument
from torchcask.schema.program import Node
from torchcask.schema.script import Statement
from torchcask.transpile import sizes
from torchcask.transpile.enumerations import MEMBERS, to_number
from torchcask.transpile.equivalents.tensors import new_tensor
from torchcask.transpile.linking import Link
from torchcask.transpile.values import ValueWriter

# The operators to which Python can pass a number for a tensor, which then promotes as a number.
_TAKING_NUMBERS = frozenset(
    f"aten::{name}{in_place}"
    for name in ("add", "sub", "mul", "div", "floor_divide", "true_divide", "copy")
    for in_place in ("", "_")
)


class OperatorWriter(ValueWriter):
    def _on_sizes(self, statement: Statement, outputs: range) -> bool:
        """Writes the statement as one on plain integers, if it can be."""
        name = self._program.script.operators[statement.operator].name
        inputs = statement.inputs
        if len(outputs) != 1 or not inputs:
            return False
        (output,) = outputs
        if name in sizes.TO_INTEGER and inputs[0] in self._integers:
            self._assign(outputs, self.expression(self._integers[inputs[0]]))
            return True
        if name == "aten::div.int" and self._values[inputs[-1]] == 1:
            # The JIT drops this division before it runs a graph, and so the result is an int.
            self._assign(outputs, self._read(inputs[0]))
            return True
        if not self._flow.only_sizes[output]:
            return False
        if name == sizes.FROM_INTEGER and self._type_of(inputs[0]).kind == "int":
            self._assign(outputs, self._read(inputs[0]))
        else:
            function = sizes.integer_function(name, [self._values[value] for value in inputs])
            operands = [self._integer(value) for value in inputs[:2]]
            if function is None or None in operands:
                return False
            self._assign(outputs, self._call(function, *map(self.expression, operands)))
        self._numbers.add(output)
        self._integers[output] = self._values[output]
        return True

    def _integer(self, value: int) -> Argument:
        """What stands for the value as a plain integer, or None if it may be anything else."""
        if self._type_of(value).kind == "int":
            return self._values[value]
        return self._integers.get(value)

    def _operator(self, statement: Statement, outputs: range, link: Link) -> None:
        function = cast("Callable[..., Any]", link.function)
        if link.signature is None:
            arguments = self._listed(statement.inputs)
            if function is new_tensor and statement.inputs:
                arguments += f"item_dtype={self.shared(self._item_dtype(statement.inputs[0]))}"
            self._assign(outputs, self._call(function, arguments))
            return
        name = self._program.script.operators[statement.operator].name.partition(".")[0]
        args = []
        kwargs = {}
        for parameter, value in zip(link.signature.parameters, statement.inputs, strict=False):
            argument = self._operand(value, parameter.type, takes_numbers=name in _TAKING_NUMBERS)
            if not parameter.keyword_only:
                args.append(argument)
            elif not _is_default(self._values[value], parameter.default):
                kwargs[parameter.name] = argument
        args += [
            self._operand(value, "") for value in statement.inputs[len(link.signature.parameters) :]
        ]
        node = Node("", 0, tuple(args), kwargs)
        if link.running:
            from torchcask.operators.drift import refit  # Schemas seldom change.

            node = refit(node, link.signature, link.running)
        call = self._call(function, *self.arguments(node.args, node.kwargs))
        if len(outputs) == 1 and link.signature.returns[0] in MEMBERS:
            call = self._call(to_number, call)
        self._assign(outputs, call)

    def _item_dtype(self, value: int) -> torch.dtype | None:
        """That of the numbers in nested lists. None leaves it to torch."""
        stored = self._type_of(value)
        while stored.kind == "List":
            stored = self._program.script.types[stored.items[0]]
        return {"int": torch.int64, "bool": torch.bool}.get(stored.kind)

    def _operand(self, value: int, declared: str, takes_numbers: bool = False) -> Argument:
        """The argument for a parameter of the type that an operator's schema has `declared`."""
        argument = self._values[value]
        members = MEMBERS.get(declared.rstrip("?"))
        if members and argument is not None:
            if type(argument) is int and argument in members:
                expression = self.shared(members[argument])
            else:
                expression = f"{self.shared(members)}[{self._read(value)}]"
        elif value in self._numbers and not (takes_numbers and not isinstance(argument, str)):
            expression = self._read(value)
        else:
            return argument
        name = f"operand {expression}"
        self.bind(name, expression)
        return name


def _is_default(argument: Argument, default: str | None) -> bool:
    """Only None, booleans and integers are compared. Passing a default does no harm."""
    return (argument is None or isinstance(argument, int)) and repr(argument) == default
