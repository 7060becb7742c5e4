"""For each kind of program: which method to call, and the arguments to pass."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

from torchcask.archive.store import Store
from torchcask.calling.inputs import Given
from torchcask.errors import UsageError
from torchcask.modules.usages import find_usage, make_call, random_tensor, shape_of
from torchcask.runtime.structure import builder
from torchcask.schema import program as p
from torchcask.schema.arguments import decode_number
from torchcask.schema.details import Details
from torchcask.schema.expressions import evaluator
from torchcask.schema.model import Model, Value
from torchcask.schema.script import ItemShapes, Parameter, Script, Shapes, TensorShape
from torchcask.values.arguments import decode_argument, decode_dtype


class Request(NamedTuple):
    method: str | None
    given: Given
    device: str | None


class Call(NamedTuple):
    method: str  # a dotted path from the root
    args: Sequence[Any]
    kwargs: dict[str, Any]


def make_stored_call(store: Store, request: Request) -> Call:
    call = store.kind(store.first_program()).call.get()(store, request)
    request.given.finish()
    return call


def call_of(store: Store, method: str | None, example: object, device: str | None = None) -> Call:
    """`example` is a `Given`, or else as for `save`: a tuple, a dict or one tensor."""
    if isinstance(example, Given):
        return make_stored_call(store, Request(method, example, device))
    name = _choose(method, method_names(store))
    if isinstance(example, Mapping):
        return Call(name, (), dict(example))
    if isinstance(example, list):
        raise UsageError("`example` is a list. Give a tuple of arguments, such as (x,).")
    return Call(name, example if isinstance(example, tuple) else (example,), {})


def method_names(store: Store) -> list[str]:
    """Of the programs, or of the methods that the only one has."""
    program = store.program(store.first_program())
    if isinstance(program, Script):
        return [method.name for method in program.root.methods]
    if isinstance(program, Model):
        return list(dict.fromkeys(usage.path for usage in program.usages))
    return [entry.name for entry in store.manifest.programs]


def invoke(module: Any, call: Call) -> Any:
    return operator.attrgetter(call.method)(module)(*call.args, **call.kwargs)


def failure_cause(error: Exception) -> str:
    """The last line, since TorchScript puts a traceback before it."""
    return str(error).strip().rpartition("\n")[2][:500]


def input_hint(is_random: bool) -> str:
    """The way out when a call has failed."""
    return "Give it real inputs with --input." if is_random else "Check the inputs."


def _choose(wanted: str | None, names: Sequence[str]) -> str:
    name = wanted or (names[0] if len(names) == 1 else "forward")
    if f"{name}.forward" in names:
        return f"{name}.forward"
    if name not in names:
        raise UsageError(
            f"it has no program {name!r}. Choose one with --program: {', '.join(names)}."
        )
    return name


def exported_call(store: Store, request: Request) -> Call:
    name = _choose(request.method, method_names(store))
    program = cast("p.Program", store.program(name))
    details = cast("Details", store.details(name))
    args, kwargs = builder(program.convention.inputs)(_flat_inputs(program, details, request))
    return Call(name, args, kwargs)


def _flat_inputs(program: p.Program, details: Details, request: Request) -> Iterator[Any]:
    given = request.given
    hints = {name: decode_number(symbol.hint) for name, symbol in details.symbols.items()}
    for path, each in zip(program.convention.input_paths(), program.user_inputs(), strict=True):
        tensor = p.tensor_type(each.type)
        if tensor:
            dtype = decode_dtype(tensor.dtype)
            if given.is_random:
                value = random_tensor([evaluator(size)(hints, ()) for size in tensor.shape], dtype)
            else:
                value = given.fitted(given.need(path, each.port.name), dtype, path)
            yield value.to(request.device or tensor.device)
        elif isinstance(each.type, p.SymbolicType) and given.is_random:
            yield evaluator(each.type.expression)(hints, ())
        elif isinstance(each.type, p.SymbolicType):
            yield given.need(path, each.port.name).item()
        elif isinstance(each.type, p.ConstantType):
            yield decode_argument(each.type.value)


def model_call(store: Store, request: Request) -> Call:
    usage = find_usage(cast("Model", store.program(store.first_program())), request.method)
    given = request.given

    def make_tensor(path: str, value: Value) -> Any:
        dtype = decode_dtype(value.dtype)
        if given.is_random:
            tensor = random_tensor(shape_of(usage, value), dtype)
        else:
            tensor = given.fitted(given.need(path), dtype, path)
        return tensor.to(request.device or value.device)

    def make_number(path: str, stored: Any) -> Any:
        return stored if given.is_random else given.need(path).item()

    return Call(usage.path, *make_call(usage, make_tensor, make_number))


def script_call(store: Store, request: Request) -> Call:
    script = cast("Script", store.program(store.first_program()))
    shapes = cast("Shapes", store.details(store.first_program()))
    methods = {method.name: method for method in script.root.methods}
    method = methods[_choose(request.method, list(methods))]
    bodies = zip(script.bodies(), shapes.methods, strict=True)
    rows = next(rows for (_, each, _), rows in bodies if each is method)
    inputs = _ScriptInputs(script, shapes, request)
    args: list[Any] = []
    kwargs = {}
    for number, parameter in enumerate(method.parameters, start=1):
        value = inputs.value(parameter, rows[number] if rows else None)
        if value is None:
            continue
        # A trace's names for its parameters need not be Python's.
        if len(args) == number - 1 and not parameter.keyword_only:
            args.append(value)
        else:
            kwargs[parameter.name] = value
    return Call(method.name, args, kwargs)


class _ScriptInputs:
    def __init__(self, script: Script, shapes: Shapes, request: Request) -> None:
        self._types = script.types
        self._shapes = shapes.shapes
        self._given = request.given
        self._device = request.device

    def value(self, parameter: Parameter, shape_row: int | None) -> Any:
        """None leaves the parameter at its default."""
        given = self._given
        if given.is_random:
            return None if parameter.default else self._random(shape_row, parameter.type)
        tensor = given.take(parameter.name) if parameter.default else given.need(parameter.name)
        if tensor is None:
            return None
        shape = None if shape_row is None else self._shapes[shape_row]
        if isinstance(shape, TensorShape) and shape.dtype:
            tensor = given.fitted(tensor, decode_dtype(shape.dtype), parameter.name)
        is_number = self._types[parameter.type].kind in ("int", "float", "bool")
        home = shape.device if isinstance(shape, TensorShape) else None
        return tensor.item() if is_number else tensor.to(self._device or home)

    def _random(self, shape_row: int | None, type_row: int) -> Any:
        shape = None if shape_row is None else self._shapes[shape_row]
        declared = self._types[type_row]
        if isinstance(shape, TensorShape) and shape.dtype and shape.shape is not None:
            tensor = random_tensor([size or 1 for size in shape.shape], decode_dtype(shape.dtype))
            return tensor.to(self._device or shape.device)
        if isinstance(shape, ItemShapes) and declared.kind == "Tuple":
            return tuple(map(self._random, shape.items, declared.items))
        raise UsageError(
            "the module does not say what shapes its inputs have. Give them with --input (in "
            "Python, as convert's example=(x,)); or load it with jit=False, and call that."
        )
