import dataclasses
import gc
import io
import os

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import torchcask
from tests.cases.programs import CASES
from tests.support.processes import python
from tests.support.small import LAYOUTS, both, export, loaded, mlp, needs_cuda, reloaded, saved
from tests.support.snapshots import frozen
from torchcask.schema.arguments import ITEM_SIZES
from torchcask.tensors.streaming import stream_to


def holding(**tensors):
    ep = export(lambda self, x: x, torch.ones(1))
    ep.state_dict.update(tensors)
    return ep


def test_every_dtype_comes_back_bit_for_bit():
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    names = sorted(str(dtype).removeprefix("torch.") for dtype in dtypes)
    assert set(names) <= ITEM_SIZES.keys()
    raw = torch.randint(0, 256, (48,), dtype=torch.uint8)
    tensors = {
        f"of_{n}": raw.clone().view(getattr(torch, n)) for n in names if not n.startswith("q")
    }
    for name, tensor in loaded(holding(**tensors)).state_dict().items():
        assert tensor.dtype == tensors[name].dtype
        assert bytes(tensor.untyped_storage()) == bytes(raw.untyped_storage())


@pytest.mark.parametrize(
    "make",
    [
        lambda dense: dense.to_sparse(),
        lambda dense: torch.sparse_coo_tensor([[1, 0, 1]], dense[:3], (2, 4)),
        lambda dense: dense.to_sparse_csr(),
        lambda dense: dense.to_sparse_csc(),
        lambda dense: dense.to_sparse_bsr((2, 2)),
        lambda dense: dense.to_sparse_bsc((2, 2)),
        lambda dense: torch.zeros(3, 3).to_sparse(),
    ],
)
def test_sparse_layouts(make):
    tensor = make(torch.randn(4, 4).relu())
    assert frozen(loaded(holding(t=tensor)).t) == frozen(tensor)


def test_quantized_tensors():
    dense = torch.randn(2, 3)
    tensors = {
        "whole": torch.quantize_per_tensor(dense, 0.1, 3, torch.quint8),
        "channels": torch.quantize_per_channel(
            dense, torch.rand(2) + 0.1, torch.tensor([1, 2]), 0, torch.qint8
        ),
    }
    for name, tensor in loaded(holding(**tensors)).state_dict().items():
        assert tensor.dtype == tensors[name].dtype
        assert torch.equal(tensor.dequantize(), tensors[name].dequantize())


def test_meta_weights_have_no_bytes_and_can_be_filled_later():
    with torch.device("meta"):
        ep = export(
            lambda self, x: self.layer(x) + torch.ones(1, device=x.device),
            torch.ones(1000),
            layer=nn.Linear(1000, 1000),
        )
    assert len(saved(ep)) < 10_000
    module, real = loaded(ep), nn.Linear(1000, 1000)
    assert module.layer.weight.is_meta
    module.load_state_dict({f"layer.{k}": v for k, v in real.state_dict().items()}, assign=True)
    assert torch.equal(module(torch.ones(1000)), real(torch.ones(1000)) + 1)


def test_memory_that_two_storages_share_stays_shared():
    array = np.arange(8, dtype=np.float32)
    module = loaded(holding(a=torch.from_numpy(array[:6]), b=torch.from_numpy(array[4:])))
    module.a[5] = -1
    assert module.b.tolist() == [4, -1, 6, 7]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mmap", [False, True])
def test_weights_come_back_aligned(path, layout, mmap):
    torchcask.save(
        holding(a=torch.randn(9)[1:], b=torch.ones(3, dtype=torch.uint8), c=torch.randn(7)),
        path,
        layout=layout,
    )
    assert [t.data_ptr() % 64 for t in torchcask.load(path, mmap=mmap).buffers()] == [0] * 3


class Opaque(torch.Tensor):
    pass


def shrunk(size):
    tensor = torch.ones(8)
    tensor.untyped_storage().resize_(size)
    return tensor


@pytest.mark.parametrize(
    "make",
    [
        lambda: shrunk(0),
        lambda: shrunk(8),
        lambda: torch.ones(2).as_subclass(Opaque),
        lambda: torch._subclasses.FakeTensorMode().from_tensor(torch.ones(2)),
        lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
        lambda: torch.sparse_coo_tensor([[5]], [1.0], (2,), check_invariants=False),
    ],
)
def test_what_cannot_be_stored_exactly_is_refused_by_name(make):
    with pytest.raises(torchcask.UnsupportedError, match="weight 'odd'"):
        saved(holding(odd=make()))


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.part.as_strided([4], [1], 0),
        lambda self, x: self.part.as_strided([2], [1], 4),
        lambda self, x: self.part.as_strided([6], [1]),
        lambda self, x: self.part.view(2, 2).t().as_strided([6], [1]),
    ],
)
def test_a_graph_that_reaches_dropped_bytes_is_refused(forward):
    ep = export(forward, torch.ones(1), part=nn.Buffer(torch.arange(12.0)[4:8]))
    with pytest.raises(torchcask.UnsupportedError, match=r"as_strided.*'part'"):
        saved(ep)


def test_a_graph_that_addresses_only_kept_bytes_is_stored():
    block = torch.arange(12.0)
    programs = [
        export(
            lambda self, x: self.part.as_strided([2], [2]) + x.as_strided([1], [1]),
            torch.ones(1),
            part=nn.Buffer(block[4:8]),
        ),
        export(
            lambda self, x: self.part.as_strided([4], [1], 0),
            torch.ones(1),
            part=nn.Buffer(block[4:8]),
            whole=nn.Buffer(block),
        ),
    ]
    for ep in programs:
        for module in both(ep):
            assert torch.equal(module(torch.ones(1)), ep.module()(torch.ones(1)))


def test_a_missing_subclass_is_named_and_not_imported(path):
    torchcask.save(CASES["tensor_subclass_weight"]()[0], path)
    code = """
        import torchcask
        try:
            torchcask.load(sys.argv[1])
        except torchcask.UnknownClassError as error:
            print(error)
    """
    assert "weight 'w': it needs the class 'Scaled'" in python(code, path)


@pytest.mark.tools
@pytest.mark.parametrize(
    ("config", "allow"),
    [("Int8WeightOnlyConfig", []), ("Int8DynamicActivationInt8WeightConfig", ["torchao"])],
)
def test_a_torchao_model(path, config, allow):
    from torchao import quantization

    model, x = (
        nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32)).eval(),
        torch.randn(32, 64),
    )
    quantization.quantize_(model, getattr(quantization, config)())
    ep = torch.export.export(model, (x,))
    torchcask.save(ep, path)
    torch.save((x, ep.module()(x)), path.with_suffix(".io"))
    assert saved(reloaded(ep, allow=allow)) == path.read_bytes()
    code = """
        import torch, torchao.quantization, torchcask
        x, want = torch.load(sys.argv[2])
        file, allow = sys.argv[1], sys.argv[3:]
        exported = torchcask.load_exported(file, allow=allow)
        for module in torchcask.load(file, allow=allow), exported.module():
            print(torch.equal(module(x), want), type(module.get_parameter("0.weight")).__name__)
    """
    expected = ["True", type(model[0].weight).__name__] * 2
    assert python(code, path, path.with_suffix(".io"), *allow).split() == expected


class Counting(io.BytesIO):
    count = 0

    def read(self, size=-1):
        self.count += size
        return super().read(size)


BIG = torch.arange(2**21, dtype=torch.int32).view(16, 2**17)


def test_a_slice_reads_and_checks_only_its_own_chunks():
    data = bytearray(saved(holding(big=BIG)))
    data[64 + BIG[:15].nbytes] ^= 1
    file = Counting(data)
    tensor = torchcask.open(file).tensors["big"]
    assert torch.equal(tensor[2:4], BIG[2:4])
    assert torch.equal(tensor[:15:7, :9], BIG[:15:7, :9])
    assert file.count < BIG.nbytes * 0.25
    for read in (tensor.read, lambda: tensor[-1, 0]):
        with pytest.raises(torchcask.DamagedError, match="weight 'big'"):
            read()


CUBE = torch.randn(40, 70, 90).permute(1, 0, 2)[1:, ::2]
index = st.integers(-19, 19) | st.builds(
    slice,
    st.none() | st.integers(-99, 99),
    st.none() | st.integers(-99, 99),
    st.none() | st.integers(1, 50),
)


@pytest.mark.parametrize("layout", ["cask", "zip-deflated"])
def test_random_slices(layout):
    tensor = torchcask.open(io.BytesIO(saved(holding(cube=CUBE), layout=layout))).tensors["cube"]

    @settings(max_examples=80)
    @given(st.lists(index, max_size=3), st.sampled_from([(), (...,), (None,)]))
    def check(items, lead):
        assert torch.equal(tensor[(*lead, *items)], CUBE[(*lead, *items)])

    check()
    for wrong in (69, (0, 0, 0, 0), slice(None, None, -1), "a", [0], True):
        with pytest.raises(torchcask.UsageError):
            tensor[wrong]


@pytest.mark.parametrize("layout", ["cask", "zip-deflated"])
def test_streaming_to_a_device_fills_it_block_by_block(layout):
    big = torch.randint(0, 4, (20 << 20,), dtype=torch.uint8)
    archive = torchcask.open(io.BytesIO(saved(holding(big=big), layout=layout)))
    stream_to(archive.storages, {0: torch.empty_like(big, device="meta")})
    stream_to(archive.storages, {0: (target := torch.empty_like(big))})
    assert torch.equal(target, big)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_streaming_gathers_small_storages_and_cuts_large_ones(layout, device, path):
    sizes = [3, 0, (9 << 20) + 1, 5, 2 << 20, *[70_001] * 40, 8 << 20, 1]
    tensors = [torch.randint(0, 4, (size,), dtype=torch.uint8) for size in sizes]
    ep = holding(**{f"t{index}": tensor for index, tensor in enumerate(tensors)})
    torchcask.save(ep, path, layout=layout)
    targets = [torch.full_like(tensor, 9, device=device) for tensor in tensors]
    with torchcask.open(path) as archive:
        stream_to(archive.storages, dict(enumerate(targets)))
    for target, tensor in zip(targets, tensors, strict=True):
        assert torch.equal(target.cpu(), tensor)


@needs_cuda
@pytest.mark.parametrize("load", [torchcask.load, torchcask.load_exported, torchcask.load_state])
def test_a_damaged_file_is_refused_and_leaves_nothing_on_the_gpu(load):
    data = bytearray(saved(holding(big=torch.ones(8 << 20))))
    data[len(data) // 2] ^= 1
    gc.collect()
    before = torch.cuda.memory_allocated()
    with pytest.raises(torchcask.DamagedError, match="'big'"):
        load(io.BytesIO(data), device="cuda")
    assert torch.cuda.memory_allocated() == before


def test_metadata_is_json_or_refused(path):
    metadata = {
        "name": "größe",
        "steps": 10**20,
        "lr": 1e-3,
        "one": 1.0,
        "tags": ["a", None, True],
        "a/b": {"%2F": []},
    }
    for encoding in ("json", "protobuf"):
        torchcask.save(mlp(), path, metadata=metadata, encoding=encoding)
        assert repr(torchcask.open(path).metadata) == repr(metadata)
    for wrong in (float("nan"), b"", {1: 2}, torch.ones(1), dataclasses, os.environb):
        with pytest.raises(torchcask.UnsupportedError, match=r"metadata\['key'\]"):
            saved(mlp(), metadata={"key": wrong})


def test_a_buffer_that_the_graph_resizes():
    from torch.ao import quantization as q

    observer = q.FusedMovingAvgObsFakeQuantize(
        q.MovingAveragePerChannelMinMaxObserver, qscheme=torch.per_channel_affine
    )
    x = torch.randn(3, 4)
    grower = export(lambda self, x: x + self.b.resize_(4).fill_(2), x, b=nn.Buffer(torch.zeros(1)))
    for ep in (torch.export.export(observer, (x,)), grower):
        modules = both(ep)
        want = ep.module()(x)
        assert all(torch.equal(module(x), want) for module in modules)


def test_a_parameter_subclass_is_stored_unless_it_overrides_something():
    class Tagged(torch.nn.Parameter):
        shard = 3

        def describe(self):
            return "tagged"

    class Packed(torch.nn.Parameter):
        def to(self, *args, **kwargs):
            return self

    ep = mlp()
    weight = ep.state_dict["0.weight"].data
    ep.state_dict["0.weight"] = Tagged(weight)
    assert saved(ep) == saved(mlp())
    ep.state_dict["0.weight"] = Packed(weight)
    with pytest.raises(torchcask.UnsupportedError, match="Packed"):
        saved(ep)


def test_storages_are_merged_by_address_only_where_it_is_one(monkeypatch):
    array = torch.arange(8.0).numpy()
    ep = holding(low=torch.from_numpy(array[:6]), high=torch.from_numpy(array[2:]))
    assert len(torchcask.open(io.BytesIO(saved(ep))).manifest.storages) == 1
    monkeypatch.setattr("torchcask.tensors.regions._ADDRESSED", ())  # as on MPS
    archive = torchcask.open(io.BytesIO(saved(ep)))
    assert len(archive.manifest.storages) == 2
    assert archive.tensors["high"].read().tolist() == [2, 3, 4, 5, 6, 7]


@needs_cuda
def test_copies_to_a_gpu_wait_for_the_callers_stream():
    big = torch.randint(0, 255, (64 << 20,), dtype=torch.uint8)
    data = saved(holding(big=big))
    with torch.cuda.stream(torch.cuda.Stream()):
        earlier = torch.empty_like(big, device="cuda")
        torch.cuda._sleep(2 * 10**9)
        earlier.zero_()
        del earlier  # so the load is given its memory, which the stream has yet to zero
        module = torchcask.load(io.BytesIO(data), device="cuda")
    torch.cuda.synchronize()
    assert torch.equal(module.big.cpu(), big)
