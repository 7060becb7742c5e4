"""What differs between two files. Layouts, versions and source places do not count."""

import difflib
import itertools
import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from msgspec.structs import replace

from torchcask.archive.contents import AnyProgram
from torchcask.archive.reading import Archive
from torchcask.cli.elements import blocks, numbers, raw_elements
from torchcask.cli.listing import listing
from torchcask.cli.summary import describe_program, describe_weights, program_lines
from torchcask.records.interface import Progress
from torchcask.schema.manifest import Manifest, View, Weight

_MOST_LINES = 200


def differences(old: Archive, new: Archive, progress: Progress) -> Iterator[str]:
    yield from _titled("metadata", _changed_lines(_metadata_lines(old), _metadata_lines(new)))
    for name in {**dict.fromkeys(old.programs), **dict.fromkeys(new.programs)}:
        if name in old.programs and name in new.programs:
            yield from _program_differences(name, old.programs[name], new.programs[name])
        else:
            yield f"program {name}: {'removed' if name in old.programs else 'added'}"
    yield from _titled("weights", _weight_differences(old, new, progress))


def _titled(title: str, lines: Iterable[str]) -> Iterator[str]:
    for at, line in enumerate(lines):
        if not at:
            yield f"{title}:"
        yield f"  {line}"


def _metadata_lines(archive: Archive) -> list[str]:
    return [
        f"{key}: {json.dumps(value, sort_keys=True)}"
        for key, value in sorted(archive.metadata.items())
    ]


def _changed_lines(old: list[str], new: list[str], context: int = 0) -> Iterator[str]:
    if old != new:
        lines = itertools.islice(difflib.unified_diff(old, new, n=context, lineterm=""), 2, None)
        shown = (line for line in lines if context or not line.startswith("@@"))
        yield from itertools.islice(shown, _MOST_LINES)
        if rest := sum(1 for _ in shown):
            yield f"... and {rest:,} more lines"


def _program_differences(name: str, old: AnyProgram, new: AnyProgram) -> Iterator[str]:
    def signature(program: AnyProgram) -> list[str]:
        return [" ".join(line.split()) for line in program_lines(describe_program(program))]

    yield from _titled(f"signature of {name}", _changed_lines(signature(old), signature(new)))
    yield from _titled(
        f"graph of {name}", _changed_lines(list(listing(name, old)), list(listing(name, new)), 2)
    )


def _weight_differences(old: Archive, new: Archive, progress: Progress) -> Iterator[str]:
    before, after = (
        {w.name: (w, facts) for w, facts in zip(m.weights, describe_weights(m), strict=True)}
        for m in (old.manifest, new.manifest)
    )
    compared: dict[tuple[int, int], list[str]] = {}
    for name in before | after:
        if name not in before or name not in after:
            facts = (before.get(name) or after[name])[1]
            change = "removed" if name in before else "added"
            yield f"{name}: {change}, {facts['dtype']}{facts['shape']}"
            continue
        (one, was), (other, now) = before[name], after[name]
        keys = ("role", "dtype", "shape", "device", "tied_to", "shares_memory_with")
        found = [
            f"{key.replace('_', ' ')} {was[key]} -> {now[key]}"
            for key in keys
            if was[key] != now[key]
        ]
        if _settings(old.manifest, one.tensor) != _settings(new.manifest, other.tensor):
            found.append("its kind, settings or requires_grad changed")
        if (one.tensor, other.tensor) not in compared:
            compared[one.tensor, other.tensor] = _compare_tensors(old, one, new, other)
        progress(was["bytes"])
        if found := found + compared[one.tensor, other.tensor]:
            yield f"{name}: {'; '.join(found)}"


def _settings(manifest: Manifest, row: int) -> Any:
    """All of a tensor but its elements, its dtype and its shape."""
    tensor = manifest.tensors[row]
    if isinstance(tensor.form, View):
        return tensor.requires_grad
    parts = [_settings(manifest, part) for part in tensor.form.parts]
    return tensor.requires_grad, parts, repr(replace(tensor.form, dtype="", shape=(), parts=()))


def _compare_tensors(old: Archive, one: Weight, new: Archive, other: Weight) -> list[str]:
    firsts, seconds = old.manifest.views(one.tensor), new.manifest.views(other.tensor)
    if [view.shape for view in firsts] != [view.shape for view in seconds]:
        return [] if len(firsts) == len(seconds) == 1 else ["its parts have other shapes"]
    found = []
    for at, (first, second) in enumerate(zip(firsts, seconds, strict=True)):
        devices = (
            old.manifest.storages[first.storage].device,
            new.manifest.storages[second.storage].device,
        )
        if "meta" not in devices and (line := _compare_views(old, first, new, second)):
            found.append(f"part {at}: {line}" if len(firsts) > 1 else line)
    return found


def _compare_views(old: Archive, first: View, new: Archive, second: View) -> str | None:
    alike = len({(view.dtype, view.conjugate, view.negative) for view in (first, second)}) == 1
    count, largest, moved, size = 0, 0.0, 0.0, 0.0
    for one, other in zip(
        blocks(raw_elements(old, first)), blocks(raw_elements(new, second)), strict=True
    ):
        same_bits = alike and one.tobytes() == other.tobytes()
        with np.errstate(all="ignore"):
            before = numbers(one, first)
            after = before if same_bits else numbers(other, second)
            size += 0.0 if before is None else float(np.vdot(before, before).real)
            if same_bits:
                continue
            if before is None or after is None:
                count += int((one != other).sum()) if alike else len(one)
                largest = math.nan
                continue
            differs = (
                one != other if alike else (before != after) & ~(np.isnan(before) & np.isnan(after))
            )
            change = np.abs(after[differs] - before[differs])
            count, moved = count + len(change), moved + float(change @ change)
            largest = float(np.maximum(largest, change.max(initial=0.0)))
    if not count:
        return None
    relative = (
        f", {math.sqrt(moved / size):.3g} of its norm in all"
        if size > 0 and math.isfinite(moved + size)
        else ""
    )
    by = "" if math.isnan(largest) else f", by at most {largest:.3g}{relative}"
    return f"{count:,} of {math.prod(first.shape):,} elements differ{by}"
