"""Weights like a model's, fine-tunes of them, and ways to look into their files."""

import io
import json
import re

import torch

from tests.support.forging import packed, records_of

MIB = 1 << 20
TABLE = "extensions/0-0"


def weights(seed=0, rows=1300):
    """`large` has three blocks, the last of them short."""
    generator = torch.Generator().manual_seed(seed)
    shapes = {
        "large": (rows, 1024),
        "layers.0.up": (96, 512),
        "layers.1.up": (96, 512),
        "bias": (7,),
    }
    state = {name: torch.randn(shape, generator=generator) * 0.02 for name, shape in shapes.items()}
    state["half"] = (torch.randn(600, 512, generator=generator) * 0.02).bfloat16()
    return state


def tuned(state, share=1.0):
    """With that share of the elements moved a little."""
    return {
        name: torch.where(torch.rand(each.shape) < share, each * 1.005, each)
        for name, each in state.items()
    }


def size_of(state):
    return sum(each.nbytes for each in state.values())


class Counting(io.BytesIO):
    count = 0

    def read(self, size=-1):
        self.count += len(data := super().read(size))
        return data


def table_of(data):
    return json.loads(records_of(data)[TABLE])


def methods_in(data):
    return {block[0] for storage in table_of(data)["storages"] for block in storage[3]}


def with_table(records, table):
    """A file of these records with another table, whose size the manifest gives."""
    size = b'"required":true,"sizes":[%d]' % len(table)
    manifest = re.sub(rb'"required":true,"sizes":\[\d+]', size, records["manifest.json"])
    return packed(records | {TABLE: table, "manifest.json": manifest})
