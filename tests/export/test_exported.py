"""A loaded ExportedProgram is one that torch's own tools can work on."""

import collections
import copy
import dataclasses
import io
import json
import warnings

import pytest
import torch
from torch import nn
from torch.export import Dim

import torchcask
from tests.cases.programs import CASES, net
from tests.support.forging import forged, setting
from tests.support.small import both, export, loaded, mlp, reloaded, saved
from tests.support.snapshots import frozen

X = torch.linspace(-1, 1, 20).view(5, 4)


def test_nodes_keep_their_names_types_and_metadata():
    ep = torch.export.export(
        nn.Sequential(nn.Linear(4, 3), nn.GELU()), (X,), dynamic_shapes=[{0: Dim("n")}], strict=True
    )
    ep.graph_module.meta["custom"] = {"origin": ["a", 1.0, None]}
    back = reloaded(ep)
    back.validate()
    assert back.graph_module.meta["custom"] == {"origin": ["a", 1.0, None]}
    for was, now in zip(ep.graph.nodes, back.graph.nodes, strict=True):
        assert (was.name, was.target, str(was.args)) == (now.name, now.target, str(now.args))
        for key in ("torch_fn", "source_fn_stack"):
            assert was.meta.get(key) == now.meta.get(key)
        if torch.is_tensor(value := was.meta.get("val")):
            twin = now.meta["val"]
            assert str((value.shape, value.stride(), value.dtype)) == str(
                (twin.shape, twin.stride(), twin.dtype)
            )
    linear = next(node for node in reloaded(mlp()).graph.nodes if node.name == "linear")
    assert 'File "torch/nn/modules/linear.py", line' in linear.meta["stack_trace"]


def test_metadata_without_a_plain_form_is_left_out_by_name():
    ep = mlp()
    node = next(iter(ep.graph.nodes))
    node.meta.update(custom={"kept": 1, "hook": print}, mine=object(), plain=(1, "a"))
    with pytest.warns(torchcask.CaskWarning) as caught:
        meta = next(iter(reloaded(ep).graph.nodes)).meta
    assert ["hook" in str(w.message) for w in caught] == [True, False]
    assert "mine" in str(caught[1].message)
    assert (meta["custom"], meta["plain"], "mine" in meta) == ({"kept": 1}, (1, "a"), False)


@pytest.mark.parametrize(
    "name",
    [
        "strict_export_with_weight_norm",
        "core_aten_transformer_layer",
        "autocast_region",
        "effect_token",
    ],
)
def test_ordinary_programs_save_without_a_warning(name):
    ep, _ = CASES[name]()
    with warnings.catch_warnings():
        warnings.simplefilter("error", torchcask.CaskWarning)
        saved(ep)


def test_unflatten_gives_the_submodules_back():
    ep, ((args, _),) = CASES["preserved_module_call_signature"]()
    module = torch.export.unflatten(reloaded(ep))
    assert isinstance(module.block.layer, nn.Module)
    assert torch.equal(module(*args), ep.module()(*args))


@pytest.mark.parametrize(
    "name",
    [
        "automatic_dimensions", "derived_dimensions", "dynamic_integer_input", "unbacked_nonzero",
        "unbacked_integer_with_bounds", "unbacked_float", "cond_with_parameters",
        "tied_embedding_and_head", "symbolic_round_and_ceil", "cache_buffer_mutation",
        "tensor_subclass_weight", "no_grad_region", "while_loop_with_carried_state",
        "registered_dataclass_output", "unregistered_namedtuple_output",
    ],
)  # fmt: skip
def test_run_decompositions(name):
    ep, calls = CASES[name]()
    ours = reloaded(ep).run_decompositions()
    modules = [*both(ours), ep.run_decompositions().module()]
    for args, kwargs in calls:
        results = [frozen(module(*args, **kwargs)) for module in modules]
        assert results == [results[-1]] * 3


def test_guards_outlive_lowering_copying_and_saving_again():
    ep, (good, bad, _) = CASES["refuses_the_untraced_branch"]()
    back = reloaded(ep)
    assert back.example_inputs is None
    for derived in (
        back,
        copy.deepcopy(back),
        back.run_decompositions(),
        reloaded(back.run_decompositions()),
    ):
        for module in (derived.module(), copy.deepcopy(derived.module())):
            module(*good[0])
            with pytest.raises(torchcask.InputError, match=r"x.size\(\)\[0\] > \(2 \* y.size"):
                module(*bad[0])


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Batch:
    left: torch.Tensor
    right: torch.Tensor


torch.export.register_dataclass(Batch, serialized_type_name="tests.Batch")


def _branch(x, y):
    return x.sum() + y.sum() if x.shape[0] > 2 * y.shape[0] else x.sum() - y.sum()


CALLS = {
    "varargs": (lambda self, *rest: _branch(*rest), lambda x, y: ((x, y), {})),
    "keywords": (lambda self, *, b, a: _branch(a, b), lambda x, y: ((), {"a": x, "b": y})),
    "nested": (lambda self, d: _branch(d["k"][0], d[3]), lambda x, y: (({"k": [x], 3: y},), {})),
    "namedtuple": (lambda self, p: _branch(p.left, p[1]), lambda x, y: ((Pair(x, y),), {})),
    "dataclass": (lambda self, b: _branch(b.left, b.right), lambda x, y: ((Batch(x, y),), {})),
}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("kind", CALLS)
def test_guards_find_their_inputs_in_any_structure(kind, strict):
    forward, call = CALLS[kind]
    x, y = torch.ones(9), torch.ones(3)
    shapes = torch.export.ShapesCollection()
    shapes[x] = shapes[y] = {0: Dim.AUTO}
    ep = torch.export.export(net(forward), *call(x, y), dynamic_shapes=shapes, strict=strict)
    for module in (*both(ep), loaded(reloaded(ep))):
        args, kwargs = call(torch.ones(12), torch.ones(4))
        assert module(*args, **kwargs) == 16
        args, kwargs = call(torch.ones(7), torch.ones(6))
        with pytest.raises(torchcask.InputError):
            module(*args, **kwargs)


def test_a_guard_that_is_not_arithmetic_is_refused():
    ep = mlp()
    ep._guards_code = ["__import__('os').getpid() > 0"]
    with pytest.raises(torchcask.UnsupportedError, match="getpid"):
        saved(ep)


def test_compile():
    ep = mlp()
    compiled = torch.compile(reloaded(ep).module(), backend="aot_eager", fullgraph=True)
    for x in (X, X[:2], X[:3]):
        assert torch.equal(compiled(x), ep.module()(x))


@pytest.mark.tools
def test_onnx_export():
    from onnx.reference import ReferenceEvaluator

    ep = mlp()
    model = torch.onnx.export(reloaded(ep), dynamo=True, verbose=False).model_proto
    (found,) = ReferenceEvaluator(model).run(None, {model.graph.input[0].name: X.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), ep.module()(X))


def test_associative_scan():
    from torch._higher_order_ops.associative_scan import associative_scan

    ep = export(lambda self, x: associative_scan(torch.add, x, 0, combine_mode="generic"), X)
    for module in both(ep):
        assert torch.equal(module(X), ep.module()(X))


def test_a_tensor_literal_inside_a_branch():
    def forward(self, x):
        return torch.cond(
            x.sum() > 0, lambda v: v * torch.tensor([1.0, 2, 3, 4]), lambda v: -v, (x,)
        )

    ep = export(forward, X)
    for module in both(ep):
        assert torch.equal(module(X + 1), ep.module()(X + 1))


def test_a_training_graph_returns_its_gradients_after_its_loss():
    from torch.export.experimental import _export_forward_backward

    layer = nn.Linear(4, 2)
    joint = _export_forward_backward(export(lambda self, x: self.layer(x).sum(), X, layer=layer))
    assert (
        reloaded(joint).graph_signature.backward_signature
        == joint.graph_signature.backward_signature
    )
    _, weight, _ = loaded(joint)(X)
    torch.testing.assert_close(weight, X.sum(0).expand(2, 4))


def test_serialize_keeps_the_opset_versions_and_deserialize_enforces_them():
    program, state = torchcask.serialize(mlp(), {"mylib": 3})
    assert json.loads(program)["opset_version"]["mylib"] == 3
    back = torchcask.deserialize(program, state, {"mylib": 3})
    assert torchcask.serialize(back) == (program, state)
    for expected in ({"mylib": 2}, {"mylib": 4}, {"aten": 1}):
        with pytest.raises(torchcask.VersionError, match="opset version"):
            torchcask.deserialize(program, state, expected)


def test_deserialize_refuses_the_wrong_or_damaged_parts():
    program, state = torchcask.serialize(mlp())
    _, others = torchcask.serialize(mlp(width=5))
    unchecked = forged(others, manifest=setting("programs", 0, "checksum", to=None))  # as format 1
    with pytest.raises(torchcask.InvalidError, match=r"0\.weight"):
        torchcask.deserialize(program, unchecked.getvalue())
    for parts, error in (
        ((program, others), torchcask.DamagedError),
        ((program[:-1], state), torchcask.DamagedError),
        ((program, state[:-1]), torchcask.DamagedError),
        ((state, program), torchcask.ForeignFileError),
        ((None, None), torchcask.UsageError),
    ):
        with pytest.raises(error):
            torchcask.deserialize(*parts)


def test_several_programs_share_weights_and_state():
    def step(self, x):
        return self.total.add_(self.encoder(x).sum(0)).clone()

    shared = {"total": nn.Buffer(torch.zeros(2)), "encoder": nn.Linear(4, 2)}
    programs = {
        "step": export(step, X, **shared),
        "encoder": export(
            lambda self, x: self.encoder(x) + self.total + torch.tensor(1.0), X, **shared
        ),
        "other": export(
            lambda self, x: self.encoder(x) * torch.tensor(3.0), X, encoder=nn.Linear(4, 1)
        ),
    }
    data = saved(programs)
    module = torchcask.load(io.BytesIO(data))
    for name in ("step", "encoder", "other", "step", "encoder"):
        assert torch.equal(getattr(module, name)(X), programs[name].module()(X))
    assert sorted(module.state_dict()) == [
        "encoder.bias", "encoder.weight", "other_weights.encoder.bias",
        "other_weights.encoder.weight", "total",
    ]  # fmt: skip
    assert module.encoder.weight is module.get_parameter("encoder.weight")
    assert torch.equal(
        torchcask.load_exported(io.BytesIO(data), "other").module()(X), module.other(X)
    )
    for attempt in (lambda: module(X), lambda: torchcask.load_exported(io.BytesIO(data))):
        with pytest.raises(torchcask.UsageError, match="step"):
            attempt()


@pytest.mark.parametrize(
    "program", [nn.Linear(2, 2), {}, {"a": nn.Linear(2, 2)}, None, "model.pt2"]
)
def test_what_is_not_a_program_is_refused_with_the_way_out(program):
    has_module = isinstance(program, nn.Module | dict) and program
    way_out = r"example=\(x,\)" if has_module else r"torch\.export\.export"
    with pytest.raises(torchcask.UnsupportedError, match=way_out):
        saved(program)


@pytest.mark.parametrize("name", ["train", "state_dict", "a b", 3, "__init__"])
def test_a_program_cannot_take_a_name_that_a_module_needs(name):
    error = torchcask.UsageError if name in ("a b", 3) else torchcask.ForbiddenError
    with pytest.raises(error, match=str(name)):
        saved({name: mlp()})


def test_a_native_script_object_is_refused_by_name():
    ep = mlp()
    ep.constants["packed"] = torch.classes.profiling._ScriptProfile()
    with pytest.raises(torchcask.UnsupportedError, match=r"'packed'.*native script object"):
        saved(ep)


def test_an_argument_without_a_plain_form_is_refused_by_node():
    ep = export(lambda self, x: x + torch.randn(4), X)
    next(n for n in ep.graph.nodes if n.name == "randn").update_kwarg(
        "generator", torch.Generator()
    )
    with pytest.raises(torchcask.UnsupportedError, match=r"node 'randn'.*Generator"):
        saved(ep)


@pytest.mark.parametrize("strict", [False, True])
def test_an_example_input_that_is_a_view_of_another_tensor(strict):
    def forward(self, x):
        return x.flatten() if x.shape[0] > 2 * x.shape[1] else x

    columns = torch.randn(9, 5)[:, :2]
    ep = export(forward, columns, dynamic_shapes=[{0: Dim.AUTO, 1: Dim.AUTO}], strict=strict)
    for module in both(ep):
        x = torch.randn(11, 4)[:, 1:]
        assert torch.equal(module(x), x.flatten())
        with pytest.raises(torchcask.InputError, match="holds only where"):
            module(torch.randn(6, 4)[:, 1:])
    flat = torch.arange(8.0).view(2, 4)
    for module in both(export(lambda self, x: x + self.b, flat, b=nn.Buffer(flat), strict=strict)):
        assert torch.equal(module(torch.ones(2, 4)), flat + 1)


def test_serialized_json_may_be_saved_by_an_editor():
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: x.sin().cos(), lambda x: -x, (x,))

    text, weights = torchcask.serialize(ep := export(forward, X))
    edited = json.dumps(json.loads(text), indent=2, sort_keys=True).replace("\n", "\r\n")
    loaded = torchcask.deserialize(edited.encode("utf-8-sig"), weights)
    assert torch.equal(loaded.module()(X), ep.module()(X))


@pytest.mark.slow
def test_aot_inductor_compiles_a_loaded_program_with_free_sizes(tmp_path, program_named):
    program_named("g++", "c++")
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1)).eval()
    x = torch.randn(5, 3, 8, 8)
    batch = torch.export.Dim("batch", max=64)
    program = reloaded(torch.export.export(model, (x[:2],), dynamic_shapes=[{0: batch}]))
    program.example_inputs = (x[:2],), {}
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "a.pt2"))
    torch.testing.assert_close(torch._inductor.aoti_load_package(path)(x), model(x))
