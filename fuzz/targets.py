"""Each target makes a file of any bytes, mends its checksums, and reads it in every way.

Nothing but a `CaskError` may come out. What loads is also called: see `calls.py`.
"""

import contextlib
import functools
import io
import json
import re
import struct
import tempfile
import warnings
from base64 import b64encode
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save
from xxhash import xxh3_64_digest, xxh3_64_hexdigest

import torchcask
from fuzz.calls import call_in_a_child
from tests.cases import modules, more_scripts, programs, quantized_scripts, scripts
from tests.support.compact import TABLE, with_table
from tests.support.forging import packed, records_of, with_extension
from tests.support.sharded import grid, save_split
from tests.support.small import mlp, saved, saved_state
from tests.support.states import plain_values
from torchcask.cli.diff import differences
from torchcask.cli.report import summary_lines
from torchcask.cli.summary import listing, summarize
from torchcask.records.packed import FRAMINGS, MAGIC

SEPARATOR = b"\xff\xfe\xfd\xfc"
_FILES = {"labels.txt": "heron,otter", "empty": ""}
_SHARDED_RECORDS = ("extensions/0-0", "manifest.json", "state.json")
_COMPACT_RECORDS = (TABLE, "manifest.json", *(f"storages/{row}" for row in range(1, 6)))
_MLP_CALLS = [((torch.ones(3, 4),), {})]
_EXPORTED = (
    "conjugate_view_buffer", "sparse_csr_buffer", "tensor_subclass_weight", "derived_dimensions",
    "special_float_arguments", "unbacked_nonzero", "refuses_the_untraced_branch",
    "cond_with_parameters", "autocast_region", "auto_functionalized_custom_op", "effect_token",
    "functionalized_input_and_buffer_mutation", "keyword_and_nested_inputs", "dict_with_enum_keys",
    "registered_dataclass_output", "preserved_module_call_signature", "custom_node_metadata",
)  # fmt: skip
_SCRIPTED = (
    "traced_mlp", "loop_and_if", "typed_attributes", "named_tuples", "unions_and_scalars",
    "class_and_enum", "objects_and_with_blocks", "interfaces_and_fork",
    "traced_constants_and_sizes", "lstm", "quantized_trace", "quantized_embeddings",
    "quantized_and_frozen",
)  # fmt: skip
_SCRIPT_CASES = scripts.CASES | more_scripts.CASES | quantized_scripts.CASES
_MODELS = (
    "recurrent_layers", "branches_on_sizes", "follows_dtypes", "tied_and_shared", "containers",
    "regions_without_gradients_or_autocast", "subclasses_of_layers", "parametrized_and_pruned",
    "keeps_a_hidden_state", "passes_a_cache", "keeps_its_backbone_in_eval", "cond", "vmap",
    "custom_gradient", "operators", "structured_arguments", "returns_an_object",
)  # fmt: skip


@functools.cache
def _other_state():
    return torchcask.open(io.BytesIO(saved_state(_states()[0])))


@functools.cache
def _states():
    values = plain_values()
    values["bytes"] = values["bytes"][:-1]
    values["integers"] = values["integers"][:-1]
    model = torch.nn.BatchNorm1d(2)
    tensors = [model.state_dict(), dict(model.named_parameters()), torch.eye(2).to_sparse()]
    return [values, [*tensors, torch.nn.Buffer(torch.ones(1))], *values.values()]


def read(file, calls=None):
    """With `calls`, it also loads the file and makes them."""
    data = file.getvalue()
    with contextlib.suppress(torchcask.CaskError), torchcask.open(file) as archive:
        list(summary_lines(summarize(archive), all_weights=True))
        archive.verify()
        dict(archive.files)
        for name in archive.programs:
            list(listing(archive, name, with_types=True))
            list(archive.kind(name).drawings.get()(archive, name))
        list(differences(archive, _other_state(), lambda _: None))
    with contextlib.suppress(torchcask.CaskError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torchcask.load_state(io.BytesIO(data))
    for loader in _loaders(data) if calls else ():
        with contextlib.suppress(torchcask.CaskError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            call_in_a_child(loader(io.BytesIO(data), allow=programs.NAMESPACES), calls)


def _loaders(data):
    """Those that call nothing themselves. Exporting a model or a script does."""
    try:
        with torchcask.open(io.BytesIO(data)) as archive:
            name = archive.first_program()
            kind = archive.entry(name).kind
            operators = [operator.name for operator in archive.program(name).operators]
    except torchcask.CaskError:
        return [torchcask.load_exported, torchcask.load]
    default = functools.partial(torchcask.load, restore_shapes=True)
    if kind != "script":
        return [default, torchcask.load_exported] if kind == "export" else [default]
    plain = functools.partial(torchcask.load, jit=False)
    # The interpreter runs a fork on new threads, and a child cannot safely start any: it is forked
    # from a process that has threads, and its address space is limited. That fails on whole files.
    return [plain] if any(each.startswith("prim::fork") for each in operators) else [default, plain]


def record_file(data):
    """A cask or a bare message: as it is, with its footer mended, and with its index mended too."""
    read(io.BytesIO(data), _MLP_CALLS)
    framing = FRAMINGS["protobuf" if data.startswith(b"\x08") else "cask"]
    start = max(data.rfind(b'[["storages'), data.rfind(b'[["frames'))
    if start < 0:
        return
    body = data[: max(start - len(framing.index_prefix(len(data) - start)), 0)]
    indexes = [data[start : -framing.footer_size]]
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        rows = [
            [name, size, at, b64encode(xxh3_64_digest(body[at : at + size])).decode()]
            for name, size, at, _ in json.loads(indexes[0])
        ]
        indexes.append(json.dumps(rows).encode())
    for index in indexes:
        head = body + framing.index_prefix(len(index))
        footer = struct.pack("<QQ8s8s", len(head), len(index), xxh3_64_digest(index), MAGIC)
        read(io.BytesIO(head + index + framing.wrap_footer(footer)), _MLP_CALLS)


def zip_index(data):
    def mended(match):
        return match[1] + xxh3_64_hexdigest(match[3]).encode() + match[2] + match[3] + b"}"

    listing = rb'("checksum":")\w{16}(","records":)(.*\]\])\}'
    read(io.BytesIO(re.sub(listing, mended, data, flags=re.DOTALL)), _MLP_CALLS)


@functools.cache
def _originals(encoding):
    """For the encodings "state" and "model", trees of state and models in JSON."""
    if encoding == "model":
        built = [modules.CASES[name]() for name in _MODELS]
        return [
            (records_of(saved(model, example=first)), [_as_call(second)])
            for model, (first, second, _) in built
        ]
    if encoding == "state":
        return [(records_of(saved_state(state, files=_FILES)), None) for state in _states()]
    built = [programs.CASES[name]() for name in _EXPORTED]
    built += [_SCRIPT_CASES[name]() for name in _SCRIPTED]
    found = [(records_of(saved(program, encoding=encoding)), calls) for program, calls in built]
    extended = with_extension(saved(mlp(), files=_FILES))
    torchcask.convert(io.BytesIO(extended), converted := io.BytesIO(), encoding=encoding)
    return [*found, (records_of(converted.getvalue()), _MLP_CALLS)]


def _as_call(example):
    return ((), example) if isinstance(example, dict) else (example, {})


def _is_metadata(name):
    return not name.startswith(("storages/", "files/", "extensions/"))


def _metadata(encoding, data):
    """The number of an original, and then the records to take the place of its metadata."""
    number, *parts = data.split(SEPARATOR)
    originals = _originals(encoding)
    records, calls = originals[sum(number) % len(originals)]
    read(packed(records | dict(zip(filter(_is_metadata, records), parts, strict=False))), calls)


def _metadata_seeds(encoding):
    return [
        SEPARATOR.join([bytes([at]), *(v for k, v in records.items() if _is_metadata(k))])
        for at, (records, _) in enumerate(_originals(encoding))
    ]


def _file_seeds(*layouts):
    return [saved(mlp(), files=_FILES, layout=layout) for layout in layouts]


def _converted(data):
    for layout in ("cask", "torch", "safetensors"):
        with contextlib.suppress(torchcask.CaskError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torchcask.convert(io.BytesIO(data), result := io.BytesIO(), layout=layout)
            if layout == "cask":
                torchcask.load_state(io.BytesIO(result.getvalue()), device="cpu")


def _checkpoint_seeds():
    values = plain_values()
    values["torch"].remove(torch.channels_last)
    values["bytes"] = values["bytes"][:-2]
    quantized = torch.quantize_per_tensor(torch.ones(2), 0.1, 3, torch.quint8)
    dense = [torch.nn.BatchNorm1d(2).state_dict(), torch.nn.Buffer(torch.ones(3, 3)[:, 1])]
    seeds = []
    for state in (dense, _states()[1], quantized, *values.values()):
        # The old kind of file has no checksums to mend.
        torch.save(state, file := io.BytesIO(), _use_new_zipfile_serialization=False)
        seeds.append(file.getvalue())
    return seeds


def _safetensors(header):
    _converted(len(header).to_bytes(8, "little") + header + bytes(14))


def _safetensors_seeds():
    data = save({"a": torch.ones(1, 3), "b": torch.ones(2).bool()}, {"step": "1"})
    return [data[8:-14]]


@functools.cache
def _sharded():
    """A folder that lasts as long as the process, and the records of its index."""
    folder = tempfile.TemporaryDirectory()
    state = {"a": torch.ones(4, 3), "b": torch.ones(4, 3).half(), "c": [1, (torch.ones(1),)]}
    save_split(state, {"a": grid((4, 3), [1], [2]), "b": grid((4, 3), [2])}, folder.name)
    return folder, records_of(Path(folder.name, "index.cask").read_bytes())


def _shards(data):
    """The records of a sharded checkpoint's index."""
    folder, records = _sharded()
    records = records | dict(zip(_SHARDED_RECORDS, data.split(SEPARATOR), strict=False))
    Path(folder.name, "index.cask").write_bytes(with_table(records, records[TABLE]).getvalue())
    for action in (
        torchcask.load_state,
        lambda src: torchcask.open(src).verify(),
        lambda src: summarize(torchcask.open(src)),
        lambda src: torchcask.convert(src, io.BytesIO()),
        _load_by_rank,
    ):
        with contextlib.suppress(torchcask.CaskError):
            action(folder.name)


def _load_by_rank(src):
    reader = torchcask.distributed.Reader(src)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    state = {"a": torch.zeros(4, 3), "b": torch.zeros(4, 3), "c": None}
    planner.set_up_planner(state, reader.read_metadata())
    try:
        plan = planner.create_local_plan()
    except ValueError:  # torch finds that the state does not fit.
        return
    reader.read_data(reader.prepare_local_plan(plan), planner)


def _shards_seeds():
    return [SEPARATOR.join(_sharded()[1][name] for name in _SHARDED_RECORDS)]


@functools.cache
def _compact_original():
    """A base, and the records of a file over it that has every method and every kind of plane."""
    generator = torch.Generator().manual_seed(0)
    old = [torch.randn(300, generator=generator) for _ in range(3)]
    few_values = torch.arange(32768).remainder(4).byte().index_fill(0, torch.tensor([7]), 99)
    new = [
        old[0],
        old[1] * 1.005,
        old[2] + (torch.arange(300) == 9),
        old[0].repeat(2).bfloat16(),
        few_values,
        torch.arange(32768).remainder(10) == 0,
    ]
    base = saved_state(old)
    return base, records_of(saved_state(new, base=io.BytesIO(base), compress=True))


def _compact(data):
    """The table of a compact file, its manifest, and its storages' records."""
    base, records = _compact_original()
    records = records | dict(zip(_COMPACT_RECORDS, data.split(SEPARATOR), strict=False))
    mended = with_table(records, records[TABLE]).getvalue()
    for action in (
        torchcask.load_state,
        lambda src, base: torchcask.open(src, base=base).verify(),
        lambda src, base: list(summary_lines(summarize(torchcask.open(src)), all_weights=True)),
        lambda src, base: [each[1:] for each in torchcask.open(src, base=base).tensors.values()],
        lambda src, base: torchcask.convert(src, io.BytesIO(), base=base, compress=True),
    ):
        with contextlib.suppress(torchcask.CaskError):
            action(io.BytesIO(mended), base=io.BytesIO(base))


def _compact_seeds():
    return [SEPARATOR.join(_compact_original()[1][name] for name in _COMPACT_RECORDS)]


# Name -> (the target, what makes its seeds).
TARGETS = {
    "record_file": (record_file, lambda: _file_seeds("cask", "protobuf")),
    "zip_index": (zip_index, lambda: _file_seeds("zip", "zip-deflated")),
    "schema": (functools.partial(_metadata, "json"), lambda: _metadata_seeds("json")),
    "model": (functools.partial(_metadata, "model"), lambda: _metadata_seeds("model")),
    "state": (functools.partial(_metadata, "state"), lambda: _metadata_seeds("state")),
    "protobuf": (functools.partial(_metadata, "protobuf"), lambda: _metadata_seeds("protobuf")),
    "shards": (_shards, _shards_seeds),
    "compact": (_compact, _compact_seeds),
    "pickle": (_converted, _checkpoint_seeds),
    "safetensors": (_safetensors, _safetensors_seeds),
}
