"""Turns a TorchScript method into a Python function, with no text from the file in its source.

def method(self, _p0, _p1):
 _p1 = _c0(_p1)
 _v0 = _p0
 for _v1 in range(_p1):
  _v2 = _c1(self, _c2)
  _v3 = _v2(_v0)
  _v0, = _v3,
  del _v3
 return _v0
"""

import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ClassVar, cast

import torch

from torchcask.errors import UnsupportedError
from torchcask.modules.builtins import BUILTINS
from torchcask.runtime.script_facts import attribute_name
from torchcask.schema import arguments as a
from torchcask.schema import model
from torchcask.schema.arguments import Argument
from torchcask.schema.script import Block, Method, ScriptType, Statement
from torchcask.transpile import objects
from torchcask.transpile.calls import OperatorWriter
from torchcask.transpile.equivalents import control
from torchcask.transpile.module import call_variant

if TYPE_CHECKING:
    from torchcask.transpile.program import Program

# The trip count of a `while` loop.
_ENDLESS = 2**63 - 1
_RECEIVERS = {
    "Class": objects.as_object,
    "Interface": objects.as_object,
    "Packed": objects.as_packed,
}


def generate(method: Method, body: Block, program: "Program") -> types.FunctionType:
    writer = _Writer(method, body, program)
    writer.write()
    try:
        return writer.compiled(
            method.name if method.name.isidentifier() else "method", program.value
        )
    except (SyntaxError, MemoryError, RecursionError):
        raise UnsupportedError(
            "its branches or loops are nested more deeply than Python can compile. Load it "
            "without jit=False, or split the method."
        ) from None


class _Writer(OperatorWriter):
    """Adds the statements that become Python's own syntax."""

    def write(self) -> None:
        self._define(self._body.inputs)
        self.bind("0", "self")
        if self._type_of(0).kind == "Module":
            self._modules.add("0")
        for index, each in enumerate(self._method.parameters):
            name = f"_p{index}"
            self.bind(str(index + 1), name)
            convert = self._program.types.converter(each.type, repr(each.name), each.length)
            if convert:
                self._line(f"{name} = {self.add_global(convert)}({name})")
        self._function_body(self._body)

    # Blocks

    def _statements(self, block: Block) -> None:
        for statement in block.statements:
            link = self._program.links[statement.operator]
            outputs = self._define(statement.outputs)
            if link.syntax:
                self._SYNTAX[link.syntax](self, statement, outputs)
            elif not self._on_sizes(statement, outputs):
                self._operator(statement, outputs, link)
            self._delete(self._flow.dying.get(id(statement), ()))

    def _function_body(self, block: Block) -> None:
        links = self._program.links
        has_contexts = any(
            links[each.operator].syntax in ("Enter", "Exit") for each in block.walk()
        )
        margin = self._indent
        if has_contexts:
            self._line("_w0 = []")
            self._line("try:")
            self._indent += " "
        self._statements(block)
        self._line(f"return {self._read(block.outputs[0])}")
        self._indent = margin
        if has_contexts:
            self._line(f"finally: {self._call(objects.leave_all, '_w0')}")

    def _inner_block(self, block: Block, targets: Sequence[str]) -> None:
        """Writes it one level in, and assigns its results to these variables."""
        self._indent += " "
        first = len(self._values)
        self._statements(block)
        pairs = zip(targets, map(self._read, block.outputs), strict=True)
        changed = [(target, result) for target, result in pairs if target and target != result]
        if changed:
            names, results = zip(*changed, strict=True)
            self._line(f"{', '.join(names)} = {', '.join(results)}")
        else:
            self._line("pass")
        self._delete([value for value in dict.fromkeys(block.outputs) if value >= first])
        self._indent = self._indent[:-1]

    def _if(self, statement: Statement, outputs: range) -> None:
        targets = [self.variable(str(value)) for value in outputs]
        self._temporaries.update(outputs)
        self._line(f"if {self._read(statement.inputs[0])}:")
        self._inner_block(statement.blocks[0], targets)
        self._line("else:")
        self._inner_block(statement.blocks[1], targets)

    def _loop(self, statement: Statement, outputs: range) -> None:
        count, condition, *initial = statement.inputs
        (body,) = statement.blocks
        if outputs:
            self._assign(outputs, self._listed(initial), unpacks=True)
        turn, *carried = self._define(body.inputs)
        targets = [self.variable(str(value)) for value in outputs]
        for value, target in zip(carried, targets, strict=True):
            self.bind(str(value), target)
        counter = self.variable(str(turn))
        goes_on = body.outputs[0]
        stays_true = goes_on < turn and self._values[goes_on] is True
        is_endless = self._values[count] == _ENDLESS
        if self._values[condition] is True and stays_true and not is_endless:
            self._line(f"for {counter} in range({self._read(count)}):")
            self._inner_block(body, ["", *targets])
            return
        flag = self.variable(f"condition of {turn}")
        self._line(f"{counter}, {flag} = 0, {self._read(condition)}")
        bound = "" if is_endless else f" and {counter} < {self._read(count)}"
        self._line(f"while {flag}{bound}:")
        self._inner_block(body, [flag, *targets])
        self._line(f" {counter} += 1")

    def _subgraph(self, block: Block) -> str:
        """Writes an inner function, and returns its name."""
        name = f"_f{len(self.lines)}"
        self._line(f"def {name}({self._listed(self._define(block.inputs))}):")
        self._indent += " "
        self._function_body(block)
        self._indent = self._indent[:-1]
        return name

    def _fork(self, statement: Statement, outputs: range) -> None:
        """It runs at once, as it does in an eager model."""
        result = f"{self._subgraph(statement.blocks[0])}({self._listed(statement.inputs)})"
        self._assign(outputs, self._call(control.finished, result))

    def _awaitable(self, statement: Statement, outputs: range) -> None:
        function = self._subgraph(statement.blocks[0])
        self._assign(
            outputs, self._call(control.Deferred, function, self._listed(statement.inputs))
        )

    def _enter(self, statement: Statement, outputs: range) -> None:
        (value,) = statement.inputs
        make = objects.CONTEXTS.get(self._type_of(value).python_name, objects.as_object)
        context = self._call(make, self._read(value))
        self._assign(outputs, self._call(objects.enter, "_w0", context))

    def _exit(self, _: Statement, outputs: range) -> None:
        self._assign(outputs, self._call(objects.leave, "_w0"))

    # Constants and containers

    def _constant(self, statement: Statement, outputs: range) -> None:
        (output,) = outputs
        argument = (statement.attributes or {})["value"]
        if isinstance(argument, a.CONTAINERS):
            literal = self.expression(a.map_leaves(argument, self._leaf))
            convert = self._program.named_tuple_converter(statement.outputs[0])
            self._assign(outputs, self._call(convert, literal) if convert else literal)
            return
        self._values[output] = self._leaf(argument)
        if self._type_of(output).kind != "Tensor":
            return
        # Tracing makes a tensor of a number, and `torch.jit.save` makes that an ordinary one.
        if isinstance(argument, int | a.Float | a.Complex):
            self._numbers.add(output)
        if type(argument) is int:
            self._integers[output] = argument
        elif argument in self._program.integer_constants and self._flow.only_sizes[output]:
            self._integers[output] = self._program.integer_constants[argument]

    def _leaf(self, argument: Argument) -> Argument:
        """A reference becomes the name of a value that is found in a global."""
        if isinstance(argument, str):
            self.bind(argument, self.shared(self._program.value(argument)))
        return argument

    def _uninitialized(self, _: Statement, outputs: range) -> None:
        for value in outputs:
            self._values[value] = None

    def _list(self, statement: Statement, outputs: range) -> None:
        self._assign(outputs, f"[{self._listed(statement.inputs)}]")

    def _tuple(self, statement: Statement, outputs: range) -> None:
        is_named = self._type_of(outputs[0]).kind == "NamedTuple"
        cls = self.shared(self._program.class_of(statement.outputs[0])) if is_named else ""
        self._assign(outputs, f"{cls}({self._listed(statement.inputs)})")

    def _dictionary(self, statement: Statement, outputs: range) -> None:
        pairs = zip(statement.inputs[::2], statement.inputs[1::2], strict=True)
        items = ", ".join(f"{self._read(key)}: {self._read(value)}" for key, value in pairs)
        self._assign(outputs, f"{{{items}}}")

    def _unpack(self, statement: Statement, outputs: range) -> None:
        self._assign(outputs, self._read(statement.inputs[0]), unpacks=True)

    def _tuple_slice(self, statement: Statement, outputs: range) -> None:
        begin, end = (self.expression((statement.attributes or {})[key]) for key in ("beg", "end"))
        self._assign(
            outputs, f"{self._call(tuple, self._read(statement.inputs[0]))}[{begin}:{end}]"
        )

    def _chunk(self, statement: Statement, outputs: range) -> None:
        dim = self.expression((statement.attributes or {})["dim"])
        chunks = self._call(torch.chunk, self._read(statement.inputs[0]), str(len(outputs)), dim)
        self._assign(outputs, chunks, unpacks=True)

    def _isinstance(self, statement: Statement, outputs: range) -> None:
        candidates = cast("a.List", (statement.attributes or {})["types"]).items
        value = self._read(statement.inputs[0])
        tests = (self._program.types.test(index) for index in cast("tuple[int]", candidates))
        self._assign(outputs, " or ".join(self._call(test, value) for test in tests) or "False")

    # Objects and modules

    def _receiver(self, statement: Statement) -> tuple[str, ScriptType]:
        value = statement.inputs[0]
        owner = self._type_of(value)
        if self._values[value] in self._modules:
            return self._read(value), owner
        return self._call(_RECEIVERS.get(owner.kind, objects.as_module), self._read(value)), owner

    def _create(self, statement: Statement, outputs: range) -> None:
        cls = self.shared(self._program.class_of(statement.outputs[0]))
        self._assign(outputs, self._call(object.__new__, cls))

    def _get(self, statement: Statement, outputs: range) -> None:
        receiver, owner = self._receiver(statement)
        name = attribute_name(statement)
        is_submodule = owner.kind == "Module" and self._type_of(outputs[0]).kind.startswith(
            "Module"
        )
        getter = BUILTINS[model.SUBMODULE] if is_submodule else getattr
        text = self._text(objects.field_name(owner, name))
        self._assign(outputs, self._call(getter, receiver, text))
        if is_submodule:
            self._modules.add(self._values[outputs[0]])

    def _set(self, statement: Statement, _: range) -> None:
        receiver, owner = self._receiver(statement)
        name = attribute_name(statement)
        text = self._text(objects.field_name(owner, name))
        field = next(each for each in owner.fields if each.name == name)
        setter = self._program.setter(owner, field)
        self._line(self._call(setter, receiver, text, self._read(statement.inputs[1])))

    def _call_method(self, statement: Statement, outputs: range) -> None:
        receiver, owner = self._receiver(statement)
        name = attribute_name(statement)
        arguments = self._listed(statement.inputs[1:])
        is_submodule = owner.kind.startswith("Module") and statement.inputs[0] != 0
        variant = self._program.variant(self._flow.types[statement.inputs[0]], name)
        if is_submodule and variant == "forward":
            call = f"{receiver}({arguments})"  # so that its hooks run
        elif is_submodule and variant:
            call = self._call(call_variant, receiver, self._text(variant), arguments)
        else:
            text = self._text(objects.member_name(owner, name))
            call = f"{self._call(getattr, receiver, text)}({arguments})"
        self._assign(outputs, call)

    _SYNTAX: ClassVar[dict[str, Callable[["_Writer", Statement, range], None]]] = {
        "If": _if,
        "Loop": _loop,
        "fork": _fork,
        "awaitable": _awaitable,
        "Enter": _enter,
        "Exit": _exit,
        "Constant": _constant,
        "Uninitialized": _uninitialized,
        "ListConstruct": _list,
        "TupleConstruct": _tuple,
        "DictConstruct": _dictionary,
        "ListUnpack": _unpack,
        "TupleUnpack": _unpack,
        "TupleSlice": _tuple_slice,
        "ConstantChunk": _chunk,
        "isinstance": _isinstance,
        "CreateObject": _create,
        "GetAttr": _get,
        "SetAttr": _set,
        "CallMethod": _call_method,
    }
