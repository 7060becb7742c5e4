"""Runs every benchmark, and writes the figures, their tables and the chart.

python -m benchmarks.run [--rounds N] [--folder build/bench] [--baseline COMMIT]
"""

import argparse
import importlib.metadata
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import torch

from benchmarks.meters import evict
from benchmarks.report import SCRIPT_WAYS, STATES, chart, tables
from benchmarks.subjects import MODELS, STATE_DICTS, SYNTHETIC, TRACED

# Each is a way of `probe`, with its flags.
QUICK = ("load --call", "mapped --call", "safetensors", "limit")
# A load is faster in memory that the one before it has freed, so both kinds get backed memory.
MODEL = ("load --backed", "model --backed", "model_mapped --call")
COLD = ("load --cold", "mapped --cold", "safetensors --cold", "limit --cold")
SLOW = ("pt2 --call", "pt2_exported", "exported")
STATE = ("state", "state_mapped", "pickle", "pickle_mapped", "safetensors_mapped")
# These are also timed with the baseline's code, on its own files.
COMPARED = ("load --call", "mapped --call", "exported", SCRIPT_WAYS[0], "load")
COMMANDS = {
    "inspect": ["-m", "torchcask", "inspect", "{}.cask"],
    "import torch": ["-c", "import torch"],
}


def python(*args, source=None):
    """`source` is a folder to import torchcask from, if not this checkout's."""
    env = {**os.environ, "PYTHONPATH": str(source)} if source else None
    done = subprocess.run([sys.executable, *args], capture_output=True, text=True, env=env)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def ways_of(name):
    ways = [*QUICK, *MODEL, *COLD, *SLOW] if name in MODELS else ["load"]
    ways += SCRIPT_WAYS * (name in TRACED)
    ways += [*STATE, "safetensors"] * (name in STATE_DICTS)
    if name == "bytes_3g":
        ways = [way + flags for flags in STATES for way in ("load", "limit")]
    ways += list(COMMANDS) * (name == "smollm2")
    if torch.cuda.is_available() and (name in MODELS or name == "bytes_3g"):
        ways += ["cuda", "safetensors_cuda", "safetensors_mapped_cuda"]
        ways += ["model_cuda"] * (name in MODELS)
    return ways


def sample(way, stem, source=None):
    if way in COMMANDS:
        start = time.perf_counter()
        python(*(part.format(stem) for part in COMMANDS[way]))
        return {"seconds": time.perf_counter() - start}
    way, *flags = way.split()
    return json.loads(python("-m", "benchmarks.probe", way, stem, *flags, source=source))


def check_out(commit, folder):
    """The commit's source, compiled as an installed package is."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    archive = subprocess.run(["git", "archive", commit, "src"], stdout=subprocess.PIPE, check=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    python("-m", "compileall", "-q", str(folder))
    return folder / "src"


def measure(name, stem, rounds):
    """The ways take turns, so that a slow spell of the machine falls on them all."""
    found = json.loads(python("-m", "benchmarks.subjects", name, stem).splitlines()[-1])
    samples = {way: [] for way in ways_of(name)}
    for _ in range(rounds):
        for way, taken in samples.items():
            taken.append(sample(way, stem))
    return found | {"samples": samples}


def compare(name, stem, rounds, baseline):
    """Samples of this checkout's loads and of the baseline's, each on its own files.

    A process is faster in the memory that the one before it has just freed. So both sides start
    from backed memory, and each goes first as often as the other. How a file came into the page
    cache changes the speed of reading it too, so both sides' files are read into it anew.
    """
    python("-m", "benchmarks.subjects", name, f"{stem}-old", "--casks-only", source=baseline)
    shutil.copy(f"{stem}.facts", f"{stem}-old.facts")
    for path in Path(stem).parent.glob(f"{name}[.-]*cask"):
        evict(path)
    sides = {"new": (stem, None), "old": (f"{stem}-old", baseline)}
    ways = [way for way in ways_of(name) if way in COMPARED]
    samples = {f"{side} {way}": [] for way in ways for side in sides}
    for way in ways:
        for side in ("new", "old", "old", "new") * rounds:
            samples[f"{side} {way}"].append(sample(f"{way} --backed", *sides[side]))
    return samples


def machine():
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    parts = [
        f"{len(os.sched_getaffinity(0))} cores of {name[1] if name else platform.machine()}",
        f"{memory:.0f} GiB",
        *([torch.cuda.get_device_name()] if torch.cuda.is_available() else []),
        f"Python {platform.python_version()}",
        *(f"{each} {importlib.metadata.version(each)}" for each in ("torch", "safetensors")),
    ]
    return ", ".join(parts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=Path("build/bench"))
    parser.add_argument("--baseline", help="a commit whose loads are timed beside this one's")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    python("-m", "compileall", "-q", "src")  # as an installed package is
    baseline = options.baseline and check_out(options.baseline, options.folder / "baseline")
    results = {}
    for name in (*MODELS, *SYNTHETIC):
        print(f"measuring {name}", file=sys.stderr)
        stem = str(options.folder / name)
        results[name] = measure(name, stem, options.rounds)
        if baseline:
            results[name]["samples"] |= compare(name, stem, options.rounds, baseline)
        (options.folder / "results.json").write_text(json.dumps(results))
    text = f"{machine()}. Best of {options.rounds} fresh processes.\n\n{tables(results)}"
    (options.folder / "results.md").write_text(text)
    chart(results, options.folder / "load.svg")
    print(text)


if __name__ == "__main__":
    main()
