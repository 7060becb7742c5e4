"""One load in a fresh process, timed from after `import torch`. Prints its figures as JSON.

python -m benchmarks.probe WAY STEM [--cold] [--backed] [--call]
"""

import json
import mmap
import os
import sys
import threading
import time

import torch

from benchmarks.meters import back, evict, measured, warm


def cask(path, **options):
    import torchcask

    return torchcask.load(path, **options)


def exported(path):
    import torchcask

    return torchcask.load_exported(path)


def state(path, **options):
    import torchcask

    return torchcask.load_state(path, **options)


def safetensors(path, device="cpu"):
    from safetensors.torch import load_file

    return load_file(path, device=device, backend="pread")


def safetensors_mapped(path, device="cpu"):
    from safetensors.torch import load_file

    tensors = load_file(path, device=device)
    return touched(tensors) if device == "cpu" else tensors


def touched(tensors):
    """Reads a byte of every page, as a mapped load of ours does by checking them."""
    for tensor in tensors.values():
        tensor.reshape(-1).view(torch.uint8)[:: mmap.PAGESIZE].sum()
    return tensors


def limit(path):
    """The file's bytes into new memory on one thread for each core, and nothing else."""
    size, block = os.path.getsize(path), 8 << 20
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    memory.madvise(mmap.MADV_HUGEPAGE)
    view, offsets, file = (
        memoryview(memory),
        iter(range(0, size, block)),
        os.open(path, os.O_RDONLY),
    )

    def work():
        for at in offsets:
            os.preadv(file, [view[at : at + block]], at)

    threads = [threading.Thread(target=work) for _ in os.sched_getaffinity(0)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return view


WAYS = {
    "load": (".cask", cask),
    "mapped": (".cask", lambda path: cask(path, mmap=True)),
    "model": (".model.cask", cask),
    "model_mapped": (".model.cask", lambda path: cask(path, mmap=True)),
    "exported": (".cask", exported),
    "limit": (".cask", limit),
    "safetensors": (".safetensors", safetensors),
    "pt2": (".pt2", lambda path: torch.export.load(path).module()),
    "pt2_exported": (".pt2", lambda path: torch.export.load(path)),
    "script": (".script.cask", cask),
    "plain": (".script.cask", lambda path: cask(path, jit=False)),
    "shaped": (".script.cask", lambda path: cask(path, restore_shapes=True)),
    "jit": (".pt", lambda path: torch.jit._serialization.load(path)),
    "state": (".state.cask", state),
    "state_mapped": (".state.cask", lambda path: state(path, mmap=True)),
    "pickle": (".state.pt", lambda path: torch.load(path, weights_only=True)),
    "pickle_mapped": (".state.pt", lambda path: touched(torch.load(path, mmap=True))),
    "safetensors_mapped": (".safetensors", safetensors_mapped),
    "cuda": (".cask", lambda path: cask(path, device="cuda")),
    "model_cuda": (".model.cask", lambda path: cask(path, device="cuda")),
    "safetensors_mapped_cuda": (".safetensors", lambda path: safetensors_mapped(path, "cuda")),
    "safetensors_cuda": (".safetensors", lambda path: safetensors(path, "cuda")),
}


def register_output_class(name):
    """torch cannot load a .pt2 without its classes. This spares it the import of transformers."""
    cls = type("Output", (dict,), {})
    torch.utils._pytree.register_pytree_node(
        cls,
        lambda out: (list(out.values()), list(out)),
        lambda values, keys: cls(zip(keys, values, strict=True)),
        serialized_type_name=name,
    )


def main(way, stem, *flags):
    suffix, load = WAYS[way]
    facts = torch.load(stem + ".facts")
    if way.startswith("pt2") and facts["output_class"]:
        register_output_class(facts["output_class"])
    if "cuda" in way:
        torch.zeros(1, device="cuda")
    (evict if "--cold" in flags else warm)(stem + suffix)
    if "--backed" in flags:
        # The kernel does not hand out the very pages that were freed, so far more are backed.
        back(os.path.getsize(stem + suffix) * 5 // 4 + (2 << 30))
    with measured() as found:
        loaded = load(stem + suffix)
        if "cuda" in way:
            torch.cuda.synchronize()
    if "--call" in flags:
        args, kwargs = facts["args"], facts["kwargs"]
        if suffix in (".script.cask", ".pt"):  # A trace takes its tensors by position.
            args, kwargs = tuple(kwargs.values()), {}
        start = time.perf_counter()
        with torch.no_grad():
            loaded(*args, **kwargs)
        found["first_call"] = time.perf_counter() - start
    print(json.dumps(found), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
