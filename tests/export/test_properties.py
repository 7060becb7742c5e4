"""Random graphs, arguments and views come back exactly."""

import io
import struct

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import torchcask
from tests.support.small import both, export, reloaded, saved
from tests.support.snapshots import frozen, properties

STEPS = [
    lambda a, b, n: a + b,
    lambda a, b, n: a * n,
    lambda a, b, n: torch.add(a, b, alpha=n),
    lambda a, b, n: torch.cat([a, b, a])[n : n + 4],
    lambda a, b, n: torch.where(a > b, a, n),
    lambda a, b, n: torch.stack([a, b]).max(0).values,
    lambda a, b, n: a.clone().mul_(b),
    lambda a, b, n: a.sort(descending=bool(n % 2))[0],
]
steps = st.tuples(st.sampled_from(STEPS), st.integers(1, 5), st.integers(1, 5), st.integers(0, 3))


@settings(max_examples=60)
@given(
    st.lists(steps, min_size=1, max_size=8),
    st.integers(1, 9),
    st.lists(st.integers(0, 99), min_size=1, max_size=3),
)
def test_random_graphs_with_repeated_layers(layer, repeats, results):
    def forward(self, x):
        values = [x] * 5
        for weight in self.weights:
            values.append(values[-1].tanh() * weight)
            for step, first, second, number in layer:
                values.append(step(values[-first], values[-second], number))
        return [values[-1], *(values[at % len(values)] for at in results)]

    x = torch.randn(4)
    ep = export(forward, x, weights=nn.ParameterList(torch.randn(4) for _ in range(repeats)))
    assert [frozen(module(x)) for module in both(ep)] == [frozen(ep.module()(x))] * 2


def bits(value):
    if isinstance(value, float):
        return struct.pack("d", value)
    if isinstance(value, complex):
        return bits(value.real), bits(value.imag)
    if isinstance(value, slice):
        return "slice", bits([value.start, value.stop, value.step])
    if isinstance(value, dict):
        return "dict", bits(list(value.items()))
    return type(value), list(map(bits, value)) if isinstance(value, list | tuple) else value


torch_values = [
    torch.bfloat16,
    torch.sparse_csr,
    torch.channels_last,
    torch.device("cuda:1"),
    ...,
    torch.Size([2]),
]
leaves = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.complex_numbers()
    | st.text()
    | st.sampled_from(torch_values)
)
arguments = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.lists(inner, max_size=4).map(tuple)
        | st.dictionaries(st.text() | st.integers(), inner, max_size=3)
        | st.builds(slice, inner, inner, inner)
    ),
    max_leaves=12,
)


@settings(max_examples=150)
@given(arguments, st.sampled_from(["json", "protobuf"]))
def test_random_arguments(value, encoding):
    ep = export(lambda self, x: x, torch.ones(1))
    ep.graph_module.meta["value"] = value
    back = torchcask.load_exported(io.BytesIO(saved(ep, encoding=encoding)))
    assert bits(back.graph_module.meta["value"]) == bits(value)


dims = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 7)), max_size=3)
views = st.tuples(
    st.sampled_from([torch.uint8, torch.int16, torch.int32, torch.int64]), dims, st.integers(0, 30)
)


@settings(max_examples=150)
@given(st.lists(views, min_size=1, max_size=4))
def test_random_views_keep_their_strides_and_overlaps_and_show_nothing_else(described):
    def over(block):
        return {
            f"v{at}": block.view(dtype).as_strided(
                [n for n, _ in dims], [step for _, step in dims], offset
            )
            for at, (dtype, dims, offset) in enumerate(described)
        }

    block = torch.randint(1, 256, (1024,), dtype=torch.uint8)
    ep = export(lambda self, x: x, torch.ones(1))
    ep.constants.update(over(block))
    back = reloaded(ep)
    assert frozen(back.constants) == frozen(ep.constants)
    assert properties(back) == properties(ep)
    seen = {
        int(at) * t.element_size() + byte
        for t in over(block).values()
        for at in _places(t)
        for byte in range(t.element_size())
    }
    storages = {t.untyped_storage()._cdata: t.untyped_storage() for t in back.constants.values()}
    assert sum(byte != 0 for storage in storages.values() for byte in storage.tolist()) == len(seen)


def _places(tensor):
    return (
        torch.arange(1024)
        .as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        .flatten()
    )
