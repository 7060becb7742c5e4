"""Files that were saved when an operator was not what it is now."""

import io
import itertools

import pytest
import torch

import torchcask
from tests.cases.programs import net
from tests.support.forging import forged, setting
from tests.support.small import export, mlp, saved, trace
from torchcask.schema.signatures import default_of, parse_signature
from torchcask.values.arguments import decode_argument
from torchcask.version import FORMAT_VERSION

X = torch.arange(4.0)
NAMES = (f"test_drift_{number}" for number in itertools.count())
LIBRARIES = []


def define(namespace, signature, function):
    LIBRARIES.append(library := torch.library.Library(namespace, "DEF"))
    library.define(f"op{signature}")
    library.impl("op", function, "CompositeExplicitAutograd")
    return getattr(torch.ops, namespace).op.default


def drifted(old, new, function, call=lambda op, x: op(x), scripted=False, **options):
    """A file that calls an operator with the `old` signature, which has the `new` one now."""
    was, now = next(NAMES), next(NAMES)
    op = define(was, old, lambda x, *args, **kwargs: x.clone())
    module = net(lambda self, x: call(op, x))
    program = trace(module, X) if scripted else torch.export.export(module, (X,))
    if new:
        define(now, new, function)

    def edit(stored):
        stored["operators"] = [
            [n.replace(was, now), s and s.replace(was, now)] for n, s in stored["operators"]
        ]
        stored["opset_version"][now] = 1

    return now, forged(saved(program), program=edit).getvalue()


def results(data, **options):
    options["allow"] = [library.ns for library in LIBRARIES]
    found = [torchcask.load(io.BytesIO(data), **options)(X)]
    if torchcask.open(io.BytesIO(data)).manifest.programs[0].kind == "export":
        ep = torchcask.load_exported(io.BytesIO(data), **options)
        found += [
            ep.module()(X),
            ep.run_decompositions().module()(X),
            torchcask.load(io.BytesIO(saved(ep)), allow=options["allow"])(X),
        ]
    assert all(torch.equal(each, found[0]) for each in found)
    return found[0]


@pytest.mark.parametrize("scripted", [False, True])
@pytest.mark.parametrize(
    ("old", "new", "function", "call", "factor"),
    [
        (
            "(Tensor x, float a=2.)",
            "(Tensor x, float a=2., int b=3)",
            lambda x, a=2, b=3: x * a * b,
            lambda op, x: op(x),
            6,
        ),
        (
            "(Tensor x, float a=2.)",
            "(Tensor x, float a=5.)",
            lambda x, a=5: x * a,
            lambda op, x: op(x),
            2,
        ),
        (
            "(Tensor x, int[2] a=3)",
            "(Tensor x, *, SymInt[] a)",
            lambda x, *, a: x * sum(a),
            lambda op, x: op(x),
            6,
        ),
        (
            "(Tensor x, float a)",
            "(Tensor x, int b=3, float a=1.)",
            lambda x, b=3, a=1: x * a + 0 * b,
            lambda op, x: op(x, 7.0),
            7,
        ),
        ("(Tensor x, bool on=False)", "(Tensor x)", lambda x: x * 4, lambda op, x: op(x), 4),
    ],
)
def test_calls_are_refitted_where_that_keeps_their_meaning(
    old, new, function, call, factor, scripted
):
    _, data = drifted(f"{old} -> Tensor", f"{new} -> Tensor", function, call, scripted)
    assert torch.equal(results(data), X * factor)


@pytest.mark.parametrize("scripted", [False, True])
@pytest.mark.parametrize(
    ("new", "difference"),
    [
        ("(Tensor x, float b=2.) -> Tensor", "'a' is gone or renamed"),
        ("(Tensor x) -> Tensor", "'a' is gone or renamed"),
        ("(Tensor x, int b, float a=2.) -> Tensor", "new argument 'b'"),
        ("(Tensor x, int a=2) -> Tensor", "'a' was of type float"),
        ("(Tensor x, float a=2.) -> (Tensor, Tensor)", "it returned"),
        ("(Tensor(a!) x, float a=2.) -> Tensor", "writes to 'x'"),
    ],
)
def test_any_other_change_is_refused_until_there_is_an_upgrader(new, difference, scripted):
    old = "(Tensor x, float a=2.) -> Tensor"
    namespace, data = drifted(old, new, lambda *args: None, scripted=scripted)
    with pytest.raises(torchcask.VersionError, match=difference) as caught:
        results(data)
    assert f"{namespace}::op" in str(caught.value)
    assert str(caught.value).count(torch.__version__) == 2
    torchcask.register_upgrader(f"{namespace}::op", lambda x, a: x + a, schema=f"op{old}")
    assert torch.equal(results(data), X + 2)


def test_an_upgrader_by_opset_version_applies_though_the_schema_is_the_same():
    signature = "(Tensor x) -> Tensor"
    namespace, data = drifted(signature, signature, lambda x: x * 100)
    with pytest.raises(torchcask.VersionError, match="opset version 1"):
        results(data, expected_opset_version={namespace: 2})
    op = getattr(torch.ops, namespace).op
    torchcask.register_upgrader(f"{namespace}::op", lambda x: op(x) / 100, opset_version=1)
    assert torch.equal(results(data, expected_opset_version={namespace: 2}), X)
    with pytest.raises(torchcask.UsageError, match="already"):
        torchcask.register_upgrader(f"{namespace}::op", lambda x: x, opset_version=1)


@pytest.mark.parametrize("first", ["grad", "grad_output"])
def test_the_renamed_argument_of_the_distance_gradients(first):
    points = torch.randn(4, 2)
    ep = export(
        lambda self, g, p: torch.ops.aten._pdist_backward(g, p, 2.0, torch.pdist(p)),
        torch.ones(6),
        points,
    )

    def edit(stored):
        stored["operators"][-1][1] = (
            f"aten::_pdist_backward(Tensor {first}, Tensor self, float p, Tensor pdist) -> Tensor"
        )

    assert torch.equal(
        torchcask.load(forged(ep, program=edit))(torch.ones(6), points),
        ep.module()(torch.ones(6), points),
    )


def test_a_removed_operator_without_an_upgrader_is_named():
    with pytest.raises(torchcask.VersionError, match=r"aten::relu\.gone.*does not have it"):
        torchcask.load(forged(mlp(), program=setting("operators", 1, 0, to="aten::relu.gone")))


def test_a_newer_format_says_to_upgrade():
    data = bytearray(saved(mlp()))
    data[8] = FORMAT_VERSION + 1
    with pytest.raises(torchcask.VersionError, match="Upgrade torchcask"):
        torchcask.open(io.BytesIO(data))


def test_our_reading_of_every_schema_agrees_with_torchs():
    for schema in torch._C._jit_get_all_schemas():
        ours = parse_signature(str(schema))
        assert [(p.name, p.keyword_only, p.default is not None) for p in ours.parameters] == [
            (each.name, each.kwarg_only, each.has_default_value()) for each in schema.arguments
        ], schema
        assert len(ours.returns) == len(schema.returns) or ours.returns == ("...",), schema
        for parameter, each in zip(ours.parameters, schema.arguments, strict=True):
            assert ("!" in parameter.alias) == bool(
                each.alias_info and each.alias_info.is_write
            ) or "[]" in parameter.type, schema
            if (
                parameter.default is not None
                and parameter.type != "Device"
                and "j" not in parameter.default[-1]
            ):
                assert decode_argument(default_of(parameter)) == each.default_value, schema
