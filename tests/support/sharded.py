"""Sharded checkpoints of any tiling, saved through torch's engine by ranks in one process."""

import itertools

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

import torchcask


class Boxes(torch.Tensor):
    """Has some boxes of `whole`, each a tuple of slices, and tells torch so as a DTensor does."""

    @staticmethod
    def __new__(cls, whole, boxes):
        self = torch.empty(whole.shape, dtype=whole.dtype).as_subclass(cls)
        self.parts = {torch.Size(side.start for side in box): whole[box].clone() for box in boxes}
        return self

    def __create_chunk_list__(self):
        return [ChunkStorageMetadata(offset, part.shape) for offset, part in self.parts.items()]

    def __create_write_items__(self, name, _):
        return [
            WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(self.dtype), self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index):
        return self.parts[index.offset]


def grid(shape, *cuts):
    """The boxes between these cuts, which are a list for each of the first dimensions."""
    sides = []
    for size, inner in itertools.zip_longest(shape, cuts, fillvalue=()):
        edges = sorted({0, *inner, size})
        sides.append(list(map(slice, edges, edges[1:])))
    return list(itertools.product(*sides))


def write_shards(states, dest, **options):
    """The steps of `torch.distributed.checkpoint.save` up to the commit, which is returned."""
    writers = [torchcask.distributed.Writer(dest, **options) for _ in states]
    planners = [DefaultSavePlanner() for _ in states]
    for rank, state in enumerate(states):
        planners[rank].set_up_planner(state, is_coordinator=not rank)
        writers[rank].set_up_storage_writer(not rank, rank=rank)
    plans, metadata = planners[0].create_global_plan([p.create_local_plan() for p in planners])
    results = [
        writer.write_data(plan, planner).wait()
        for writer, plan, planner in zip(writers, plans, planners, strict=True)
    ]
    return lambda: writers[0].finish(metadata, results)


def save_split(state, boxes, dest, ranks=2, **options):
    """`boxes` has those of each tensor that is split. The ranks take them in turn."""
    states = [
        state | {name: Boxes(state[name], each[rank::ranks]) for name, each in boxes.items()}
        for rank in range(ranks)
    ]
    write_shards(states, dest, **options)()
