"""What `inspect` tells of a file, as text."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torchcask.cli.terminal import byte_size, shortened, table
from torchcask.kinds import KINDS

Facts = Mapping[str, Any]  # part of what `summarize` returns

_WIDTH = 100
_MOST_MODULES = 24
_DEEPEST_GROUP = 7
_MOST_ROWS = 50


def summary_lines(summary: Facts, all_weights: bool) -> Iterator[str]:
    if summary["converted_from"]:
        yield "{file}: {converted_from}, as `convert` would store it".format(**summary)
    else:
        yield "{file}: {layout}, {encoding}, format {format_version}".format(**summary)
        yield "  saved by torchcask {torchcask_version} with torch {torch_version}".format(
            **summary
        )
        yield "  fingerprint {fingerprint}".format(**summary)
    for name, program in summary["programs"].items():
        yield ""
        yield f"program {name} ({KINDS[program['kind']].title}, {program['nodes']:,} nodes)"
        yield from program_lines(program)
        counts = [f"{operator} {count}" for operator, count in program["operators"].items()]
        if "layers" in program:
            layers = [f"{cls} {count}" for cls, count in program["layers"].items()]
            yield from _wrapped(f"{program['modules']:,} modules", layers)
        if counts:
            yield from _wrapped("operators", counts)
    state = summary["state"]
    if state:
        entries = [(shortened(key), preview) for key, preview in state["entries"]]
        yield from _section(f"state ({state['type']})", entries)
    yield ""
    yield from _weight_lines(summary, all_weights)
    for title in ("shards", "files", "extensions"):
        sizes = [(name, byte_size(size)) for name, size in summary[title].items()]
        yield from _section(title, sizes, right=[1])
    yield from _section("a load needs", _need_rows(summary["needs"], summary["base"]))
    metadata = [
        (shortened(key), shortened(json.dumps(value, ensure_ascii=False)))
        for key, value in summary["metadata"].items()
    ]
    yield from _section("metadata", metadata)


def _section(title: str, rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> Iterator[str]:
    if rows:
        yield ""
        yield title
        yield from table(rows[:_MOST_ROWS], right)
    if len(rows) > _MOST_ROWS:
        yield f"  ... and {len(rows) - _MOST_ROWS:,} more, which --json lists"


def _need_rows(needs: Facts, base: Facts | None) -> list[tuple[str, str]]:
    bases = ["{name}, with the fingerprint {fingerprint}".format(**base)] if base else []
    rows = [
        ("base=", bases, ""),
        ("packages", needs["packages"], ""),
        ("operators from", needs["operator_namespaces"], " (import what defines them)"),
        ("optional", needs["optional_packages"], " (stand-ins replace its classes)"),
        ("allow=", needs["allow"], " (only if you trust the file)"),
    ]
    return [(label, ", ".join(names) + note) for label, names, note in rows if names]


def program_lines(program: Facts) -> Iterator[str]:
    """The signature."""
    for usage in program.get("usages", ()):
        yield f"  {usage['method']}"
        yield from (f"  {line}" for line in program_lines(usage))
    if program.get("untrainable"):
        yield f"  cannot train: {program['untrainable']}"
    rows = [("method", method, "") for method in program.get("methods", ())]
    for each in program.get("inputs", ()):
        name = f"{each['name']}=" if each["keyword"] else each["name"]
        rows.append(("input", name, each["type"]))
    rows += [("output", each["name"], each["type"]) for each in program.get("outputs", ())]
    for size, bounds in program.get("ranges", {}).items():
        lower, upper = ("any" if bound is None else bound for bound in bounds)
        rows.append(("size", size, f"{lower} to {upper}"))
    rows += [("writes", target, "") for target in program.get("writes", ())]
    opsets = program.get("opset_version", {})
    rows += [("opset", name, str(version)) for name, version in opsets.items()]
    yield from table(rows)
    if program.get("returns", "leaf") != "leaf":
        yield f"  out is a {program['returns']}"
    for guard in program.get("guards", ()):
        yield f"  guard   {guard}"


def _wrapped(label: str, items: list[str]) -> Iterator[str]:
    line = f"  {label}:"
    for item in items:
        if len(f"{line} {item},") > _WIDTH:
            yield line
            line = "   "
        line += f" {item},"
    yield line.removesuffix(",")


def _weight_lines(summary: Facts, all_weights: bool) -> Iterator[str]:
    weights = summary["weights"]
    title = "tensors" if summary["state"] else "weights"
    heading = f"{title}: {len(weights):,}, {byte_size(summary['weight_bytes'])}"
    yield f"{heading} {_dtypes_and_devices(weights)}" if weights else heading
    on_meta = sum(weight["stored_bytes"] for weight in weights if weight["device"] == "meta")
    real = summary["weight_bytes"] - on_meta
    stored = summary["weight_bytes_in_file"]
    if stored < real:
        yield f"  stored in {byte_size(stored)}, {stored / real:.1%} of their size"
    if all_weights or len(weights) <= _MOST_MODULES:
        rows = list(map(_weight_row, weights))
    else:
        rows = [_module_row(module, own) for module, own in _by_module(weights).items()]
    yield from table(rows, right=[3])
    for weight in weights:
        if weight["tied_to"]:
            yield f"  {weight['name']} is tied to {weight['tied_to']}"
        elif weight["shares_memory_with"]:
            yield f"  {weight['name']} shares memory with {weight['shares_memory_with']}"


def _dtypes_and_devices(weights: Sequence[Facts]) -> str:
    sizes = Counter[str]()
    for weight in weights:
        sizes[weight["dtype"]] += weight["stored_bytes"]
    dtypes = ", ".join(f"{dtype} {byte_size(size)}" for dtype, size in sizes.most_common())
    devices = ", ".join(sorted({weight["device"] for weight in weights}))
    return f"({dtypes}) on {devices}"


def _weight_row(weight: Facts) -> tuple[str, str, str, str]:
    spelled = f"{weight['dtype']}{weight['shape']}"
    return weight["name"], weight["role"], spelled, byte_size(weight["bytes"])


def _module_row(module: str, own: Sequence[Facts]) -> tuple[str, str, str, str]:
    count = "1 tensor" if len(own) == 1 else f"{len(own)} tensors"
    dtypes = "/".join(sorted({weight["dtype"] for weight in own}))
    return module, count, dtypes, byte_size(sum(weight["bytes"] for weight in own))


def _by_module(weights: Sequence[Facts]) -> dict[str, list[Facts]]:
    """Grouped at the deepest level that still fits a screen."""
    best: dict[str, list[Facts]] = {}
    for depth in range(1, _DEEPEST_GROUP + 1):
        groups: dict[str, list[Facts]] = {}
        for weight in weights:
            *path, _ = weight["name"].split(".")
            groups.setdefault(".".join(path[:depth]) or "(root)", []).append(weight)
        if best and len(groups) > _MOST_MODULES:
            break
        best = groups
    return best
