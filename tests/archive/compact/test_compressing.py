"""`compress=True`, and every way of reading its file."""

import copy
import io
import pickle
import threading
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import torchcask
from tests.support.compact import MIB, Counting, size_of, weights
from tests.support.forging import records_of, with_extension
from tests.support.processes import python
from tests.support.servers import Files
from tests.support.sharded import grid, save_split
from tests.support.small import (
    converted,
    differences_between,
    mlp,
    needs_cuda,
    saved,
    saved_state,
    script,
)
from tests.support.states import exactly, plain_values
from torchcask import limits
from torchcask.schema.arguments import ITEM_SIZES

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
DTYPES = [name for name in ITEM_SIZES if hasattr(torch, name) and not name.startswith("q")]


@pytest.mark.parametrize("layout", ["cask", "zip", "zip-deflated", "directory"])
def test_state_comes_back_in_every_layout(layout, path):
    state = {"model": weights(), "values": plain_values(), "meta": torch.ones(999, device="meta")}
    torchcask.save_state(state, path, compress=True, layout=layout, files={"a": "b"})
    assert exactly(torchcask.load_state(path)) == exactly(state)
    with torchcask.open(path) as archive:
        archive.verify()
        assert dict(archive.files) == {"a": b"b"}


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_comes_back(dtype):
    data = torch.randint(0, 2, (80_000,), dtype=torch.uint8)
    file = saved_state(data.view(getattr(torch, dtype)), compress=True)
    found = torchcask.load_state(io.BytesIO(file))
    assert found.dtype == getattr(torch, dtype)
    assert torch.equal(found.view(torch.uint8), data)
    assert len(file) < 0.5 * len(data)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_is_sliced(dtype, compress):
    data = torch.randint(0, 2, (100, 800), dtype=torch.uint8)
    file = saved_state({"w": data.view(getattr(torch, dtype))}, compress=compress)
    found = torchcask.open(io.BytesIO(file)).tensors["w"][3:9:2]
    assert found.dtype == getattr(torch, dtype)
    assert torch.equal(found.view(torch.uint8), data[3:9:2])


def test_views_of_several_dtypes_and_an_odd_size_still_share():
    data = torch.randint(0, 3, (3 * MIB + 1,), dtype=torch.uint8)
    state = [data[:4000].view(torch.float32), data, torch.eye(99).to_sparse()]
    found = torchcask.load_state(io.BytesIO(saved_state(state, compress=True)))
    assert exactly(found) == exactly(state)
    assert found[0].data_ptr() == found[1].data_ptr()


@pytest.mark.parametrize(("dtype", "most"), [(torch.bfloat16, 0.67), (torch.float32, 0.835)])
def test_weights_shrink_to_their_entropy(dtype, most):
    weight = (torch.randn(2000, 1000) * 0.02).to(dtype)
    assert len(saved_state(weight, compress=True)) < most * weight.nbytes


def test_what_does_not_shrink_is_stored_as_it_is(path):
    noise = {"a": torch.randint(0, 256, (3 * MIB,), dtype=torch.uint8).view(torch.float32)}
    assert saved_state(noise, compress=True) == saved_state(noise)
    mixed = records_of(saved_state(noise | {"b": torch.zeros(MIB)}, compress=True))
    assert mixed["storages/0"] == noise["a"].numpy().tobytes()


def test_the_same_state_gives_the_same_bytes():
    assert saved_state(weights(), compress=True) == saved_state(weights(), compress=True)


@pytest.mark.slow
def test_zeros_shrink_only_as_far_as_a_load_allows():
    zeros = torch.zeros(3 * limits.INFLATION_ALLOWANCE, dtype=torch.uint8)
    file = saved_state(zeros, compress=True)
    assert len(file) < len(zeros) / 100
    assert torch.equal(torchcask.load_state(io.BytesIO(file)), zeros)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 3000), nn.ReLU(), nn.Linear(3000, 2)).eval()


@pytest.mark.parametrize("kind", ["model", "exported", "script", "script without the JIT"])
def test_every_kind_of_program_comes_back_and_is_saved_again(kind):
    x = torch.randn(3, 4)
    program = {"model": network(), "exported": mlp(3000)}.get(kind) or script(network())
    options = {"example": x} if kind == "model" else {}
    plain = saved(program, **options)
    small = saved(program, compress=True, **options)
    assert len(small) < 0.9 * len(plain)
    assert differences_between(plain, small) == []
    module = torchcask.load(io.BytesIO(small), jit="without" not in kind)
    assert torch.equal(module(x), network()(x))
    assert differences_between(plain, saved(module)) == []
    halved = torchcask.load(io.BytesIO(small), dtype=torch.bfloat16, device="cpu")
    assert torch.equal(halved(x.bfloat16()), network().bfloat16()(x.bfloat16()))


def test_a_loaded_model_is_copied_and_pickled():
    x = torch.randn(3, 4)
    module = torchcask.load(io.BytesIO(saved(network(), example=x, compress=True)))
    for clone in copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        assert torch.equal(clone(x), network()(x))


@needs_cuda
def test_to_and_from_a_gpu():
    state = {name: each.cuda() for name, each in weights().items()}
    found = torchcask.load_state(io.BytesIO(saved_state(state, compress=True)))
    assert all(torch.equal(found[name], state[name]) for name in state)


def test_memory_that_torch_allocates_is_filled_block_by_block():
    from torchcask.tensors.loading import Placement, load_tensors

    state = weights()
    with torchcask.open(io.BytesIO(saved_state(state, compress=True))) as archive:
        found = load_tensors(archive, range(len(state)), Placement("cpu", resizable=True))
    assert exactly(list(found.values())) == exactly(list(state.values()))


def test_mapping_says_that_it_had_no_effect(path):
    torchcask.save_state(weights(), path, compress=True)
    with pytest.warns(torchcask.CaskWarning, match="read, not mapped"):
        assert exactly(torchcask.load_state(path, mmap=True)) == exactly(weights())


LARGE = weights()["large"]
LARGE_FILE = saved_state({"large": LARGE}, compress=True)
BOUND = st.none() | st.integers(-1400, 1400)
SLICES = st.builds(slice, BOUND, BOUND, st.sampled_from([1, 2, 70, 600]))


@settings(max_examples=60)
@given(SLICES, SLICES)
def test_any_slice_is_the_tensors(rows, columns):
    with torchcask.open(io.BytesIO(LARGE_FILE)) as archive:
        assert torch.equal(archive.tensors["large"][rows, columns], LARGE[rows, columns])


def test_slices_and_keys_read_only_their_blocks():
    state = {"model": weights(rows=6000), "step": torch.zeros(2000)}
    data = saved_state(state, compress=True)
    with torchcask.open(file := Counting(data)) as archive:
        assert torch.equal(
            archive.tensors["model.large"][700:800], state["model"]["large"][700:800]
        )
    assert file.count < 2 * MIB
    torchcask.load_state(file := Counting(data), keys=["step"])
    assert file.count < 10_000


@pytest.mark.tools
@pytest.mark.parametrize("layout", ["cask", "zip"])
def test_a_remote_load_fetches_each_byte_once_in_few_requests(layout):
    state = weights(rows=6000) | {str(number): torch.randn(2000) for number in range(200)}
    data = saved_state(state, compress=True, layout=layout)
    with Files(lambda _: data) as server:
        assert exactly(torchcask.load_state(server.url)) == exactly(state)
    assert sum(size for _, size in server.log) < len(data) + MIB
    assert len(server.log) < 20


def test_it_loads_after_being_zipped_again_with_deflate():
    with (
        zipfile.ZipFile(io.BytesIO(saved_state(weights(), compress=True, layout="zip"))) as old,
        zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert exactly(torchcask.load_state(io.BytesIO(file.getvalue()))) == exactly(weights())


def test_ranks_write_compressed_shards_and_read_any_part(tmp_path):
    state = weights()
    boxes = {"large": grid((1300, 1024), [700], [100]), "half": grid((600, 512), [1])}
    save_split(state, boxes, tmp_path, compress=True)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 0.85 * size_of(state)
    assert exactly(torchcask.load_state(tmp_path)) == exactly(state)
    torchcask.open(tmp_path).verify()
    target = {name: torch.empty_like(each) for name, each in state.items()}
    dcp.load(target, storage_reader=torchcask.distributed.Reader(tmp_path))
    assert exactly(target) == exactly(state)


def test_a_background_save_compresses_its_snapshot(path):
    state = weights()
    future = torchcask.save_state(state, path, compress=True, background=True)
    state["large"].zero_()
    future.result()
    assert path.read_bytes() == saved_state(weights(), compress=True)


def test_convert_compresses_and_undoes_it_with_all_else_unchanged():
    plain = converted(with_extension(saved(mlp(3000), files={"a": "b"}, metadata={"c": 1})))
    small = converted(plain, compress=True)
    assert len(small) < 0.9 * len(plain)
    assert converted(small) == plain
    assert converted(small, layout="protobuf") == converted(plain, layout="protobuf")
    converted(saved(mlp(3000)), compress=True, check=True)


@pytest.mark.parametrize("layout", ["torch", "safetensors"])
def test_it_goes_out_to_another_format(layout):
    plain = converted(saved_state(weights()), layout=layout)
    assert converted(saved_state(weights(), compress=True), layout=layout) == plain
    assert len(converted(plain, compress=True)) < 0.85 * len(plain)
    with pytest.raises(torchcask.UsageError, match="never compressed"):
        converted(plain, layout=layout, compress=True)


def test_protobuf_refuses_and_names_a_layout_that_works(path):
    with pytest.raises(torchcask.UnsupportedError, match="Use the layout 'cask'"):
        torchcask.save(mlp(), path, compress=True, encoding="protobuf")
    assert not path.exists()


def test_a_failing_destination_stops_the_threads():
    class Full(io.BytesIO):
        def write(self, data):
            if self.tell() > MIB:
                raise OSError(28, "No space left on device")
            return super().write(data)

    before = threading.active_count()
    with pytest.raises(torchcask.AccessError, match="No space"):
        torchcask.save_state(weights(rows=9000), Full(), compress=True)
    assert threading.active_count() <= before


def test_a_plain_file_needs_no_zstd(path):
    code = "import torchcask; torchcask.save_state(torchcask.load_state(sys.argv[1]), sys.argv[1])"
    torchcask.save_state(weights(), path)
    python(code, path, barred=["zstandard"])
    assert exactly(torchcask.load_state(path)) == exactly(weights())


def test_open_files_share_their_scratch_memory_until_the_last_has_gone(path):
    torchcask.save_state(weights(), path, compress=True)
    code = """
import gc, torchcask
from torchcask.archive.compact.workspaces import Workspace
def count():
    gc.collect()
    return sum(type(each) is Workspace for each in gc.get_objects())
archives = [torchcask.open(sys.argv[1]) for _ in range(20)]
assert all(each.tensors["half"][:].shape == (600, 512) for each in archives)
assert count() == 1
del archives
assert count() == 0
"""
    python(code, path)
