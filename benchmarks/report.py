"""The measured figures as Markdown tables, and as a chart."""

from statistics import geometric_mean

from benchmarks.subjects import MODELS, STATE_DICTS, TRACED

TITLES = {
    "minilm": "MiniLM",
    "gpt2": "GPT-2",
    "resnet50": "ResNet-50",
    "smollm2": "SmolLM2",
    "bytes_3g": "3 GB",
    "nodes_20k": "20,000 nodes",
    "tensors_10k": "10,000 tensors",
}
SCRIPT_WAYS = tuple(f"{way} --call --backed" for way in ("script", "shaped", "plain", "jit"))
STATES = {
    "": "warm",
    " --cold": "cold",
    " --backed": "warm, backed memory",
    " --cold --backed": "cold, backed memory",
}
SCALES = {
    "nodes, 2,000 to 20,000": ("nodes_2k", "nodes_20k"),
    "tensors, 1,000 to 10,000": ("tensors_1k", "tensors_10k"),
    "bytes, 300 MB to 3 GB": ("bytes_300m", "bytes_3g"),
}


def seconds(found, way):
    return min(s["seconds"] for s in found["samples"].get(way) or [found[way]])


def peak(found, way):
    return max(s["peak"] for s in found["samples"].get(way) or [found[way]])


def first_result(found, way):
    return min(s["seconds"] + s["first_call"] for s in found["samples"][way])


def ms(way, label, measure=seconds):
    return f"{label}, ms", lambda found: measure(found, way) * 1e3


def ratio(one, other, label, measure=seconds):
    return f"**{label}**", lambda found: measure(found, one) / measure(found, other)


def gain(label, measure):
    return label, lambda found: measure(found, "pt2 --call") - measure(found, "load --call")


def sections(results):
    """Each one's title, subjects and rows."""
    yield "Loading, warm page cache", MODELS, [
        ms("pt2 --call", "`torch.export.load(...).module()`"),
        ms("safetensors", "safetensors, weights only"),
        ms("limit", "the machine's limit"),
        ms("load --call", "`load`"),
        ms("mapped --call", "`load(mmap=True)`"),
        ratio("pt2 --call", "load --call", "torch ÷ `load`"),
        ratio("pt2 --call", "mapped --call", "torch ÷ mapped"),
        ratio("load --call", "safetensors", "`load` ÷ safetensors"),
    ]  # fmt: skip
    yield "Models", MODELS, [
        ms("model --backed", "`load`, backed memory"),
        ratio("model --backed", "load --backed", "÷ the exported program's"),
        ms("model_mapped --call", "`load(mmap=True)`"),
        ratio("model_mapped --call", "mapped --call", "mapped ÷ the exported program's"),
        ms("model_call", "a call"),
        ratio("model_call", "original_call", "÷ the eager model's"),
        ratio("model_call", "original_call", "peak tensor memory ÷ the eager model's", peak),
        ms("model_save", "`save(example=...)`"),
        ratio("model_save", "export", "÷ one `torch.export.export`"),
    ]  # fmt: skip
    yield "Time to the first result", MODELS, [
        ms("pt2 --call", "torch", first_result),
        ms("load --call", "`load`", first_result),
        ms("mapped --call", "`load(mmap=True)`", first_result),
        gain("gained by `load` at the end of the load, s", seconds),
        gain("gained by `load` at the first result, s", first_result),
    ]  # fmt: skip
    yield "Loading, cold page cache", MODELS, [
        ms("safetensors --cold", "safetensors, weights only"),
        ms("limit --cold", "the machine's limit"),
        ms("load --cold", "`load`"),
        ms("mapped --cold", "`load(mmap=True)`"),
        ratio("load --cold", "safetensors --cold", "`load` ÷ safetensors"),
    ]  # fmt: skip
    yield "Against the machine's limit", ["bytes_3g"], [
        row
        for flags, state in STATES.items()
        for row in (
            ms(f"limit{flags}", f"the limit, {state}"),
            ms(f"load{flags}", f"`load`, {state}"),
            ratio(f"limit{flags}", f"load{flags}", f"share of the limit's speed, {state}"),
        )
    ]  # fmt: skip
    yield "ExportedPrograms", MODELS, [
        ms("pt2_exported", "`torch.export.load`"),
        ms("exported", "`load_exported`"),
        ratio("pt2_exported", "exported", "torch ÷ `load_exported`"),
    ]  # fmt: skip
    script, shaped, plain, jit = SCRIPT_WAYS
    yield "TorchScript", TRACED, [
        ms(jit, "`torch.jit.load`"),
        ms(script, "`load`"),
        ms(shaped, "`load(restore_shapes=True)`"),
        ms(plain, "`load(jit=False)`"),
        ratio(script, jit, "`load` ÷ torch"),
        ratio(plain, jit, "`load(jit=False)` ÷ torch"),
        ms(jit, "to the first result: torch", first_result),
        ms(script, "to the first result: `load`", first_result),
        ms(plain, "to the first result: `load(jit=False)`", first_result),
        ratio(plain, jit, "to the first result: `load(jit=False)` ÷ torch", first_result),
        ms("plain_call", "a later call with `jit=False`"),
        ratio("plain_call", "untraced_call", "÷ the eager model's"),
        ratio("plain_call", "jit_call", "÷ the JIT's"),
    ]  # fmt: skip
    yield "Saving", MODELS, [
        ms("pt2_save", "`torch.export.save` and an fsync"),
        ms("raw_save", "writing the weights alone, and an fsync"),
        ms("save", "`save`"),
        ratio("pt2_save", "save", "torch ÷ `save`"),
    ]  # fmt: skip
    yield "Loading a state dict", STATE_DICTS, [
        ms("pickle", "`torch.load`"),
        ms("safetensors", "safetensors, `pread`"),
        ms("state", "`load_state`"),
        ratio("state", "pickle", "`load_state` ÷ `torch.load`"),
        ratio("state", "safetensors", "`load_state` ÷ safetensors"),
        ms("pickle_mapped", "`torch.load(mmap=True)`, every page touched"),
        ms("safetensors_mapped", "safetensors, mapped, every page touched"),
        ms("state_mapped", "`load_state(mmap=True)`"),
        ratio("state_mapped", "pickle_mapped", "mapped: ours ÷ `torch.load`"),
        ratio("state_mapped", "safetensors_mapped", "mapped: ours ÷ safetensors"),
    ]  # fmt: skip
    yield "Saving a state dict", STATE_DICTS, [
        ms("pickle_save", "`torch.save` and an fsync"),
        ms("safetensors_save", "safetensors and an fsync"),
        ms("state_save", "`save_state`"),
        ratio("state_save", "pickle_save", "`save_state` ÷ `torch.save`"),
        ratio("state_save", "safetensors_save", "`save_state` ÷ safetensors"),
    ]  # fmt: skip
    yield "Steady calls", MODELS, [
        ms("call", "the loaded module"),
        ratio("call", "eager_call", "÷ the eager model"),
        ratio("call", "pt2_call", "÷ `ep.module()`"),
        ratio("call", "eager_call", "peak tensor memory ÷ the eager model's", peak),
        ratio("call", "pt2_call", "peak tensor memory ÷ `ep.module()`'s", peak),
        ("the same bits from all three", lambda found: "yes" if found["call"]["same"] else "NO"),
    ]  # fmt: skip
    yield "Size and memory", MODELS, [
        ("nodes", lambda found: found["nodes"]),
        ("distinct weights, MB", lambda found: found["weights"] / 1e6),
        ("`.pt2` beyond the weights, MB", lambda f: (f["sizes"][".pt2"] - f["weights"]) / 1e6),
        ("`.cask` beyond the weights, MB", lambda f: (f["sizes"][".cask"] - f["weights"]) / 1e6),
        ("torch's load beyond them, MB", lambda f: (peak(f, "pt2 --call") - f["weights"]) / 1e6),
        ("`load` beyond them, MB", lambda f: (peak(f, "load --call") - f["weights"]) / 1e6),
        ("added by `save`, MB", lambda found: peak(found, "save") / 1e6),
    ]  # fmt: skip
    yield "The command", ["smollm2"], [
        ms("import torch", '`python -c "import torch"`'),
        ms("inspect", "`torchcask inspect`"),
        ratio("inspect", "import torch", "`inspect` ÷ the import"),
    ]  # fmt: skip
    if "old exported" in results["gpt2"]["samples"]:
        yield "Beside the baseline", MODELS, [
            ratio("new load --call", "old load --call", "`load` ÷ the baseline's"),
            ratio("new mapped --call", "old mapped --call", "`load(mmap=True)` ÷ the baseline's"),
            ratio("new exported", "old exported", "`load_exported` ÷ the baseline's"),
        ]  # fmt: skip
        yield "TorchScript beside the baseline", TRACED, [
            ratio(f"new {script}", f"old {script}", "`load` ÷ the baseline's"),
        ]  # fmt: skip
        yield "Large files beside the baseline", ["nodes_20k", "tensors_10k", "bytes_3g"], [
            ratio("new load", "old load", "`load` ÷ the baseline's"),
        ]  # fmt: skip
    if "cuda" in results["gpt2"]["samples"]:
        yield "Loading to CUDA", [*MODELS, "bytes_3g"], [
            ms("safetensors_mapped_cuda", "safetensors, default"),
            ms("safetensors_cuda", "safetensors, `pread`"),
            ms("cuda", "`load`"),
            ratio("cuda", "safetensors_mapped_cuda", "`load` ÷ safetensors, default"),
            ratio("cuda", "safetensors_cuda", "`load` ÷ safetensors, `pread`"),
        ]  # fmt: skip


def spelled(value):
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if value >= 20 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def table(title, head, rows):
    lines = [["", *head], ["---", *["---:"] * len(head)], *rows]
    return f"## {title}\n\n" + "".join(f"| {' | '.join(map(spelled, x))} |\n" for x in lines)


def tables(results):
    parts = []
    for title, names, rows in sections(results):
        has_mean = len(names) > 1 and any(label.startswith("**") for label, _ in rows)
        cells = []
        for label, figure in rows:
            values = [figure(results[name]) for name in names]
            mean = "" if not has_mean or isinstance(values[0], str) else geometric_mean(values)
            cells.append([label, *values, *[mean] * has_mean])
        parts.append(table(title, [*map(TITLES.get, names), *["geometric mean"] * has_mean], cells))
    head = ["`save` time", "`save` memory", "`load` time", "`load` memory"]
    growth = [
        [label, *(_growth(results, pair, w, m) for w in ("save", "load") for m in (seconds, peak))]
        for label, pair in SCALES.items()
    ]
    return "\n".join([*parts, table("Growth for ten times the size", head, growth)])


def _growth(results, pair, way, measure):
    small, large = (measure(results[name], way) for name in pair)
    if measure is peak and small < 1e6:  # within what the allocator had spare
        return f"{small / 1e6:.1f} to {large / 1e6:.1f} MB"
    return large / small


def chart(results, path):
    import matplotlib
    from matplotlib.figure import Figure

    ways = {
        "pt2 --call": ("torch.export.load(...).module()", "#9a9a9a"),
        "safetensors": ("safetensors (weights only)", "#d9a441"),
        "load --call": ("torchcask.load", "#2a6fb0"),
        "mapped --call": ("torchcask.load(mmap=True)", "#7db4e0"),
    }
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    for at, (way, (label, colour)) in enumerate(ways.items()):
        times = [seconds(results[name], way) * 1e3 for name in MODELS]
        bars = axes.barh([row * 5 + at for row in range(4)], times, color=colour, label=label)
        axes.bar_label(bars, [f"{time:,.0f}" for time in times], padding=3, fontsize=8)
    axes.set_yticks([row * 5 + 1.5 for row in range(4)], [TITLES[name] for name in MODELS])
    axes.set(xlabel="milliseconds to load, in a fresh process", ylim=(19, -1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.08)
    axes.legend(frameon=False, fontsize=9, loc="upper right")
    with matplotlib.rc_context({"svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
