"""The TorchScript cases, in every layout and encoding."""

import onnx
import pytest
import torch

import torchcask
from tests.cases import more_scripts, quantized_scripts, scripts
from tests.support.processes import python
from tests.support.small import FORMATS, saved
from tests.support.snapshots import script_behaviour, traced_shapes

CASES = scripts.CASES | more_scripts.CASES | quantized_scripts.CASES


@pytest.mark.parametrize("name", CASES)
def test_script_comes_back_exactly(name, tmp_path):
    (original, calls), (module, _) = CASES[name](), CASES[name]()
    assert saved(original) == saved(module)
    onnx.checker.check_model(saved(module, layout="protobuf"))
    method = calls[0][0]
    shapes = traced_shapes(original, method)
    want = script_behaviour(original, calls)
    for layout, encoding in FORMATS:
        torchcask.save(
            module, path := tmp_path / f"{layout}-{encoding}", layout=layout, encoding=encoding
        )
        plain, shaped = torchcask.load(path), torchcask.load(path, restore_shapes=True)
        assert isinstance(plain, torch.jit._script.ScriptModule)
        assert [
            (n, m.training)
            for n, m in plain.named_modules(remove_duplicate=False)
            if hasattr(m, "training")
        ] == [
            (n, m.training)
            for n, m in module.named_modules(remove_duplicate=False)
            if hasattr(m, "training")
        ]
        if name.startswith("traced_"):
            assert traced_shapes(shaped, method) == shapes
            assert traced_shapes(plain, method) != shapes or name == "traced_frozen"  # it has none
        torchcask.save(plain, again := tmp_path / "again")
        for loaded in (plain, shaped, torchcask.load(again)):
            assert script_behaviour(loaded, calls) == want


@torch.no_grad()
def test_scripts_load_in_a_process_without_their_source(tmp_path):
    for name, build in scripts.CASES.items():
        module, calls = build()
        for layout, encoding in FORMATS:
            torchcask.save(
                module, tmp_path / f"{name}.{layout}-{encoding}", layout=layout, encoding=encoding
            )
        calls = [
            (method, [tuple(a) if isinstance(a, tuple) else a for a in args])
            for method, args in calls
        ]
        torch.set_printoptions(precision=12)
        torch.save((calls, [repr(getattr(module, m)(*args)) for m, args in calls]), tmp_path / name)
    torch.set_printoptions(profile="default")
    code = """
        import pathlib, torch, torchcask
        torch.set_printoptions(precision=12)
        torch.set_grad_enabled(False)
        files = list(pathlib.Path(sys.argv[1]).glob("*.*"))
        for file in files:
            module, (calls, want) = torchcask.load(file), torch.load(file.with_suffix(""))
            assert [repr(getattr(module, m)(*args)) for m, args in calls] == want, file
        print(len(files))
    """
    assert python(code, tmp_path) == str(16 * len(FORMATS))
