"""Compression and bases, on pretrained weights. Prints its tables.

python -m benchmarks.compact [FOLDER]
"""

import http.server
import json
import os
import shutil
import statistics
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import torchcask
from benchmarks.report import table
from benchmarks.run import python

ROUNDS = 7
SERVED_BYTES_A_SECOND = 100e6
FINE_TUNES = 10
# Title -> a base, and a model that was trained from it.
PAIRS = {
    "SmolLM2, bfloat16": ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "DistilBERT, float32": (
        "distilbert/distilbert-base-uncased",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    ),
}
# Each way is what comes before the clock starts, and what is timed. Both run in the files' folder.
_LOADED = "torchcask.load_state('tuned.cask', base='base.cask')"
_WARM = "torchcask.load_state(io.BytesIO(tiny(True)))"
_ZIPNN = "from zipnn import ZipNN; zipnn = ZipNN(bytearray_dtype=dtype, threads=os.cpu_count())"
WAYS = {
    "plain load": (_WARM, "torchcask.load_state('base.cask')"),
    "load": (_WARM, "torchcask.load_state('compressed.cask')"),
    "tuned load": (_WARM, _LOADED),
    "step load": (_WARM, "torchcask.load_state('step.cask', base='base.cask')"),
    "zipnn": (f"{_ZIPNN}; data = Path('zipnn').read_bytes()", "zipnn.decompress(data)"),
    "zipnn load": (_ZIPNN, "zipnn.decompress(Path('zipnn').read_bytes())"),
    "zipnn save": (
        f"{_ZIPNN}; data = bytearray(Path('raw').read_bytes())",
        "Path('out').write_bytes(zipnn.compress(data)), sync('out')",
    ),
    "save": (
        "tiny(True); state = torchcask.load_state('base.cask')",
        "torchcask.save_state(state, 'out', compress=True)",
    ),
    "tuned save": (
        f"tiny(True); state = {_LOADED}",
        "torchcask.save_state(state, 'out', compress=True, base='base.cask')",
    ),
}
PROBE = """
import io, json, os, sys, torch, torchcask
from pathlib import Path
from benchmarks.meters import back, measured, sync
def tiny(compress):
    torchcask.save_state(torch.ones(999), file := io.BytesIO(), compress=compress)
    return file.getvalue()
folder, dtype = sys.argv[1:]
os.chdir(folder)
Path("out").unlink(missing_ok=True)
{}
back(1 << 30)
with measured() as found:
    result = {}
print(json.dumps(found))
"""
FETCH = """
import sys, time, torch, torchcask
start = time.perf_counter()
model = torchcask.load(sys.argv[1])
print(time.perf_counter() - start)
"""
WORKER = """
import sys, torch, torchcask
def share():
    lines = open("/proc/self/smaps_rollup").read().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("Pss:"))
def report():
    # A share of a page changes as others map it, so all wait for each other before and after.
    for line in lambda: 0, share:
        print(line(), flush=True)
        input()
torchcask.load(sys.argv[1], base=sys.argv[2], device="meta")
report()
model = torchcask.load(sys.argv[1], base=sys.argv[2], mmap=True)
report()
"""


def weights_of(repository):
    return load_file(hf_hub_download(repository, "model.safetensors"))


def stepped(state):
    """With one element in a hundred moved, by about a tenth of a weight's size."""
    torch.manual_seed(0)
    return {
        name: torch.where(
            torch.rand(each.shape) < 0.01, each + 0.005 * torch.randn_like(each), each
        )
        for name, each in state.items()
    }


def write_files(pair, folder):
    """Returns the share of its weights' size that each file takes, and their dtype."""
    from zipnn import ZipNN

    base, tuned = map(weights_of, pair)
    dtype = str(next(iter(base.values())).dtype).removeprefix("torch.")
    torchcask.save_state(base, folder / "base.cask")
    shares = {}
    for name, state in {"compressed": base, "tuned": tuned, "step": stepped(base)}.items():
        over = None if state is base else folder / "base.cask"
        torchcask.save_state(state, path := folder / f"{name}.cask", compress=True, base=over)
        found = torchcask.load_state(path, base=over)
        assert all(
            torch.equal(found[k].view(torch.uint8), state[k].view(torch.uint8)) for k in state
        )
        shares[name] = path.stat().st_size / sum(each.nbytes for each in state.values())
    raw = b"".join(each.view(torch.uint8).numpy().tobytes() for each in base.values())
    (folder / "raw").write_bytes(raw)
    (folder / "zipnn").write_bytes(ZipNN(bytearray_dtype=dtype).compress(bytearray(raw)))
    shares["zipnn"] = (folder / "zipnn").stat().st_size / len(raw)
    return shares, dtype


def pair_rows(pair, folder):
    shares, dtype = write_files(pair, folder)
    size = (folder / "raw").stat().st_size
    os.sync()
    samples = {way: [] for way in WAYS}
    for _ in range(ROUNDS):
        for way, code in WAYS.items():
            samples[way].append(json.loads(python("-c", PROBE.format(*code), folder, dtype)))
    speed = {
        way: size / statistics.median(x["seconds"] for x in samples[way]) / 1e9 for way in WAYS
    }
    peak = {way: max(x["peak"] for x in samples[way]) for way in WAYS}
    return {
        "share of the size, compressed": f"{shares['compressed']:.4f}",
        "ZipNN's share": f"{shares['zipnn']:.4f}",
        "share of the fine-tune, over its base": f"{shares['tuned']:.4f}",
        "share of a step that moves 1% of the elements": f"{shares['step']:.4f}",
        "plain load, GB/s": speed["plain load"],
        "compressed load, GB/s": speed["load"],
        "ZipNN's decoding of bytes in memory, GB/s": speed["zipnn"],
        "**compressed load's speed ÷ that**": speed["load"] / speed["zipnn"],
        "**the same, if ZipNN reads its file too**": speed["load"] / speed["zipnn load"],
        "load of the fine-tune, GB/s": speed["tuned load"],
        "load of the step, GB/s": speed["step load"],
        "compressed save, GB/s": speed["save"],
        "**its speed ÷ ZipNN's, with a write and an fsync**": speed["save"] / speed["zipnn save"],
        "save of the fine-tune, GB/s": speed["tuned save"],
        "most memory that a load adds to the weights, MB": (
            max(peak[way] for way in ("load", "tuned load", "step load")) - size
        ) / 1e6,
        "most memory that a save adds, MB": max(peak["save"], peak["tuned save"]) / 1e6,
    }  # fmt: skip


class SlowServer(http.server.ThreadingHTTPServer):
    """Serves ranges of a folder's files. All connections share one limit on their speed."""

    request_queue_size = 64

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), SlowHandler)
        self.folder = folder
        self.lock = threading.Lock()
        self.free_at = 0

    def wait_for_turn(self, size):
        with self.lock:
            self.free_at = max(self.free_at, time.perf_counter()) + size / SERVED_BYTES_A_SECOND
            end = self.free_at
        time.sleep(max(end - time.perf_counter(), 0))


class SlowHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.server.folder / Path(self.path).name
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {first}-{last}/{path.stat().st_size}")
        self.send_header("Content-Length", last + 1 - first)
        self.end_headers()
        with open(path, "rb") as file:
            for start in range(first, last + 1, 1 << 18):
                size = min(last + 1 - start, 1 << 18)
                self.server.wait_for_turn(size)
                self.connection.sendfile(file, start, size)

    def log_message(self, *_):
        pass


def served_seconds(folder, names):
    with SlowServer(folder) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        rounds = [[float(python("-c", FETCH, f"{url}/{x}")) for x in names] for _ in range(3)]
        server.shutdown()
    return map(statistics.median, zip(*rounds, strict=True))


def shared_memory(files, base):
    """What their loads add to the proportional set sizes of a process for each."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen([sys.executable, "-c", WORKER, x, base], **pipes) for x in files]
    totals = []
    for _ in range(4):
        totals.append(sum(int(worker.stdout.readline()) for worker in workers))
        for worker in workers:
            print(file=worker.stdin, flush=True)
    for worker in workers:
        worker.wait()
    return totals[3] - totals[1]


def model_rows(folder):
    import peft
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(PAIRS["SmolLM2, bfloat16"][0], use_cache=False)
    example = {"input_ids": torch.randint(1000, 20000, (2, 16))}
    torchcask.save(model, base := folder / "model.cask", example=example)
    torchcask.convert(base, folder / "small.cask", compress=True)
    size = sum(each.nbytes for each in model.parameters())
    plain, compressed = served_seconds(folder, ["model.cask", "small.cask"])

    peft.inject_adapter_in_model(peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]), model)
    torchcask.save(model, folder / "lora.cask", example=example, base=base)
    tuned = torchcask.load(folder / "lora.cask", base=base)
    adapter = [each for name, each in tuned.named_parameters() if "lora_" in name]
    files = [folder / f"lora-{number}.cask" for number in range(FINE_TUNES)]
    for file in files:
        for each in adapter:
            torch.nn.init.normal_(each, std=0.01)
        torchcask.save(tuned, file, base=base)
    return {
        "plain load at 100 MB/s, s": plain,
        "**compressed load's time ÷ that**": f"{compressed / plain:.3f}",
        "a LoRA adapter, MB": sum(each.nbytes for each in adapter) / 1e6,
        "the model with it, over its base, MB": files[0].stat().st_size / 1e6,
        "**memory of ten such, mapped by ten processes ÷ the base**": shared_memory(files, base)
        / size,
    }


def main(parent="build/bench"):
    warnings.simplefilter("ignore")
    python("-m", "compileall", "-q", "src")
    folder = Path(parent, "compact").absolute()
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    columns = [pair_rows(pair, folder) for pair in PAIRS.values()]
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    text = table("Compression and bases", list(PAIRS), rows)
    text += "\n" + table(
        "Shipping fine-tunes", ["SmolLM2"], list(map(list, model_rows(folder).items()))
    )
    shutil.rmtree(folder)
    Path(parent, "compact.md").write_text(text)
    print(text)


if __name__ == "__main__":
    main(*sys.argv[1:])
