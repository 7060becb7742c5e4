"""Two processes each load half of the rows of every weight, and compute together."""

import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, empty

import torchcask

RANKS = 2


def work(rank: int, folder: Path) -> None:
    dist.init_process_group("gloo", (folder / "meeting").as_uri(), rank=rank, world_size=RANKS)
    mesh, path = init_device_mesh("cpu", (RANKS,)), folder / "model.cask"
    with torchcask.open(path) as archive:
        state = {
            name: empty(tensor.shape, device_mesh=mesh, placements=[Shard(0)])
            for name, tensor in archive.tensors.items()
        }
    checkpoint.load(state, storage_reader=torchcask.distributed.Reader(path))

    x = torch.ones(1, 512)
    y = (
        distribute_tensor(x, mesh, [Replicate()]) @ state["weight"].T + state["bias"]
    ).full_tensor()
    torch.testing.assert_close(y, torchcask.load(path)(x))
    print(f"rank {rank} holds {len(state['weight'].to_local())} of {len(state['weight'])} rows")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        program = torch.export.export(torch.nn.Linear(512, 1024), (torch.ones(1, 512),))
        torchcask.save(program, Path(temporary, "model.cask"))
        torch.multiprocessing.spawn(work, (Path(temporary),), RANKS)
