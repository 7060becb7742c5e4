"""A training run's checkpoint: GPT-2's weights and AdamW's state, 1.5 GB. Prints its tables.

python -m benchmarks.checkpoints [FOLDER]
"""

import os
import shutil
import statistics
import sys
import time
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.utils import _pytree as pytree

import torchcask
from benchmarks.meters import back, sync
from benchmarks.report import table
from benchmarks.run import python, sample

ROUNDS = 5
MEMORY = """
import sys, torch, torchcask
from benchmarks.meters import measured
with measured() as found:
    torchcask.convert(*sys.argv[1:])
print(found["peak"] / 1e6)
"""


def training_state():
    from transformers import GPT2Config, GPT2Model

    model = GPT2Model(GPT2Config())
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.arange(8)[None]).last_hidden_state.square().mean().backward()
    optimizer.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 1}


def tensors_of(state):
    return [leaf for leaf in pytree.tree_leaves(state) if isinstance(leaf, torch.Tensor)]


def medians(ways, before=lambda: None, rounds=ROUNDS):
    """Milliseconds until each way returns. They take turns; a future is awaited off the clock."""
    times = {way: [] for way in ways}
    for _ in range(rounds):
        for way, action in ways.items():
            before()
            start = time.perf_counter()
            result = action()
            times[way].append(time.perf_counter() - start)
            if hasattr(result, "result"):
                result.result()
            del result
    return {way: statistics.median(each) * 1e3 for way, each in times.items()}


def saves(state, folder):
    tensors = tensors_of(state)
    copies = [tensor.clone() for tensor in tensors]
    path = folder / "saved"

    def clear():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        os.sync()
        back(2 << 30)

    def copy():
        for target, tensor in zip(copies, tensors, strict=True):
            target.copy_(tensor)

    def raw():
        with open(path, "wb", buffering=0) as file:
            for tensor in tensors:
                file.write(tensor.numpy())
            os.fsync(file.fileno())

    def pickled():
        torch.save(state, path)
        sync(path)

    # These two are short, and so get more rounds. A copy wakes the cores, as a training step would.
    pauses = {
        "copy": copy,
        "background": lambda: torchcask.save_state(state, path, background=True),
    }
    found = medians(pauses, lambda: (folder.mkdir(exist_ok=True), copy()), rounds=15)
    ways = {
        "async_save": lambda: dcp.async_save(state, checkpoint_id=path),
        "raw": raw,
        "torch.save": pickled,
        "save_state": lambda: torchcask.save_state(state, path),
        "its writer": lambda: dcp.save(state, checkpoint_id=path),
        "Writer": lambda: dcp.save(state, storage_writer=torchcask.distributed.Writer(path)),
    }
    found |= medians(ways, clear)
    shutil.rmtree(folder)
    return found


def loads(state, folder):
    stem = str(folder / "training")
    torchcask.save_state(state, f"{stem}.state.cask")
    torch.save(state, f"{stem}.state.pt")
    torch.save({}, f"{stem}.facts")
    dcp.save(state, checkpoint_id=folder / "theirs")
    dcp.save(state, storage_writer=torchcask.distributed.Writer(folder / "ours"))
    os.sync()
    found = medians(
        {
            "its reader": lambda: dcp.load(state, checkpoint_id=folder / "theirs"),
            "Reader": lambda: dcp.load(
                state, storage_reader=torchcask.distributed.Reader(folder / "ours")
            ),
        }
    )
    fresh = {way: [] for way in ("state", "pickle", "state --backed", "pickle --backed")}
    for _ in range(ROUNDS):
        for way, times in fresh.items():
            times.append(sample(way, stem)["seconds"] * 1e3)
    return found | {way: statistics.median(times) for way, times in fresh.items()}


def conversions(state, folder):
    """The peers load the whole file, and save it as safetensors and as a pickle."""
    flat = {str(number): tensor for number, tensor in enumerate(tensors_of(state))}
    torch.save(flat, folder / "flat.pt")
    save_file(flat, folder / "flat.safetensors")
    path = folder / "converted"

    def clear():
        path.unlink(missing_ok=True)
        os.sync()
        back(3 << 30)

    def by_hand(load, save, source):
        return lambda: (save(load(folder / source), path), sync(path))

    ways = {
        "peer from torch": by_hand(torch.load, save_file, "flat.pt"),
        "from torch": lambda: torchcask.convert(folder / "flat.pt", path),
        "peer from safetensors": by_hand(load_file, torch.save, "flat.safetensors"),
        "from safetensors": lambda: torchcask.convert(folder / "flat.safetensors", path),
    }
    found = medians(ways, clear)
    clear()
    return found | {"memory": float(python("-c", MEMORY, folder / "flat.pt", path))}


def tables(found):
    def ms(label, way):
        return [f"{label}, ms", found[way]]

    def ratio(label, one, other):
        return [f"**{label}**", found[one] / found[other]]

    rows = [
        ms("one copy into memory that is already there", "copy"),
        ms("`torch.distributed.checkpoint.async_save` holds up the caller", "async_save"),
        ms("`save_state(background=True)` holds up the caller", "background"),
        ratio("background ÷ the copy", "background", "copy"),
        ratio("background ÷ `async_save`", "background", "async_save"),
        ms("writing the bytes, and an fsync", "raw"),
        ms("`torch.save` and an fsync", "torch.save"),
        ms("`save_state`", "save_state"),
        ratio("`save_state`'s share of the write's speed", "raw", "save_state"),
        ratio("`save_state` ÷ `torch.save`", "save_state", "torch.save"),
        ms("`torch.load`", "pickle"),
        ms("`load_state`", "state"),
        ratio("`load_state` ÷ `torch.load`", "state", "pickle"),
        ratio("the same in backed memory", "state --backed", "pickle --backed"),
        ms("`checkpoint.save` with torch's writer", "its writer"),
        ratio("with `Writer` ÷ that", "Writer", "its writer"),
        ms("`checkpoint.load` with torch's reader", "its reader"),
        ratio("with `Reader` ÷ that", "Reader", "its reader"),
        ms("`torch.load`, then safetensors' save", "peer from torch"),
        ratio("`convert` from `torch.save` ÷ that", "from torch", "peer from torch"),
        ms("safetensors' load, then `torch.save`", "peer from safetensors"),
        ratio("`convert` from safetensors ÷ that", "from safetensors", "peer from safetensors"),
        ["memory added by `convert` from `torch.save`, MB", found["memory"]],
    ]
    return table("A training run's checkpoint", ["GPT-2 and AdamW, 1.5 GB"], rows)


def main(parent="build/bench"):
    warnings.simplefilter("ignore")
    python("-m", "compileall", "-q", "src")
    folder = Path(parent, "checkpoints")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    state = training_state()
    found = saves(state, folder / "saves") | loads(state, folder) | conversions(state, folder)
    shutil.rmtree(folder)
    Path(parent, "checkpoints.md").write_text(text := tables(found))
    print(text)


if __name__ == "__main__":
    main(*sys.argv[1:])
