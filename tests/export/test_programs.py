"""The hard programs, through every way that there is to store and load them."""

import io
import json

import onnx
import pytest
import torch

import torchcask
from tests.cases.programs import CASES, NAMESPACES
from tests.support.processes import python
from tests.support.small import saved
from tests.support.snapshots import behaviour, properties
from torchcask.codecs.json import encode


def expectations(name):
    original, calls = CASES[name]()
    names = sorted({*original.state_dict, *original.graph_signature.buffers})

    def observe(module):
        return behaviour(module, calls, names, name.startswith("refuses_"))

    return properties(original), observe(original.module()), observe


@pytest.mark.parametrize("name", CASES)
def test_program_comes_back_exactly(name):
    kept, want, observe = expectations(name)
    ep, _ = CASES[name]()
    data, message = saved(ep), saved(ep, layout="protobuf")
    onnx.checker.check_model(message)
    for stored in (data, message):
        loaded = torchcask.load_exported(io.BytesIO(stored), allow=NAMESPACES)
        assert properties(loaded) == kept
        assert saved(loaded) == data
        assert observe(loaded.module()) == want
        assert observe(torchcask.load(io.BytesIO(stored), allow=NAMESPACES)) == want
    one, other = (torchcask.open(io.BytesIO(stored)).contents() for stored in (data, message))
    assert encode((one.manifest, one.programs, one.details), "") == encode(
        (other.manifest, other.programs, other.details), ""
    )
    program, state = torchcask.serialize(ep)
    assert "aten" in json.loads(program)["opset_version"]
    assert observe(torchcask.deserialize(program, state, allow=NAMESPACES).module()) == want


# These need a class or an operator that only their source defines.
NEED_SOURCE = {
    "tensor_subclass_weight", "nested_number_lists", "custom_op_with_mixed_returns",
    "auto_functionalized_custom_op", "effect_token", "dict_with_enum_keys",
}  # fmt: skip


def test_programs_load_in_a_process_without_their_source(tmp_path):
    for name in CASES.keys() - NEED_SOURCE:
        ep, calls = CASES[name]()
        torchcask.save(ep, tmp_path / f"{name}.cask")
        torch.save(calls[0], tmp_path / f"{name}.in")
        torch.manual_seed(0)
        result = ep.module()(*calls[0][0], **calls[0][1])
        torch.save(torch.utils._pytree.tree_leaves(result), tmp_path / f"{name}.out")
    code = """
        import pathlib, torch, torchcask
        files = list(pathlib.Path(sys.argv[1]).glob("*.cask"))
        for load in (torchcask.load, lambda file: torchcask.load_exported(file).module()):
            for file in files:
                module = load(file)
                args, kwargs = torch.load(file.with_suffix(".in"))
                torch.manual_seed(0)
                found = torch.utils._pytree.tree_leaves(module(*args, **kwargs))
                for got, want in zip(found, torch.load(file.with_suffix(".out")), strict=True):
                    if not torch.is_tensor(want):
                        assert got == want, file
                    else:
                        got, want = (t.detach().resolve_conj().contiguous() for t in (got, want))
                        got, want = got.view(-1), want.view(-1)
                        assert torch.equal(got.view(torch.uint8), want.view(torch.uint8)), file
        print(len(files))
    """
    assert python(code, tmp_path) == str(len(CASES) - len(NEED_SOURCE))
