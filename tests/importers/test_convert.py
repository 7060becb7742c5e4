import copy
import io
import json
import warnings

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import torchcask
from tests.cases import more_scripts, programs, scripts
from tests.support.forging import edited
from tests.support.processes import python
from tests.support.small import FORMATS, converted, jit_of, mlp, pt2_of, saved, script, trace
from tests.support.snapshots import behaviour, script_behaviour

X = torch.ones(2, 4)


@pytest.mark.parametrize("name", programs.CASES)
def test_a_pt2_that_torch_reads_back_converts(name):
    original, calls = programs.CASES[name]()
    names = sorted({*original.state_dict, *original.graph_signature.buffers})

    def observe(module):
        return behaviour(module, calls, names, name.startswith("refuses_"))

    want = observe(original.module())
    try:
        data = pt2_of(programs.CASES[name]()[0])
        is_right = observe(torch.export.load(io.BytesIO(data)).module()) == want
    except Exception:
        is_right = False
    if not is_right:
        pytest.skip("torch's own format does not hold it")
    if has_pickles := name == "tensor_subclass_weight":
        with pytest.raises(torchcask.ForbiddenError, match=r"weight 'w'.*--trust"):
            converted(data)
    ours = converted(data, trust=has_pickles)
    allow = programs.NAMESPACES
    assert observe(torchcask.load(io.BytesIO(ours), allow=allow)) == want
    assert observe(torchcask.load_exported(io.BytesIO(ours), allow=allow).module()) == want
    if "unbacked" in name or "dimensions" in name:
        assert (
            observe(torchcask.load_exported(io.BytesIO(ours)).run_decompositions().module()) == want
        )


def test_converting_a_pt2_runs_nothing_and_keeps_no_example_or_path(tmp_path):
    ep = torch.export.export(
        nn.Linear(4, 2), (torch.full((3, 4), 1234.5),), dynamic_shapes=[{0: torch.export.Dim.AUTO}]
    )
    (tmp_path / "a.pt2").write_bytes(data := pt2_of(ep))
    code = """
        import torch, torchcask
        sys.addaudithook(lambda event, args: event == "pickle.find_class" and print(args))
        torchcask.convert(sys.argv[1] + "/a.pt2", sys.argv[1] + "/a.cask")
    """
    assert python(code, tmp_path) == ""
    for secret in (b"site-packages", b"F.linear(", bytes(torch.tensor(1234.5).untyped_storage())):
        assert secret not in (tmp_path / "a.cask").read_bytes()
    attack = f"open({str(tmp_path / 'ran')!r}, 'w')"
    for change in (
        lambda j: j.update(guards_code=[attack]),
        lambda j: j["graph_module"]["graph"]["tensor_values"]["input"]["sizes"][0][
            "as_expr"
        ].update(expr_str=attack),
    ):

        def rewrite(text, change=change):
            change(stored := json.loads(text))
            return json.dumps(stored)

        with pytest.raises(torchcask.UnsupportedError, match="arithmetic"):
            converted(edited(data, "models/model.json", rewrite))
    assert not (tmp_path / "ran").exists()


def test_a_damaged_pt2_is_not_given_fresh_checksums():
    ep = mlp()
    data = bytearray(pt2_of(ep))
    data[data.index(bytes(ep.state_dict["0.weight"].untyped_storage()))] ^= 1
    with pytest.raises(torchcask.DamagedError, match=r"weight '0\.weight'"):
        converted(data)
    with pytest.raises(torchcask.InvalidError):
        converted(
            edited(
                pt2_of(ep), "models/model.json", lambda text: text.replace(b'"nodes"', b'"edges"')
            )
        )


@pytest.mark.parametrize("name", scripts.CASES | more_scripts.CASES)
def test_a_torchscript_file_converts(name):
    module, calls = (scripts.CASES | more_scripts.CASES)[name]()
    try:
        data = jit_of(module)
        theirs = torch.jit._serialization.load(io.BytesIO(data))
    except RuntimeError:
        assert name not in scripts.CASES
        pytest.skip("torch's own format does not hold it")
    ours = torchcask.load(io.BytesIO(converted(data)))
    # torch's own reader turns a named tuple in an attribute into a plain one.
    want = script_behaviour(module if name == "nested_types" else theirs, calls)
    assert script_behaviour(ours, calls) == want


def test_torchscript_files_convert_without_their_classes(tmp_path):
    for name in ("class_and_enum", "objects_and_with_blocks", "nested_types"):
        (tmp_path / name).write_bytes(jit_of((scripts.CASES | more_scripts.CASES)[name]()[0]))
    code = """
        import pathlib, torch, torchcask
        for file in list(pathlib.Path(sys.argv[1]).iterdir()):
            torchcask.convert(file, file.with_suffix(".cask"))
        print(torchcask.load(sys.argv[1] + "/class_and_enum.cask")(torch.ones(2, 3)))
        print(torchcask.load(sys.argv[1] + "/objects_and_with_blocks.cask")(torch.ones(2))[2])
    """
    assert python(code, tmp_path).splitlines() == ["(tensor(2.), 'MAX')", "20"]


def test_a_traced_files_input_shapes_are_kept_and_its_data_is_not():
    x = torch.full((3, 4), 1234.5)
    data = converted(jit_of(trace(nn.Linear(4, 2), x)))
    assert list(torchcask.load(io.BytesIO(data), restore_shapes=True).graph.inputs())[
        1
    ].type().sizes() == [3, 4]
    assert bytes(x[0, 0].clone().untyped_storage()) not in data
    module, _ = more_scripts.CASES["traced_container_inputs"]()
    loaded = torchcask.load(io.BytesIO(converted(jit_of(module))), restore_shapes=True)
    was, now = ([v.type().str() for v in m.graph.inputs()][1:] for m in (module, loaded))
    assert now == was
    assert now[0].startswith("(Float(2, ")


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = 2

    def forward(self, x, offset: int = 7):
        return x * self.gain + offset

    @torch.jit.export
    def __getstate__(self):
        return self.gain, self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[int, bool]):
        self.gain, self.training = state[0] + 1, state[1]


def test_torchscript_that_would_run_on_loading_needs_trust():
    data = jit_of(script(Stateful()))
    with pytest.raises(torchcask.ForbiddenError, match=r"__setstate__.*--trust"):
        converted(data)
    assert torch.equal(torchcask.load(io.BytesIO(converted(data, trust=True)))(X), X * 3 + 7)
    data = edited(
        data,
        ".py",
        lambda code: code.replace(b"__setstate__", b"other").replace(
            b"=7", b"=torch.len(torch.from_file('x'))"
        ),
    )
    with pytest.raises(torchcask.ForbiddenError, match="default value"):
        converted(data)


@pytest.mark.parametrize("build", [mlp, lambda: scripts.CASES["typed_attributes"]()[0]])
def test_converting_between_layouts_gives_what_save_would(tmp_path, build):
    program = build()
    torchcask.save(program, last := tmp_path / "first", metadata={"a": 1})
    for layout, encoding in FORMATS:
        torchcask.convert(
            last, last := tmp_path / f"{layout}-{encoding}", layout=layout, encoding=encoding
        )
    assert converted(last.read_bytes()) == saved(program, metadata={"a": 1})
    with pytest.raises(torchcask.UsageError, match="force"):
        torchcask.convert(last, tmp_path / "first")


def losses(src, dest, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torchcask.convert(io.BytesIO(src), dest, **options)
    return "\n".join(str(each.message) for each in caught if each.category is torchcask.CaskWarning)


def test_safetensors_gets_the_state_dict_and_the_losses_are_said(tmp_path):
    ep, _ = programs.CASES["tied_embedding_and_head"]()
    ep.state_dict["edges"], ep.constants["mask"] = torch.eye(2).to_sparse(), torch.ones(2)
    said = losses(saved(ep), tmp_path / "a.safetensors")
    assert all(
        words in said
        for words in (
            "the program",
            "tie between 'embed.weight', 'head.weight'",
            "'edges'",
            "'mask'",
        )
    )
    found = load_file(tmp_path / "a.safetensors")
    assert all(
        torch.equal(found[name], ep.state_dict[name]) for name in ("embed.weight", "head.weight")
    )


@pytest.mark.parametrize(
    "name",
    [
        "refuses_the_untraced_branch",
        "conjugate_view_buffer",
        "cond_with_parameters",
        "keyword_and_nested_inputs",
        "registered_dataclass_output",
        "dynamic_integer_input",
    ],
)
def test_torch_loads_our_pt2(tmp_path, name):
    ep, calls = programs.CASES[name]()
    assert losses(saved(ep), tmp_path / "a.pt2") == ""
    modules = torch.export.load(tmp_path / "a.pt2").module(), ep.module()
    found = [
        behaviour(module, copy.deepcopy(calls), [], name.startswith("refuses_"))
        for module in modules
    ]
    assert found[0] == found[1]


def test_what_a_pt2_loses_is_said(tmp_path):
    data = saved(
        {"tied": programs.CASES["tied_embedding_and_head"]()[0], "other": mlp()},
        metadata={"key": 1},
    )
    said = losses(data, tmp_path / "a.pt2", program="tied")
    assert all(words in said for words in ("'other'", "'key'", "tie between"))
    with pytest.raises(torchcask.UnsupportedError, match="pt2 cannot hold it"):
        losses(saved(programs.CASES["unregistered_namedtuple_output"]()[0]), tmp_path / "b.pt2")
    assert not (tmp_path / "b.pt2").exists()
