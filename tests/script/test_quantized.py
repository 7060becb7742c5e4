"""torch's quantized layers, from its files and in forged ones. Their round trips are elsewhere."""

import io

import pytest
import torch

import torchcask
from tests.cases.quantized_scripts import CASES
from tests.support.forging import edited, forged, renamed
from tests.support.small import converted, jit_of, loaded
from tests.support.snapshots import script_behaviour
from torchcask import ForbiddenError, InvalidError, UnsupportedError

BOTH_WAYS = pytest.mark.parametrize("jit", [True, False])


# torch cannot read its own file of an embedding of 4 bits, so that can only be saved directly.
@BOTH_WAYS
@pytest.mark.parametrize("name", sorted(CASES.keys() - {"quantized_to_4_bits"}))
def test_a_quantized_file_converts_without_trust(name, jit):
    original, calls = CASES[name]()
    module = torchcask.load(io.BytesIO(converted(jit_of(original))), jit=jit)
    assert script_behaviour(module, calls) == script_behaviour(original, calls)


def test_torch_can_save_the_loaded_module_again():
    original, calls = CASES["quantized_convolutions"]()
    again = torch.jit._serialization.load(io.BytesIO(jit_of(loaded(original))))
    assert script_behaviour(again, calls) == script_behaviour(original, calls)


@BOTH_WAYS
def test_the_layers_own_methods_work(jit):
    original, _ = CASES["quantized_convolutions"]()
    ours, theirs = (
        getattr(each, "1")._weight_bias() for each in (loaded(original, jit=jit), original)
    )
    assert torch.equal(ours[0], theirs[0])
    assert torch.equal(ours[1], theirs[1])


SETTING = b"self.in_channels = (state)[0]"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (SETTING, b'_x = torch.from_file("a")'),
        (SETTING, b"_x = (self).forward((state)[10], )"),
        (SETTING, b"_x = (self).set_weight_bias((state)[10], None); " * 40 + b"pass"),
        (SETTING, b"for _i in range(9):\n      pass"),
        (SETTING, b"ops = self"),
        (SETTING, b"_x = annotate(List[__torch__.Other], [])"),
        (SETTING, b"pass # \r    pass"),
        (SETTING, b'_x = """ " """; torch.from_file(_x); _x = """ " """'),
        (b"ops.quantized.conv2d_prepack(", b"ops.aten.from_file("),
        (b"  def _weight_bias(", b"  def __getitem__("),
        (b"  in_channels : int", b"  set_weight_bias : int"),
        (b"  in_channels : int", b"  in_channels : __torch__.Other"),
    ],
)
def test_a_setstate_that_does_more_than_pack_needs_trust(old, new):
    data = jit_of(CASES["quantized_convolutions"]()[0])
    changed = edited(data, ".py", lambda code: code.replace(old, new))
    with pytest.raises(ForbiddenError, match=r"__setstate__.*--trust"):
        converted(changed)


def packed_values(name, position, value):
    def edit(program):
        rows = [at for at, each in enumerate(program["types"]) if name in each.get("name", "")]
        next(values for row, values in program["objects"] if row in rows)[position] = value

    return edit


@BOTH_WAYS
@pytest.mark.parametrize(
    ("case", "edit"),
    [
        ("quantized_trace", packed_values("Conv2dPacked", 6, 0)),  # groups
        ("quantized_trace", packed_values("Conv2dPacked", 2, ["list", [0, 1]])),  # stride
        ("quantized_trace", packed_values("Conv2dPacked", 3, ["list", [1]])),  # padding
        ("quantized_trace", packed_values("Conv2dPacked", 0, None)),
        ("quantized_trace", packed_values("LinearPackedParamsBase", 0, "tensor:0")),
        ("quantized_embeddings", packed_values("EmbeddingPackedParamsBase", 3, 2)),  # bits
    ],
)
def test_impossible_packed_weights_are_refused(case, edit, jit):
    with pytest.raises(InvalidError, match="impossible"):
        torchcask.load(forged(CASES[case]()[0], program=edit), jit=jit)


def test_no_other_native_class_or_method_can_be_named():
    original, _ = CASES["quantized_convolutions"]()
    name = "__torch__.torch.classes.quantized.Conv2dPackedParamsBase"
    with pytest.raises(InvalidError, match="native class"):
        torchcask.load(renamed(original, name, "__torch__.torch.classes.c10d.Work"))
    with pytest.raises(InvalidError, match="CallMethod"):
        torchcask.load(renamed(original, "unpack", "__setstate__"))


@BOTH_WAYS
def test_packed_weights_stay_on_the_cpu(jit):
    with pytest.raises(UnsupportedError, match="only on the CPU"):
        loaded(CASES["quantized_embeddings"]()[0], device="meta", jit=jit)
