"""Each Python equivalent against the interpreter's own operator, through a saved function."""

import cmath
import copy
import re
from random import Random

import pytest
import torch

from tests.support.small import loaded
from tests.transpile.arguments import arguments_for, is_defined
from torchcask.operators.policy import is_listed
from torchcask.schema.program import Operator
from torchcask.transpile.enumerations import MEMBERS
from torchcask.transpile.equivalents import find_equivalent, is_dispatched
from torchcask.transpile.linking import SYNTAX

C = torch._C


def operator_of(schema):
    return Operator(str(schema).partition("(")[0], str(schema))


LISTED = [each for each in C._jit_get_all_schemas() if is_listed(each.name)]
# These need constants, enums, modules, futures or autograd: see `test_language.py`.
IN_SCRIPTS = re.compile(
    r"prim::(Enum|ModuleContainerIndex|awaitable|RaiseException|TupleIndex|tolist|grad)"
    r"|aten::(wait|warn|grad|backward|cuda|set_grad_enabled|device.with_index)\b|aten::(eq|ne)\.enum"
)
SCHEMAS = {
    str(each): each
    for each in LISTED
    if find_equivalent(operator_of(each)) and not IN_SCRIPTS.match(str(each))
}
# Only the JIT's own passes write these, for its derivatives and its fusers.
WITHOUT_EQUIVALENT = {
    "aten::_ncf_unsqueeze", "aten::_ncf_view", "aten::is_non_overlapping_and_dense",
    "aten::is_strides_like_format", "aten::_grad_sum_to_size",
}  # fmt: skip
# Python has its own code for these, which may differ from the C library's in the last digits.
APPROXIMATE = re.compile(
    r"aten::l?gamma|aten::(pow|log|div|polar)\b.*complex|.*\(complex a\) -> co"
)
# The interpreter works this out in 32 bits, and rounds as its compiler happened to choose.
MIXED_DIVMOD = re.compile(r"aten::divmod\.(int_float|float_int)")

# These give Python's result for some arguments that the interpreter refuses.
LENIENT = re.compile(
    r"aten::(Int.Scalar|percentFormat|mul.(left|right)|(as_)?tensor.float)|prim::rangel"
)

EXAMPLES = 150

INT, FLOAT, STR, TENSOR = (t.get() for t in (C.IntType, C.FloatType, C.StringType, C.TensorType))
NESTED = C.TupleType([C.ListType(FLOAT), C.DictType(STR, C.OptionalType(C.BoolType.get()))])
# What a schema leaves open, as the types of the further arguments, or of `t`.
VARIADIC = {
    "aten::format": [FLOAT, NESTED],
    "aten::percentFormat": [INT, FLOAT],
    "aten::einsum": [C.ListType(INT)] * 2,
    "aten::has_torch_function": [TENSOR],
    "prim::BroadcastSizes": [C.ListType(INT)] * 2,
    "prim::VarConcat": [TENSOR, TENSOR, INT],
    "prim::VarStack": [TENSOR, TENSOR, INT],
}
VARIABLES = {
    "aten::str": C.TupleType([FLOAT, NESTED, C.TupleType([C.ComplexType.get()])]),
    "aten::tensor": C.ListType(FLOAT),
    "aten::as_tensor": FLOAT,
    "aten::sort": C.TupleType([INT, STR]),
    "aten::sorted": C.TupleType([INT, STR]),
    "aten::dequantize": C.TupleType([TENSOR]),
    "aten::__is__": C.OptionalType(C.BoolType.get()),
    "aten::__isnot__": C.OptionalType(C.BoolType.get()),
}
GENERIC = {
    "ListType": C.ListType,
    "DictType": C.DictType,
    "OptionalType": lambda item, *_: C.OptionalType(item),
    "TupleType": lambda *items: C.TupleType(list(items)),
}


def concrete(jit_type, variable):
    if jit_type.kind() in ("VarType", "AnyType"):
        return variable
    if jit_type.kind() in GENERIC:
        items = (concrete(item, variable) for item in jit_type.containedTypes())
        return GENERIC[jit_type.kind()](*items)
    return jit_type


def function_of(schema):
    """It returns the operator's results, and then its arguments, which it may have changed."""
    variable = VARIABLES.get(schema.name, INT)
    types = [concrete(each.type, variable) for each in schema.arguments]
    types += VARIADIC.get(schema.name, [])
    graph = C.Graph()
    inputs = [graph.addInput().setType(each) for each in types]
    node = graph.insertNode(graph.create(schema.name, inputs, len(schema.returns)))
    for value, result in zip(node.outputs(), schema.returns, strict=True):
        value.setType(concrete(result.type, variable))
    values = [*node.outputs(), *inputs]
    pair = graph.insertNode(graph.create("prim::TupleConstruct", values))
    graph.registerOutput(pair.output().setType(C.TupleType([each.type() for each in values])))
    return C._create_function_from_graph("f", graph), types, node.schema()


def outcome(function, arguments):
    torch.default_generator.manual_seed(0)
    try:
        return function(*copy.deepcopy(arguments))
    except UnicodeDecodeError:  # Python cannot take a part of a character from the interpreter.
        return "unreadable"
    except (RuntimeError, ArithmeticError, LookupError, TypeError, ValueError):
        return "raises"


def spelled(value):
    """It tells 1 from 1.0 and 0.0 from -0.0, and takes all NaNs to be one."""
    if isinstance(value, torch.Tensor):
        data = (
            None
            if value.is_meta
            else spelled(value.dequantize().tolist() if value.is_quantized else value.tolist())
        )
        return value.dtype, value.shape, value.device, value.requires_grad, data
    if isinstance(value, dict):
        return "dict", spelled(list(value.items()))
    if isinstance(value, list | tuple):
        return type(value).__name__, [spelled(each) for each in value]
    return repr(value)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("text", SCHEMAS, ids=lambda text: text.partition("(")[0])
def test_an_equivalent_gives_what_the_interpreter_does(text):
    schema = SCHEMAS[text]
    function, types, reached = function_of(schema)
    plain = loaded(function, jit=False)
    is_inexact = "complex" in text or MIXED_DIVMOD.match(text)
    random = Random(text.partition("(")[0])
    compared = 0
    for _ in range(EXAMPLES):
        arguments = arguments_for(schema, types, random, is_inexact)
        if not is_defined(schema.name, arguments):
            continue
        with torch.jit._fuser.optimized_execution(False):
            want = outcome(function, arguments)
        if want == "unreadable" or (want == "raises" and LENIENT.match(text)):
            continue
        got = outcome(plain, arguments)
        is_number = "raises" not in (got, want) and isinstance(want[0], float | complex)
        if APPROXIMATE.match(reached) and is_number and cmath.isfinite(want[0]):
            assert got[0] == pytest.approx(want[0], rel=1e-11), arguments
        elif MIXED_DIVMOD.match(text):
            assert got == pytest.approx(want, abs=1e-5), arguments
        elif text.startswith("aten::sum.complex"):  # The interpreter also clears its argument.
            assert got[0] == want[0], arguments
        else:
            assert spelled(got) == spelled(want), arguments
        compared += want != "raises"
    assert compared


def test_every_listed_operator_runs_without_the_interpreter():
    missing = {
        schema.name
        for schema in LISTED
        if schema.name.removeprefix("prim::") not in SYNTAX
        and not find_equivalent(operator_of(schema))
        and not is_dispatched(operator_of(schema))
    }
    assert missing == WITHOUT_EQUIVALENT


@pytest.mark.parametrize("kind", ["ScalarType", "Layout", "MemoryFormat"])
def test_the_numbers_of_dtypes_and_layouts_are_torchs(kind):
    unit = C.CompilationUnit("def f(number: int):\n  return number\n")
    members = {number: each for number, each in MEMBERS[kind].items() if each is not None}
    assert {unit.find_function("f")(each): each for each in members.values()} == members
    cls = type(members[0])
    assert {each for each in vars(torch).values() if isinstance(each, cls)} == set(members.values())
