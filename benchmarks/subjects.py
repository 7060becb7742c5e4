"""Builds one subject's files, and measures what needs the live model: saves and calls.

python -m benchmarks.subjects NAME STEM [--casks-only]
"""

import json
import os
import statistics
import sys
import time
import warnings

import torch
from safetensors.torch import save_file
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils import _pytree as pytree

import torchcask
from benchmarks.meters import measured, sync

MODELS = ("minilm", "gpt2", "resnet50", "smollm2")
TRACED = ("minilm", "resnet50")
STATE_DICTS = (*MODELS, "tensors_10k")


class Chain(nn.Module):
    """Operators and constants that do not repeat, so that no part folds into a loop."""

    def __init__(self, nodes):
        super().__init__()
        self.nodes = nodes

    def forward(self, x):
        for step in range(self.nodes):
            x = x + step if step % 3 else x * (1 + 1 / (step + 2))
        return x


class Weights(nn.Module):
    def __init__(self, count, size):
        super().__init__()
        self.items = nn.ParameterList(torch.empty(size // 4).uniform_() for _ in range(count))

    def forward(self, x):
        return x + self.items[0][0]


SYNTHETIC = {
    "nodes_2k": lambda: Chain(2_000),
    "nodes_20k": lambda: Chain(20_000),
    "tensors_1k": lambda: Weights(1_000, 1024),
    "tensors_10k": lambda: Weights(10_000, 1024),
    "bytes_300m": lambda: Weights(48, 6_250_000),
    "bytes_3g": lambda: Weights(48, 62_500_000),
}


def distinct_weights(ep):
    distinct = {t.data_ptr(): (k, t) for k, t in {**ep.state_dict, **ep.constants}.items()}
    return {name: tensor.detach().contiguous() for name, tensor in distinct.values()}


def state_saves(state, stem):
    def synced(save):
        return lambda path: (save(state, path), sync(path))

    ways = {
        "state_save": (".state.cask", lambda path: torchcask.save_state(state, path)),
        "pickle_save": (".state.pt", synced(torch.save)),
        "safetensors_save": (".safetensors", synced(save_file)),
    }
    return best_saves(ways, stem)


def saves(ep, stem, with_pt2):
    def pt2(path):
        torch.export.save(ep, path)
        sync(path)

    def raw(path):  # the disk's own limit
        with open(path, "wb", buffering=0) as file:
            for tensor in {t.data_ptr(): t for t in ep.state_dict.values()}.values():
                file.write(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy())
            os.fsync(file.fileno())

    ways = {"save": (".cask", lambda path: torchcask.save(ep, path))}
    ways |= {"pt2_save": (".pt2", pt2), "raw_save": (".raw", raw)} if with_pt2 else {}
    found = best_saves(ways, stem)
    if with_pt2:
        os.remove(stem + ".raw")
    return found


def best_saves(ways, stem, rounds=5):
    """The best of several each, taking turns. Each writes a new file."""
    runs = {way: [] for way in ways}
    for _ in range(rounds):
        for way, (suffix, save) in ways.items():
            if os.path.exists(stem + suffix):
                os.remove(stem + suffix)
                os.sync()
            with measured() as found:
                save(stem + suffix)
            runs[way].append(found)
    return {
        way: {"seconds": min(r["seconds"] for r in each), "peak": max(r["peak"] for r in each)}
        for way, each in runs.items()
    }


def tensor_peak(call):
    """The most bytes that tensors hold at once during the call."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


@torch.no_grad()
def calls(modules, kwargs):
    """The median of calls that take turns."""
    results = [pytree.tree_leaves(module(**kwargs)) for module in modules.values()]
    same = all(
        torch.equal(a, b) for other in results for a, b in zip(results[0], other, strict=True)
    )
    times = {way: [] for way in modules}
    deadline = time.perf_counter() + 15
    while time.perf_counter() < deadline:
        for way, module in modules.items():
            start = time.perf_counter()
            module(**kwargs)
            times[way].append(time.perf_counter() - start)
    return {
        way: {
            "seconds": statistics.median(times[way]),
            "peak": tensor_peak(lambda m=module: m(**kwargs)),
            "same": same,
        }
        for way, module in modules.items()
    }


def model_saves(eager, kwargs, stem):
    """The export is torch's quickest: with fixed sizes, and in a process that has exported."""
    ways = {
        "model_save": (".model.cask", lambda path: torchcask.save(eager, path, example=kwargs)),
        "export": (".none", lambda _: torch.export.export(eager, (), kwargs)),
    }
    return best_saves(ways, stem, rounds=3)


def script_calls(eager, kwargs, stem):
    def by_position(module):
        return lambda **named: module(*named.values())

    modules = {
        "plain_call": by_position(torchcask.load(stem + ".script.cask", jit=False)),
        "untraced_call": eager,
        "jit_call": by_position(torch.jit._serialization.load(stem + ".pt")),
    }
    return calls(modules, kwargs)


def real(name, stem):
    from tests.cases import models

    ep, examples, eager = models.MODELS[name]()
    found = saves(ep, stem, with_pt2=True)
    found |= model_saves(eager, examples[0][1], stem)
    kwargs = examples[-1][1]  # batch 1, and the shortest input
    model = torchcask.load(stem + ".model.cask")
    found |= calls({"model_call": model, "original_call": eager}, kwargs)
    found |= calls(
        {"call": torchcask.load(stem + ".cask"), "eager_call": eager, "pt2_call": ep.module()},
        kwargs,
    )
    if name in TRACED:
        traced = models.traced(eager, examples[0][1])
        torch.jit._serialization.save(traced, stem + ".pt")
        torchcask.save(traced, stem + ".script.cask")
        found |= script_calls(eager, kwargs, stem)
    output = pytree.SUPPORTED_SERIALIZED_TYPES[ep.call_spec.out_spec.type].serialized_type_name
    return ep, found, {"args": (), "kwargs": kwargs, "output_class": output}


def casks_only(name, stem):
    """For the baseline, which reads only its own format."""
    from tests.cases import models

    if name not in MODELS:
        return torchcask.save(
            torch.export.export(SYNTHETIC[name](), (torch.ones(4),)), stem + ".cask"
        )
    ep, examples, eager = models.MODELS[name]()
    torchcask.save(ep, stem + ".cask")
    if name in TRACED:
        torchcask.save(models.traced(eager, examples[0][1]), stem + ".script.cask")


def main(name, stem, *flags):
    warnings.simplefilter("ignore")
    if "--casks-only" in flags:
        return casks_only(name, stem)
    if name in MODELS:
        ep, found, facts = real(name, stem)
    else:
        facts = {"args": (torch.ones(4),), "kwargs": {}, "output_class": None}
        ep = torch.export.export(SYNTHETIC[name](), facts["args"])
        found = saves(ep, stem, with_pt2=False)
    torch.save(facts, stem + ".facts")
    weights = distinct_weights(ep)
    if name in STATE_DICTS:
        found |= state_saves(weights, stem)
    elif name == "bytes_3g" and torch.cuda.is_available():
        save_file(weights, stem + ".safetensors")
    found["weights"] = sum(tensor.nbytes for tensor in weights.values())
    found["nodes"] = len(ep.graph.nodes)
    found["sizes"] = {
        s: os.path.getsize(stem + s) for s in (".cask", ".pt2") if os.path.exists(stem + s)
    }
    os.sync()
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
