import subprocess

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import torchcask
from tests.support.processes import python_command
from tests.support.small import mlp

RANK = """
    import io, os, torch, torchcask
    import torch.distributed as dist, torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, empty
    from torch.distributed.device_mesh import init_device_mesh

    class Counting(io.FileIO):
        count = 0
        def read(self, size):
            self.count += size
            return super().read(size)

    path, rank = sys.argv[1], int(sys.argv[2])
    dist.init_process_group("gloo", f"file://{path}.store", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    shapes = {name: tensor.shape for name, tensor in torchcask.open(path).tensors.items()}
    state = {k: empty(size, device_mesh=mesh, placements=[Shard(0)]) for k, size in shapes.items()}
    dcp.load(state, storage_reader=torchcask.distributed.Reader(file := Counting(path)))
    x = torch.ones(3, 1000)
    y = distribute_tensor(x, mesh, [Replicate()])
    for layer in "01":
        y = y @ state[f"{layer}.weight"].T + state[f"{layer}.bias"]
        y = y.redistribute(placements=[Replicate()])
    torch.testing.assert_close(y.to_local(), torchcask.load(path)(x))
    print(file.count, flush=True)
    dist.destroy_process_group()
    os._exit(0)  # In Python's shutdown, gloo's threads can abort the process.
"""


def test_two_ranks_read_their_own_rows_and_compute_what_one_does(path, monkeypatch):
    torchcask.save(
        torch.export.export(
            nn.Sequential(nn.Linear(1000, 2001), nn.Linear(2001, 1500)), (torch.ones(3, 1000),)
        ),
        path,
    )
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ranks = [
        subprocess.Popen(python_command(RANK, path, rank), stdout=subprocess.PIPE)
        for rank in range(2)
    ]
    counts = [int(rank.communicate(timeout=300)[0].split()[-1]) for rank in ranks]
    assert all(0.45 < count / path.stat().st_size < 0.6 for count in counts)


def test_one_process_with_a_prefix_and_a_damaged_file(path):
    ep = mlp()
    torchcask.save(ep, path)
    state = {"model": {name: torch.empty_like(tensor) for name, tensor in ep.state_dict.items()}}
    dcp.load(
        state, storage_reader=torchcask.distributed.Reader(path, prefix="model."), no_dist=True
    )
    torch.testing.assert_close(state["model"], dict(ep.state_dict), rtol=0, atol=0)
    path.write_bytes((data := path.read_bytes())[:64] + b"\0\0" + data[66:])
    with pytest.raises(dcp.CheckpointException, match="fails its checksum"):
        dcp.load(state["model"], storage_reader=torchcask.distributed.Reader(path), no_dist=True)
