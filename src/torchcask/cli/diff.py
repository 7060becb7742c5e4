"""What differs between two files. Layouts, versions and source locations do not count."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence

from torchcask.archive.store import Store
from torchcask.cli.line_diff import changed_lines
from torchcask.cli.models import spell_instance
from torchcask.cli.report import program_lines
from torchcask.cli.state_diff import state_differences
from torchcask.cli.summary import describe, listing, program_summary
from torchcask.cli.weight_diff import weight_differences
from torchcask.limits import limited_text
from torchcask.records.interface import Progress
from torchcask.schema.manifest import Module, extension_record, file_record, module_paths
from torchcask.schema.model import Model

_MOST_LINES = 200


def differences(old: Store, new: Store, progress: Progress) -> Iterator[str]:
    yield from _titled("metadata", _changed_lines(_metadata_lines(old), _metadata_lines(new)))
    yield from _program_differences(old, new)
    yield from _titled("state", _shortened(state_differences(old.state(), new.state())))
    yield from _titled("modules", _shortened(_module_differences(old, new)))
    yield from _titled("modes", _shortened(_changes(_modes(old), _modes(new))))
    yield from _titled("files", _changes(_file_digests(old), _file_digests(new)))
    yield from _titled("extensions", _changes(_extension_digests(old), _extension_digests(new)))
    yield from _titled("weights", weight_differences(old, new, progress))


def _titled(title: str, lines: Iterable[str]) -> Iterator[str]:
    for index, line in enumerate(lines):
        if not index:
            yield f"{title}:"
        yield f"  {line}"


def _shortened(lines: Iterator[str]) -> Iterator[str]:
    yield from itertools.islice(lines, _MOST_LINES)
    rest = sum(1 for _ in lines)
    if rest:
        yield f"... and {rest:,} more lines"


def _changed_lines(old: list[str], new: list[str], context: int = 0) -> Iterator[str]:
    if old != new:
        yield from _shortened(changed_lines(old, new, context))


def _changes(old: Mapping[str, object], new: Mapping[str, object]) -> Iterator[str]:
    for name in {**old, **new}:
        if name not in new:
            yield f"{name}: removed"
        elif name not in old:
            yield f"{name}: added"
        elif old[name] != new[name]:
            yield f"{name}: changed"


def _metadata_lines(store: Store) -> list[str]:
    metadata = store.manifest.metadata
    return [f"{key}: {json.dumps(metadata[key], sort_keys=True)}" for key in sorted(metadata)]


def _program_differences(old: Store, new: Store) -> Iterator[str]:
    before = dict.fromkeys(entry.name for entry in old.manifest.programs)
    after = dict.fromkeys(entry.name for entry in new.manifest.programs)
    for change in _changes(before, after):
        yield f"program {change}"
    for name in filter(after.__contains__, before):
        signatures = _changed_lines(_signature(old, name), _signature(new, name))
        yield from _titled(f"signature of {name}", signatures)
        old_code = list(listing(old, name, with_types=False))
        new_code = list(listing(new, name, with_types=False))
        yield from _titled(f"graph of {name}", _changed_lines(old_code, new_code, context=2))


def _signature(store: Store, name: str) -> list[str]:
    """Without the spaces that align its columns."""
    lines = program_lines(program_summary(store, name, describe(store, name)))
    return [" ".join(line.split()) for line in lines]


def _module_differences(old: Store, new: Store) -> Iterator[str]:
    """Only a model stores its layers and their settings."""
    before = _modules(old)
    after = _modules(new)
    for path in {**before, **after} if before and after else ():
        was = before.get(path, "nothing")
        now = after.get(path, "nothing")
        if was != now:
            yield f"{path or '(root)'}: {was} -> {now}"


def _modules(store: Store) -> dict[str, str]:
    model = store.program(store.first_program()) if store.manifest.programs else None
    if not isinstance(model, Model):
        return {}
    spelled = [spell_instance(model, instance) for instance in model.instances]
    paths = module_paths(store.manifest.modules)
    return {path: spelled[row] for path, row in zip(paths, model.modules, strict=True)}


def _modes(store: Store) -> dict[str, None]:
    return dict.fromkeys(limited_text("the modes", _mode_lines(store.manifest.modules)))


def _mode_lines(modules: Sequence[Module]) -> Iterator[str]:
    """One for each module whose stored training flag is not its parent's."""
    for module in modules:
        inherited = None if module.parent is None else modules[module.parent].training
        if module.training != inherited:
            mode = {True: "train()", False: "eval()", None: "the graph's mode"}[module.training]
            names = []
            while module.parent is not None:
                names.append(module.name)
                module = modules[module.parent]
            yield f"{mode} on {'.'.join(reversed(names)) or 'the root'}"


def _digest(store: Store, record: str) -> bytes:
    digest = hashlib.sha256()
    for block in store.stream(record):
        digest.update(block)
    return digest.digest()


def _file_digests(store: Store) -> dict[str, bytes]:
    files = enumerate(store.manifest.files)
    return {file.name: _digest(store, file_record(index)) for index, file in files}


def _extension_digests(store: Store) -> dict[str, list[bytes]]:
    return {
        each.name: [
            _digest(store, extension_record(index, part)) for part in range(len(each.sizes))
        ]
        for index, each in enumerate(store.manifest.extensions)
        if not each.required
    }
