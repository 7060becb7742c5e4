"""What `inspect` tells: first as plain data, and then as text."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torchcask.archive.contents import AnyProgram
from torchcask.archive.reading import Archive
from torchcask.cli.listing import spell_method, spell_type
from torchcask.cli.terminal import byte_size, table
from torchcask.limits import limited_text
from torchcask.operators.policy import TORCH_NAMESPACES, is_listed
from torchcask.schema import program as p
from torchcask.schema.arguments import Global, Member, Settings, spell_argument
from torchcask.schema.expressions import spell, terms
from torchcask.schema.manifest import Manifest, Subclass

_MOST_MODULES = 24


def summarize(archive: Archive) -> dict[str, Any]:
    manifest = archive.manifest
    return {
        "file": archive.name,
        "layout": archive.layout,
        "encoding": archive.encoding,
        "format_version": archive.format_version,
        "torchcask_version": manifest.torchcask_version,
        "torch_version": manifest.torch_version,
        "metadata": manifest.metadata,
        "programs": {name: describe_program(each) for name, each in archive.programs.items()},
        "weight_bytes": sum(storage.size for storage in manifest.storages),
        "weights": describe_weights(manifest),
        "files": {file.name: file.size for file in manifest.files},
        "needs": _needs(archive),
    }


def describe_program(program: AnyProgram) -> dict[str, Any]:
    found: dict[str, Any] = {"kind": "export" if isinstance(program, p.Program) else "script"}
    if isinstance(program, p.Program):
        used = [node.operator for node in program.nodes() if node.operator != p.FETCH]
        found |= _signature(program)
    else:
        used = [each.operator for _, _, body in program.bodies() for each in body.walk()]
        found["methods"] = [spell_method(method, program) for method in program.root.methods]
    counts = Counter(program.operators[index].name for index in used)
    return found | {
        "nodes": len(used),
        "operators": dict(counts.most_common()),
        "opset_version": program.opset_version,
    }


def _signature(program: p.Program) -> dict[str, Any]:
    convention = program.convention
    positional = convention.inputs.children[0].count_leaves()
    paths = [path for name, tree in convention.parameters() for path in tree.leaf_paths(name)]
    inputs = [
        {"name": path, "type": spell_type(each.type), "keyword": at >= positional}
        for at, (path, each) in enumerate(zip(paths, program.user_inputs(), strict=True))
    ]
    names = iter(convention.outputs.leaf_paths("out"))
    outputs = [
        {"name": next(names, f"gradient of {each.target}"), "type": spell_type(each.type)}
        for each in program.outputs
        if each.is_returned
    ]
    types = [each.type for each in program.user_inputs()]
    sizes = [size for tensor in map(p.tensor_type, types) if tensor for size in tensor.shape]
    integers = [each.expression for each in types if isinstance(each, p.SymbolicType)]
    shown = {*sizes, *integers, *(term for size in sizes for term in terms(size))}
    # A size whose range starts at 2 may also be 0 or 1.
    ranges = {
        spell(r.expression): [
            0 if r.expression in sizes and r.lower in (1, 2) else _bound(r.lower),
            _bound(r.upper),
        ]
        for r in program.ranges
        if r.expression in shown
    }
    return {
        "inputs": inputs,
        "outputs": outputs,
        "returns": convention.outputs.cls.name
        if convention.outputs.cls
        else convention.outputs.kind,
        "ranges": ranges,
        "guards": list(
            limited_text("the guards", (spell(guard, paths) for guard in program.guards))
        ),
        "writes": [each.target for each in program.outputs if each.role in p.MUTATIONS],
    }


def _bound(bound: Any) -> Any:
    return bound if isinstance(bound, int | None) else spell_argument(bound)


def describe_weights(manifest: Manifest) -> list[dict[str, Any]]:
    """`stored_bytes` counts each storage for the first weight on it."""
    tensors: dict[int, str] = {}
    storages: dict[int, str] = {}
    found = []
    for weight in manifest.weights:
        form, name = manifest.tensors[weight.tensor].form, weight.name
        used = list(dict.fromkeys(view.storage for view in manifest.views(weight.tensor)))
        owners = [storages.setdefault(storage, name) for storage in used]
        found.append(
            {
                "name": name,
                "role": weight.role,
                "dtype": form.dtype,
                "shape": list(form.shape),
                "device": manifest.storages[used[0]].device if used else "cpu",
                "bytes": manifest.nbytes(weight.tensor),
                "stored_bytes": sum(manifest.storages[s].size for s in used if storages[s] == name),
                "tied_to": None
                if tensors.setdefault(weight.tensor, name) == name
                else tensors[weight.tensor],
                "shares_memory_with": next((owner for owner in owners if owner != name), None),
            }
        )
    return found


def _classes(value: Any) -> Iterator[Global]:
    """Those that a subclass, a tree or an argument names."""
    if isinstance(value, Global | Member):
        yield value if isinstance(value, Global) else value.enum
    parts = [*getattr(value, "items", ())]
    if isinstance(value, Settings):
        parts.append(value.cls)
    elif isinstance(value, Subclass):
        parts = [value.cls, value.context]
    elif isinstance(value, p.Tree):
        parts = [value.cls, *value.keys, *value.children]
    for part in parts:
        yield from _classes(part)


def _needs(archive: Archive) -> dict[str, list[str]]:
    def packages(values: list[Any]) -> set[str]:
        names = {cls.module.partition(".")[0] for value in values for cls in _classes(value)}
        return names - {"torch", "builtins"}

    programs = list(archive.programs.values())
    operators = [operator for program in programs for operator in program.operators]
    conventions = [program.convention for program in programs if isinstance(program, p.Program)]
    needed = packages([tensor.form for tensor in archive.manifest.tensors])
    return {
        "packages": ["torch", *["onnx"] * (archive.encoding == "protobuf"), *sorted(needed)],
        "operator_namespaces": sorted({each.namespace for each in operators} - TORCH_NAMESPACES),
        "optional_packages": sorted(
            packages([t for c in conventions for t in (c.inputs, c.outputs)]) - needed
        ),
        "allow": sorted({each.name for each in operators if not is_listed(each.name)}),
    }


def summary_lines(summary: dict[str, Any], all_weights: bool) -> Iterator[str]:
    yield "{file}: {layout}, {encoding}, format {format_version}".format(**summary)
    yield "  saved by torchcask {torchcask_version} with torch {torch_version}".format(**summary)
    for name, program in summary["programs"].items():
        yield ""
        kind = "exported" if program["kind"] == "export" else "TorchScript"
        yield f"program {name} ({kind}, {program['nodes']:,} nodes)"
        yield from program_lines(program)
        yield from _wrapped(
            "operators", [f"{op} {count}" for op, count in program["operators"].items()]
        )
    yield ""
    yield from _weight_lines(summary["weights"], summary["weight_bytes"], all_weights)
    if summary["files"]:
        yield from ("", "files")
        yield from table([(k, byte_size(size)) for k, size in summary["files"].items()], right=[1])
    needs = summary["needs"]
    rows = [
        ("packages", needs["packages"], ""),
        ("operators from", needs["operator_namespaces"], " (import what defines them)"),
        ("optional", needs["optional_packages"], " (stand-ins replace its classes)"),
        ("allow=", needs["allow"], " (only if you trust the file)"),
    ]
    yield from ("", "a load needs")
    yield from table([(label, ", ".join(names) + note) for label, names, note in rows if names])
    if summary["metadata"]:
        yield from ("", "metadata")
        yield from table(
            [(k, json.dumps(v, ensure_ascii=False)) for k, v in summary["metadata"].items()]
        )


def program_lines(program: dict[str, Any]) -> Iterator[str]:
    """The signature."""
    rows = [("method", method, "") for method in program.get("methods", ())]
    rows += [
        ("input", e["name"] + "=" * e["keyword"], e["type"]) for e in program.get("inputs", ())
    ]
    rows += [("output", each["name"], each["type"]) for each in program.get("outputs", ())]
    for size, (lower, upper) in program.get("ranges", {}).items():
        low, high = ("any" if bound is None else bound for bound in (lower, upper))
        rows.append(("size", size, f"{low} to {high}"))
    rows += [("writes", target, "") for target in program.get("writes", ())]
    rows += [("opset", name, str(version)) for name, version in program["opset_version"].items()]
    yield from table(rows)
    if program.get("returns", "leaf") != "leaf":
        yield f"  out is a {program['returns']}"
    yield from (f"  guard   {guard}" for guard in program.get("guards", ()))


def _wrapped(label: str, items: list[str]) -> Iterator[str]:
    line = f"  {label}:"
    for item in items:
        if len(line) + len(item) > 98:
            yield line
            line = "   "
        line += f" {item},"
    yield line.removesuffix(",")


def _weight_lines(weights: list[dict[str, Any]], total: int, all_weights: bool) -> Iterator[str]:
    dtypes = Counter[str]()
    for weight in weights:
        dtypes[weight["dtype"]] += weight["stored_bytes"]
    listed = ", ".join(f"{dtype} {byte_size(size)}" for dtype, size in dtypes.most_common())
    devices = ", ".join(sorted({weight["device"] for weight in weights}))
    yield f"weights: {len(weights):,}, {byte_size(total)}" + (
        f" ({listed}) on {devices}" if weights else ""
    )
    if all_weights or len(weights) <= _MOST_MODULES:
        rows = [
            (w["name"], w["role"], f"{w['dtype']}{w['shape']}", byte_size(w["bytes"]))
            for w in weights
        ]
    else:
        rows = [_module_row(module, own) for module, own in _by_module(weights).items()]
    yield from table(rows, right=[3])
    for weight in weights:
        if other := weight["tied_to"] or weight["shares_memory_with"]:
            link = "is tied to" if weight["tied_to"] else "shares memory with"
            yield f"  {weight['name']} {link} {other}"


def _module_row(module: str, own: list[dict[str, Any]]) -> tuple[str, str, str, str]:
    count = f"{len(own)} tensor{'s' * (len(own) > 1)}"
    dtypes = "/".join(sorted({weight["dtype"] for weight in own}))
    return module, count, dtypes, byte_size(sum(weight["bytes"] for weight in own))


def _by_module(weights: list[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    """Grouped at the deepest level that still fits a screen."""
    best: dict[str, list[dict[str, Any]]] = {}
    for depth in range(1, 8):
        groups: dict[str, list[dict[str, Any]]] = {}
        for weight in weights:
            groups.setdefault(
                ".".join(weight["name"].split(".")[:-1][:depth]) or "(root)", []
            ).append(weight)
        if best and len(groups) > _MOST_MODULES:
            break
        best = groups
    return best
