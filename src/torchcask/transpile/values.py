"""Keeps track of a method's values while its source is written: their variables and constants."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torchcask.errors import InvalidError
from torchcask.modules.source import FunctionWriter
from torchcask.schema import arguments as a
from torchcask.schema import model
from torchcask.schema.arguments import Argument
from torchcask.schema.model_verifier import is_parameter_name
from torchcask.schema.script import Block, Method, ScriptType
from torchcask.transpile.equivalents.tensors import number_to_tensor
from torchcask.transpile.flow import Flow

if TYPE_CHECKING:
    from torchcask.transpile.program import Program

# The kinds of value that are deleted after their last use, since they may hold a tensor's memory.
_LARGE = ("Tensor", "List", "Tuple", "NamedTuple", "Dict", "Optional", "Union", "Any")


def _python_parameters(method: Method) -> list[model.Parameter]:
    """A parameter keeps a generated name if Python cannot take its own."""
    parameters: list[model.Parameter] = []
    taken: set[str] = set()
    for index, each in enumerate(method.parameters):
        is_usable = is_parameter_name(each.name) and each.name not in taken
        taken.add(each.name)
        previous = parameters[-1] if parameters else model.Parameter("")
        kind: model.ParameterKind = "keyword" if each.keyword_only else previous.kind
        if previous.default and not each.default and kind != "keyword":
            raise InvalidError("a parameter without a default follows one that has one")
        name = each.name if is_usable else f"_p{index}"
        parameters.append(model.Parameter(name, kind, each.default or ()))
    return parameters


class ValueWriter(FunctionWriter):
    """A value's number is its name. `_values` has that name for each, or else its constant."""

    def __init__(self, method: Method, body: Block, program: "Program") -> None:
        super().__init__(_python_parameters(method), program.devices)
        self._method = method
        self._body = body
        self._program = program
        self._flow = Flow(body, program.script.operators)
        self._values: list[Argument] = []
        self._temporaries: set[int] = set()  # the values that have a variable of their own
        self._modules: set[Argument] = set()  # the values that are known to be modules
        # The tensors that are held as plain numbers: sizes, and the numbers of a trace.
        self._numbers: set[int] = set()
        self._integers: dict[int, Argument] = {}  # what stands for each that is known to be one
        self._indent = " "

    def _line(self, text: str) -> None:
        self.lines.append(self._indent + text)

    def _type_of(self, value: int) -> ScriptType:
        return self._program.script.types[self._flow.types[value]]

    def _define(self, types: Sequence[int]) -> range:
        start = len(self._values)
        self._values += map(str, range(start, start + len(types)))
        return range(start, len(self._values))

    def _read(self, value: int) -> str:
        expression = self.expression(self._values[value])
        if value in self._numbers:
            return f"{self.shared(number_to_tensor)}({expression})"
        return expression

    def _listed(self, values: Sequence[int]) -> str:
        return "".join(f"{self._read(value)}, " for value in values)

    def _call(self, function: Callable[..., Any], *arguments: str) -> str:
        return f"{self.shared(function)}({', '.join(arguments)})"

    def _text(self, text: str) -> str:
        return self.constant(a.Text(text))

    def _assign(self, outputs: Sequence[int], expression: str, unpacks: bool = False) -> None:
        self._temporaries.update(outputs)
        targets = ", ".join(self.variable(str(value)) for value in outputs)
        if unpacks or len(outputs) > 1:
            targets = f"[{targets}]"
        self._line(f"{targets} = {expression}" if targets else expression)

    def _delete(self, values: Sequence[int]) -> None:
        large = (value for value in values if self._type_of(value).kind in _LARGE)
        names = [self.variable(str(value)) for value in large if value in self._temporaries]
        if names:
            self._line(f"del {', '.join(names)}")
