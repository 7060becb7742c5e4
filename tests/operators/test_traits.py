"""The facts about operators, checked against the operators that this torch registers."""

import contextlib
import importlib

import pytest
import torch

from torchcask.operators import traits
from torchcask.operators.aten_upgraders import BY_SCHEMA
from torchcask.operators.naming import _REGISTERED_BY, decode_operator
from torchcask.operators.policy import TORCH_NAMESPACES
from torchcask.operators.traits import Layer
from torchcask.schema.program import Operator

NAME_SETS = {
    name: value
    for name, value in vars(traits).items()
    if isinstance(value, frozenset) and value is not traits.STORAGE_ADDRESSING
}
# The oldest torch that we support does not have these.
RECENT = {
    "aten::shallow_copy_data_",
    "torch::_jvp_decrement_nesting",
    "torch::_jvp_increment_nesting",
}


@pytest.fixture(scope="module")
def registered():
    """Every operator in torch's own namespaces, by name."""
    for module in _REGISTERED_BY.values():
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    operators = {}
    for schema in torch._C._jit_get_all_schemas():
        name = f"{schema.name}.{schema.overload_name}".removesuffix(".")
        operator = Operator(name, str(schema))
        if operator.namespace in TORCH_NAMESPACES - {"torchcask"}:
            operators[name] = operator
    return operators


def base(operator):
    return operator.name.partition(".")[0]


def named_like(registered, *parts):
    return [each for each in registered.values() if any(part in each.name for part in parts)]


def lacking(trait, operators):
    """The names, without their overloads, of those operators that do not have the trait."""
    assert operators
    return {base(each) for each in operators if not trait(each)}


def tagged(registered, tag):
    resolved = ((each, decode_operator(each.name)) for each in registered.values())
    return [each for each, found in resolved if found and tag in getattr(found.op, "tags", ())]


def writes(operator):
    return any(map(traits.is_written, traits.parameters_of(operator)))


def layer_kind(operator):
    return traits.layer_kind(operator.name, [each.name for each in traits.parameters_of(operator)])


@pytest.mark.parametrize("names", NAME_SETS)
def test_every_name_in_a_set_is_an_operator(names, registered):
    known = registered.keys() | set(map(base, registered.values()))
    missing = {name for name in NAME_SETS[names] - known if not decode_operator(name)}
    assert missing <= (RECENT if torch.__version__ < "2.16" else set())


def test_every_name_that_addresses_storage_is_an_operator(registered):
    known = {base(each).partition("::")[2] for each in registered.values()}
    assert traits.STORAGE_ADDRESSING - known == set()


def test_whatever_has_an_out_argument_may_resize(registered):
    def has_out_argument(operator):
        return any(each.is_out for each in torch._C.parse_schema(operator.schema).arguments)

    aten = [each for each in registered.values() if each.namespace == "aten" and writes(each)]
    assert lacking(traits.may_resize, list(filter(has_out_argument, aten))) == set()


def test_whatever_is_named_like_a_resize_may_resize(registered):
    suspects = named_like(registered, "resize", "fused_moving_avg")
    # These are the functional forms, which resize a copy.
    assert lacking(traits.may_resize, suspects) == {
        "aten::_fused_moving_avg_obs_fq_helper_functional", "aten::_resize_output", "aten::resize",
        "aten::resize_as", "aten::resize_as_sparse", "aten::sparse_resize",
        "aten::sparse_resize_and_clear",
    }  # fmt: skip


def test_whatever_is_named_like_an_out_overload_may_resize(registered):
    suspects = [each for each in registered.values() if each.name.endswith((".out", "_out"))]
    # This one is named for returning several outputs.
    assert lacking(traits.may_resize, suspects) == {"onnx_symbolic::_symbolic_multi_out"}


@pytest.mark.parametrize(
    ("name", "resizes"),
    [
        ("aten::topk.values", True),
        ("aten::max.dim_max", True),
        ("aten::resize_", True),
        ("aten::_copy_from_and_resize", True),
        ("quantized::add.out", True),
        ("aten::resize", False),
        ("aten::add_.Tensor", False),
        ("aten::copy_", False),
        ("aten::linear", False),
    ],
)
def test_resizing_is_told_from_other_writes(name, resizes, registered):
    assert traits.may_resize(registered[name]) is resizes


def test_a_custom_operator_may_resize_only_what_it_writes():
    assert traits.may_resize(Operator("mylib::grow", "mylib::grow(Tensor(a!) x) -> ()"))
    assert not traits.may_resize(Operator("mylib::resize", "mylib::resize(Tensor x) -> Tensor"))
    assert not traits.may_resize(Operator("python::getitem"))


def test_whatever_is_named_like_it_addresses_storage(registered):
    suspects = named_like(registered, "as_strided", "_reshape_alias", "::resize", "storage_offset")
    # This one returns the offsets of a nested tensor's components, and reads no storage.
    assert lacking(traits.addresses_storage, suspects) == {"aten::_nested_tensor_storage_offsets"}


def test_a_custom_operator_that_takes_a_storage_offset_addresses_storage():
    schema = "mylib::window(Tensor x, int storage_offset) -> Tensor"
    assert traits.addresses_storage(Operator("mylib::window", schema))
    assert not traits.addresses_storage(
        Operator("mylib::scale", "mylib::scale(Tensor x) -> Tensor")
    )


def test_whatever_torch_tags_as_maybe_aliasing_may_return_a_view(registered):
    suspects = tagged(registered, torch.Tag.maybe_aliasing_or_mutating)
    # These have the tag because they write to their running statistics.
    mutating = {"aten::_batch_norm_impl_index", "aten::batch_norm", "aten::instance_norm"}
    assert lacking(traits.may_return_undeclared_view, suspects) <= mutating


def test_every_sparse_constructor_is_known(registered):
    suspects = [
        each
        for each in named_like(registered, "aten::_sparse_", "aten::sparse_")
        if "_tensor" in each.name
    ]
    assert lacking(traits.constructs_sparse_tensor, suspects) == set()


def test_whatever_torch_tags_as_seeded_is_random(registered):
    def is_random(operator):
        return traits.is_random(operator, decode_operator(operator.name).op)

    assert lacking(is_random, tagged(registered, torch.Tag.nondeterministic_seeded)) == set()
    assert not is_random(registered["aten::linear"])


def test_a_random_prim_is_random_without_its_tags():
    assert traits.is_random(Operator("prims::uniform"), op=None)


def test_every_bernoulli_is_known(registered):
    assert lacking(traits.is_bernoulli, named_like(registered, "bernoulli")) == set()


def test_every_forward_pass_of_a_layer_is_known(registered):
    suspects = [
        each
        for each in registered.values()
        if each.namespace == "aten"
        and any(part in each.schema for part in ("dropout", "running_mean", "rrelu"))
    ]
    assert suspects
    for operator in suspects:
        if base(operator) == "aten::_cudnn_attention_forward_no_dropout_inplace":
            assert layer_kind(operator) is None  # It takes no rate.
            continue
        is_forward = layer_kind(operator) not in (None, Layer.BACKWARD)
        assert is_forward == ("backward" not in operator.name), operator.name


def test_every_frozen_normalization_is_known(registered):
    suspects = named_like(registered, "no_training", "no_update")
    assert set(map(layer_kind, suspects)) == {Layer.FROZEN_NORMALIZATION}


def test_a_dropout_has_its_rate_in_p(registered):
    dropouts = [each for each in registered.values() if layer_kind(each) is Layer.DROPOUT]
    assert dropouts
    for operator in dropouts:
        assert "p" in [each.name for each in traits.parameters_of(operator)], operator.name


def test_every_bit_cast_is_known(registered):
    suspects = named_like(registered, "::view.dtype", "::view_copy.dtype")
    assert lacking(traits.reinterprets_bits, suspects) == set()
    assert not traits.reinterprets_bits(registered["aten::view"])


def test_every_size_operator_is_known(registered):
    assert lacking(traits.computes_size, named_like(registered, "::sym_")) == set()
    assert not traits.computes_size(Operator("torch::sym_float"))


@pytest.mark.parametrize("schema", BY_SCHEMA, ids=lambda schema: schema.partition("(")[0])
def test_a_built_in_upgrader_has_its_schema_as_torch_prints_it(schema):
    assert str(torch._C.parse_schema(schema)) == schema
