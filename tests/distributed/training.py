"""One rank of a run under FSDP2: python -m tests.distributed.training JSON"""

import json
import os
import signal
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.utils import _pytree as pytree

import torchcask
from torchcask.records.destinations import Sink


class Run:
    def __init__(self, mesh=None, seed=0):
        torch.manual_seed(seed)
        # The last layer has fewer rows than there are ranks, and the first needs several uploads.
        self.model = nn.Sequential(nn.Linear(64, 40_001), nn.ReLU(), nn.Linear(40_001, 1))
        self.model.register_buffer("replicated", torch.randn(1000))
        self.columns = torch.randn(5, 7)
        if mesh:
            fully_shard(self.model, mesh=mesh)
            self.columns = distribute_tensor(self.columns, mesh, [Shard(1)])
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4 * (seed + 1))
        self.steps = 0

    def step(self):
        self.steps += 1
        x = torch.randn(4, 64, generator=torch.Generator().manual_seed(self.steps))
        self.model(x).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {
            "model": model,
            "optimizer": optimizer,
            "columns": self.columns,
            "steps": self.steps,
        }

    def load_state_dict(self, state):
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )
        self.steps = state["steps"]

    def gathered(self):
        state = self.state_dict()
        whole = pytree.tree_map_only(DTensor, lambda each: each.full_tensor().contiguous(), state)
        vars(whole["model"]).update(vars(state["model"]))
        return whole


def die_in_mid_write():
    write = Sink.write

    def dying(sink, data):
        if sink.tell() > 12 << 20:
            os.kill(os.getpid(), signal.SIGKILL)
        return write(sink, data)

    Sink.write = dying


def refusal(state, **options):
    try:
        dcp.save(state, **options)
    except dcp.CheckpointException as error:
        return error


def main(job, rank, ranks, folder, dest, options):
    dist.init_process_group("gloo", f"file://{folder}/{job}.store", rank=rank, world_size=ranks)
    mesh = init_device_mesh("cpu", (ranks,))
    writer = torchcask.distributed.Writer(dest, storage_options=options)
    run = Run(mesh, seed=job != "train")

    def record(name):
        state = run.gathered()
        if not rank:
            torch.save(state, f"{folder}/{name}.pt")

    if job == "train":
        run.step()
        dcp.save({"run": run}, storage_writer=writer)
        run.step()
        record("trained")
        future = dcp.async_save({"run": run}, storage_writer=writer, process_group=dist.new_group())
        run.step()
        future.result()
        record("trained further")
        partial = DTensor.from_local(torch.ones(2), mesh, [Partial()])
        on_rank_1 = DTensor.from_local(torch.ones(2), DeviceMesh("cpu", [1]), [Shard(0)])
        print(refusal({"sum": partial}, storage_writer=writer))
        print(refusal({"pair": (run.columns, 1)}, storage_writer=writer))
        if not rank:
            print(refusal({"theirs": on_rank_1}, storage_writer=writer, no_dist=True))
    elif job == "die":
        run.step()
        if rank:
            die_in_mid_write()
        dcp.save({"run": run}, storage_writer=writer)
    else:
        reader = torchcask.distributed.Reader(dest, storage_options=options)
        dcp.load({"run": run}, storage_reader=reader)
        record("resumed")
        run.step()
        record("resumed further")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
    sys.stdout.flush()
    os._exit(0)  # In Python's shutdown, gloo's threads can abort the process.
