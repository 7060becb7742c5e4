"""Every TorchScript case without the JIT, against the module that was saved."""

import copy
import io
import pickle

import pytest
import torch

import torchcask
from tests.cases import more_scripts, quantized_scripts, scripts
from tests.support.processes import python
from tests.support.small import differences_between, loaded, saved
from tests.support.snapshots import frozen, script_behaviour

CASES = scripts.CASES | more_scripts.CASES | quantized_scripts.CASES
# As for an eager model, export refuses a branch on data, results that are not plain, and state.
NOT_FOR_EXPORT = {
    "typed_attributes", "frozen_with_list_constants", "nested_types", "stock_layers",
    "attribute_mutation", *quantized_scripts.CASES,
}  # fmt: skip
# Every way into the JIT that Python has raises. `torch.ops` needs the two lookups that are left.
WITHOUT_JIT = """
    import torch
    def gone(*args, **kwargs):
        raise RuntimeError("the JIT is gone")
    kept = ("_jit_get_operation", "_jit_resolve_packet")
    prefixes = ("_jit_", "_create_", "import_ir_module", "parse_ir", "_resolve_type")
    for name in dir(torch._C):
        if name.startswith(prefixes) and name not in kept or name in ("CompilationUnit", "Graph"):
            setattr(torch._C, name, gone)
    for module in (torch.jit, torch.jit._script, torch.jit._trace, torch.jit._serialization):
        for name in ("script", "trace", "load", "save"):
            if hasattr(module, name):
                setattr(module, name, gone)
    torch.jit._script.RecursiveScriptModule.__init__ = gone
"""


@pytest.mark.parametrize("name", CASES)
def test_a_script_gives_the_same_bits_without_the_jit(name):
    original, calls = CASES[name]()
    data = saved(original)
    module = torchcask.load(io.BytesIO(data), jit=False)
    assert not any(isinstance(each, torch.jit._script.ScriptModule) for each in module.modules())
    assert [n for n, _ in module.named_parameters()] == [n for n, _ in original.named_parameters()]
    twins = [copy.deepcopy(module), loaded(module), loaded(module, jit=False)]
    if name != "shared_storage":  # pickle stores each view of a storage apart.
        twins.append(pickle.loads(pickle.dumps(module)))
    want = script_behaviour(original, calls)
    for each in (module, *twins):
        assert script_behaviour(each, calls) == want
    # The state that the calls have left is saved too.
    assert script_behaviour(loaded(module), calls) == script_behaviour(original, calls)


@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_a_load_that_is_saved_again_is_no_different(name, jit):
    data = saved(CASES[name]()[0])
    assert not differences_between(data, saved(torchcask.load(io.BytesIO(data), jit=jit)))


@pytest.mark.parametrize("jit", [True, False])
def test_alike_layers_and_a_constant_in_two_places_are_no_different_either(jit):
    class Shift(torch.nn.Module):
        def forward(self, x):
            return x + table

    table = torch.randn(4)
    layers = [layer for _ in range(3) for layer in (torch.nn.Linear(4, 4), Shift())]
    data = saved(scripts.trace(torch.nn.Sequential(*layers), table + 1))
    assert not differences_between(data, saved(torchcask.load(io.BytesIO(data), jit=jit)))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", CASES)
def test_torch_can_compile_it(name):
    original, calls = CASES[name]()
    module = loaded(original, jit=False)
    torch._dynamo.reset()
    module.compile(backend="eager")
    for method, args in calls[:2]:
        call = module if method == "forward" else getattr(module, method)
        want = getattr(original, method)(*copy.deepcopy(args))
        assert frozen(call(*copy.deepcopy(args))) == frozen(want)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", sorted(CASES.keys() - NOT_FOR_EXPORT))
def test_torch_can_export_it(name):
    original, ((_, args), *_) = CASES[name]()
    program = torch.export.export(loaded(original, jit=False), copy.deepcopy(args))
    assert frozen(program.module()(*copy.deepcopy(args))) == frozen(original(*args))


@pytest.mark.parametrize(
    ("prelude", "options", "env"),
    [
        (WITHOUT_JIT, "jit=False", {}),
        (WITHOUT_JIT, "", {}),
        ("\n    import torch", "", {"PYTORCH_JIT": "0"}),
    ],
    ids=["asked for", "the JIT raises", "PYTORCH_JIT=0"],
)
@torch.no_grad()
def test_the_cases_run_in_a_process_without_the_jit(tmp_path, prelude, options, env):
    cases = scripts.CASES | quantized_scripts.CASES
    for name, build in cases.items():
        module, calls = build()
        torchcask.save(module, tmp_path / f"{name}.cask")
        calls = [
            (method, [tuple(each) if isinstance(each, tuple) else each for each in args])
            for method, args in calls
        ]
        torch.save((calls, script_behaviour(module, calls)), tmp_path / name)
    code = f"""{prelude}
    import importlib.util, pathlib, torchcask
    spec = importlib.util.spec_from_file_location("snapshots", sys.argv[2])
    spec.loader.exec_module(snapshots := importlib.util.module_from_spec(spec))
    torch.set_grad_enabled(False)
    files = list(pathlib.Path(sys.argv[1]).glob("*.cask"))
    for file in files:
        module = torchcask.load(file, {options})
        calls, want = torch.load(file.with_suffix(""), weights_only=False)
        assert snapshots.script_behaviour(module, calls) == want, file
        torchcask.save(module, file.with_suffix(".again"))
    assert not {{"sympy", "torch._dynamo"}} & sys.modules.keys()
    print(len(files))
    """
    assert python(code, tmp_path, frozen.__code__.co_filename, **env) == str(len(cases))
