"""What differs between two files. Layouts, versions and source places do not count."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from torchcask.archive.contents import AnyProgram
from torchcask.archive.reading import Archive
from torchcask.cli.line_diff import changed_lines
from torchcask.cli.listing import listing
from torchcask.cli.summary import describe_program, describe_weights, program_lines
from torchcask.cli.tensor_diff import Pair, compare_views
from torchcask.records.interface import Progress
from torchcask.schema.manifest import Manifest, View, file_record

_MOST_LINES = 200


def differences(old: Archive, new: Archive, progress: Progress) -> Iterator[str]:
    yield from _titled("metadata", _changed_lines(_metadata_lines(old), _metadata_lines(new)))
    for name in {**dict.fromkeys(old.programs), **dict.fromkeys(new.programs)}:
        if name in old.programs and name in new.programs:
            yield from _program_differences(name, old.programs[name], new.programs[name])
        else:
            yield f"program {name}: {'removed' if name in old.programs else 'added'}"
    yield from _titled("files", _file_differences(old, new))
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
        shown = changed_lines(old, new, context)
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


def _file_differences(old: Archive, new: Archive) -> Iterator[str]:
    def digests(archive: Archive) -> dict[str, bytes]:
        found = {}
        for index, file in enumerate(archive.manifest.files):
            digest = hashlib.sha256()
            for block in archive.stream(file_record(index)):
                digest.update(block)
            found[file.name] = digest.digest()
        return found

    before = digests(old)
    after = digests(new)
    for name in before | after:
        if name not in before or name not in after:
            yield f"{name}: {'removed' if name in before else 'added'}"
        elif before[name] != after[name]:
            yield f"{name}: changed"


def _weight_differences(old: Archive, new: Archive, progress: Progress) -> Iterator[str]:
    before, after = (
        {w.name: (w, facts) for w, facts in zip(m.weights, describe_weights(m), strict=True)}
        for m in (old.manifest, new.manifest)
    )
    pairs = {
        name: _pairs(old.manifest, before[name][0].tensor, new.manifest, after[name][0].tensor)
        for name in before.keys() & after.keys()
    }
    every = [pair for found in pairs.values() for pair in found or () if pair]
    changes = dict(compare_views(old, new, every, progress))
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
        parts = pairs[name]
        if parts is None:
            found.append("its parts have other shapes")
        for at, pair in enumerate(parts or ()):
            if pair and pair in changes:
                found.append(f"part {at}: " * (len(parts or ()) > 1) + changes[pair])
        if found:
            yield f"{name}: {'; '.join(found)}"


def _settings(manifest: Manifest, row: int) -> Any:
    """All of a tensor but its elements, its dtype and its shape."""
    tensor = manifest.tensors[row]
    if isinstance(tensor.form, View):
        return tensor.requires_grad
    parts = [_settings(manifest, part) for part in tensor.form.parts]
    return tensor.requires_grad, parts, repr(replace(tensor.form, dtype="", shape=(), parts=()))


def _pairs(old: Manifest, one: int, new: Manifest, other: int) -> list[Pair | None] | None:
    """Each part of two tensors, where both have data. None if the parts do not correspond."""
    firsts = old.views(one)
    seconds = new.views(other)
    if [view.shape for view in firsts] != [view.shape for view in seconds]:
        return [] if len(firsts) == len(seconds) == 1 else None
    return [
        None
        if "meta" in (old.storages[first.storage].device, new.storages[second.storage].device)
        else Pair(first, second)
        for first, second in zip(firsts, seconds, strict=True)
    ]
