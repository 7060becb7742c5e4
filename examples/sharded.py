"""Two ranks train under FSDP2 and save. Three resume, and one process reads the whole."""

import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import torchcask


def train(rank: int, ranks: int, folder: Path) -> None:
    meeting = (folder / f"meeting-{ranks}").as_uri()
    dist.init_process_group("gloo", meeting, rank=rank, world_size=ranks)
    model = torch.nn.Linear(512, 1200)
    fully_shard(model, mesh=init_device_mesh("cpu", (ranks,)))
    optimizer = torch.optim.AdamW(model.parameters())
    dest = folder / "checkpoint"

    def state_at(step: int) -> dict:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    state = state_at(0)
    if dest.exists():
        checkpoint.load(state, storage_reader=torchcask.distributed.Reader(dest))
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    print(f"rank {rank} starts at step {state['step']}, with {len(model.weight.to_local())} rows")

    for _ in range(5):
        model(torch.randn(8, 512)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    checkpoint.save(state_at(state["step"] + 5), storage_writer=torchcask.distributed.Writer(dest))
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        for ranks in (2, 3):
            # These children skip Python's shutdown, in which gloo's threads can abort a process.
            torch.multiprocessing.start_processes(
                train, (ranks, Path(temporary)), ranks, start_method="forkserver"
            )
        whole = torchcask.load_state(Path(temporary, "checkpoint"))
        print(f"step {whole['step']}: {list(whole['model']['weight'].shape)}")
