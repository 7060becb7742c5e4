"""A stranger's script without the JIT: no text of its becomes code, and it reaches nothing else."""

import pytest
import torch
from torch import nn

import torchcask
from tests.cases import more_scripts, scripts
from tests.support.forging import forged, renamed
from tests.support.small import loaded, saved, script
from tests.support.snapshots import script_behaviour
from torchcask import ForbiddenError, InputError, InvalidError, UnsupportedError

X = torch.ones(3)
C = torch._C
EVIL = "x\n) or __import__('os')._exit(3) #'\"{0.__class__}"


def function(source):
    return C.CompilationUnit(source).find_function("f")


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("defaults_and_asserts", "gain"),  # a parameter
        ("attribute_mutation", "count"),  # an attribute
        ("exported_methods", "_hidden"),  # a method
        ("class_and_enum", "push"),  # a method of a class
        ("module_containers", "heads"),  # a submodule
    ],
)
@pytest.mark.parametrize("text", [EVIL.replace(".", " "), "lambda", "_v1", "_c0", "self", "range"])
def test_any_name_stays_a_name(case, name, text):
    original, calls = scripts.CASES[case]()
    module = torchcask.load(renamed(original, name, text), jit=False)
    assert script_behaviour(module, calls)[0] == script_behaviour(original, calls)[0]


def test_a_string_stays_a_string():
    data = renamed(function("def f(n: int):\n  return 'MARK'.format(n)\n"), "MARK", EVIL + "{}")
    assert torchcask.load(data, jit=False)(4) == EVIL + "4"


@pytest.mark.parametrize("special", ["__del__", "__getattribute__", "__setattr__", "__class__"])
@pytest.mark.parametrize("name", ["merged", "count"])
def test_a_class_cannot_take_over_pythons_special_members(name, special):
    original, calls = more_scripts.CASES["objects_and_with_blocks"]()
    module = torchcask.load(renamed(original, name, special), jit=False)
    assert special not in vars(type(module.counter)).keys() | vars(module.counter).keys()
    assert script_behaviour(module, calls) == script_behaviour(original, calls)


class Box:
    def __init__(self):
        self.size = 0

    def tofile(self, path: str) -> int:
        return self.size


def confusable(x: torch.Tensor, path: str):
    box: Box | None = Box() if x.numel() > 0 else None
    assert box is not None
    return box.tofile(path)


def test_a_value_of_another_type_has_no_methods(tmp_path):
    def cast_the_argument(program):
        names = [name for name, _ in program["operators"]]
        (root,) = (each for each in program["types"] if each["kind"] == "Module")
        for block in blocks_of(root["methods"][0]["body"]):
            for statement in block[1]:
                if names[statement[0]] == "prim::unchecked_cast":
                    statement[1] = [1]

    def blocks_of(block):
        yield block
        for statement in block[1]:
            for inner in statement[4] if len(statement) > 4 else ():
                yield from blocks_of(inner)

    class Writable(torch.Tensor):
        def tofile(self, path):
            open(path, "w").close()

    module = torchcask.load(forged(script(confusable), program=cast_the_argument), jit=False)
    with pytest.raises(InputError, match="needs an object of its own"):
        module(X.as_subclass(Writable), str(tmp_path / "written"))
    assert not list(tmp_path.iterdir())


def test_the_policy_holds(capsys):
    printing = function("def f(x: float):\n  print('got', [x])\n  return x\n")
    with pytest.raises(ForbiddenError, match="prim::Print"):
        loaded(printing, jit=False)
    loaded(printing, jit=False, allow=["prim::Print"])(2)
    assert capsys.readouterr().out == "got [2.]\n"
    reading = function("def f(path: str):\n  return torch.from_file(path)\n")
    with pytest.raises(ForbiddenError, match="aten::from_file"):
        loaded(reading, jit=False)


def test_an_operator_that_needs_the_interpreter_is_named_by_the_load():
    hashing = function("def f(n: int):\n  if n > 9:\n    return hash(n)\n  return n\n")
    assert loaded(hashing, allow=["aten::hash"])(1) == 1
    with pytest.raises(UnsupportedError, match=r"aten::hash.*no equivalent.*without jit=False"):
        loaded(hashing, jit=False, allow=["aten::hash"])


def test_an_operator_that_the_interpreter_has_lost_runs_as_its_equivalent():
    data = saved(function("def f(n: int):\n  return n + 2\n"))
    schema = "aten::add.int(int a, int b) -> int"
    module = torchcask.load(renamed(data, schema, schema.replace("int b", "int other")))
    assert module(3) == 5
    assert not isinstance(module, torch.jit._script.ScriptModule)


def test_an_operator_with_an_argument_that_its_equivalent_lacks_is_named_by_the_load():
    def add_argument(program):
        operator = next(each for each in program["operators"] if each[0] == "aten::neg.int")
        operator[1] = "aten::neg.int(int a, int b) -> int"
        program["types"][0]["methods"][0]["body"][1][0][1] = [1, 1]

    with pytest.raises(torchcask.VersionError, match=r"aten::neg\.int has changed"):
        torchcask.load(forged(function("def f(n: int):\n  return -n\n"), program=add_argument))


def test_nesting_that_python_cannot_compile_is_refused():
    loops = "".join(f"{' ' * depth}for i{depth} in range(n):\n" for depth in range(1, 25))
    nested = function(f"def f(n: int):\n total = 0\n{loops}{' ' * 25}total += 1\n return total\n")
    assert loaded(nested)(1) == 1
    with pytest.raises(UnsupportedError, match="nested more deeply"):
        loaded(nested, jit=False)


@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.parametrize("value", [3, "tensor:0", None])
def test_a_submodule_must_be_a_module(jit, value):
    def edit(program):
        program["objects"][-1][1][-1] = value

    with pytest.raises(InvalidError, match="'0' is of another kind"):
        torchcask.load(forged(script(nn.Sequential(nn.Linear(2, 2))), program=edit), jit=jit)
