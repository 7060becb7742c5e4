"""Exports a small transformer, saves it, and loads it in a new process beside torch's format."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import torchcask

LOAD = """
import json, sys, time, torch
path, ids = sys.argv[1], torch.tensor(json.loads(sys.argv[2]))
start = time.perf_counter()
if path.endswith(".cask"):
    import torchcask
    model = torchcask.load(path)
else:
    model = torch.export.load(path).module()
seconds = time.perf_counter() - start
with torch.no_grad():
    print(json.dumps([seconds, model(ids).tolist()]))
"""


class Transformer(nn.Module):
    def __init__(self, words: int = 1000, width: int = 256) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 4)
        self.head = nn.Linear(width, words, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.encoder(self.embedding(ids)))[:, -1]


def main() -> None:
    torch.manual_seed(0)
    sizes = {0: torch.export.Dim("batch", max=64), 1: torch.export.Dim("length", max=512)}
    example, ids = torch.randint(1000, (2, 16)), torch.randint(1000, (3, 9))
    program = torch.export.export(Transformer().eval(), (example,), dynamic_shapes=[sizes])
    with torch.no_grad():
        expected = program.module()(ids)
    print(f"Exported a transformer of {len(program.graph.nodes)} nodes.")
    print(f"Its likeliest next words are {expected.argmax(-1).tolist()}. In a new process:\n")
    times = []
    with tempfile.TemporaryDirectory() as folder:
        torchcask.save(program, ours := Path(folder, "model.cask"))
        torch.export.save(program, theirs := Path(folder, "model.pt2"))
        for name, path in (("torchcask.load", ours), ("torch.export.load", theirs)):
            line = [sys.executable, "-W", "ignore", "-c", LOAD, path, str(ids.tolist())]
            seconds, values = json.loads(subprocess.check_output(line))
            logits = torch.tensor(values)
            same = "the same bits" if torch.equal(logits, expected) else "OTHER BITS"
            print(
                f"  {name:18}{seconds * 1e3:7.0f} ms  {path.stat().st_size / 1e6:5.1f} MB  "
                f"{logits.argmax(-1).tolist()}, {same}"
            )
            times.append(seconds)
    print(f"\ntorchcask loaded it {times[1] / times[0]:.0f} times as fast.")


if __name__ == "__main__":
    main()
