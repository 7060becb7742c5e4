"""Files with valid checksums from someone who means harm."""

import io
import json
import re
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn
from xxhash import xxh3_64_hexdigest

import torchcask
from tests.cases.programs import CASES
from tests.support.forging import forged, packed, records_of, renamed, setting
from tests.support.processes import command, python
from tests.support.small import both, export, mlp, saved
from torchcask import limits
from torchcask.operators.policy import TORCH_NAMESPACES, is_listed

X = torch.ones(2, 4)
LOADERS = [
    torchcask.load,
    lambda file, **options: torchcask.load_exported(file, **options).module(),
]
each_loader = pytest.mark.parametrize("load", LOADERS)


def calling(name, schema, *args):
    """A file whose activation is this call."""

    def edit(program):
        program["operators"][1] = [name, schema]
        program["graph"]["nodes"][1][2] = list(args)

    return forged(mlp(), program=edit)


@each_loader
@pytest.mark.parametrize(
    "name",
    [
        "aten::from_file", "aten::save", "aten::_print", "aten::manual_seed",
        "debugprims::load_tensor", "prim::Print", "prim::PythonOp", "prim::rpc_sync",
        "mkldnn::data_ptr", "c10d::barrier", "_c10d_functional::all_reduce",
        "symm_mem::one_shot_all_reduce", "profiler::_record_function_enter",
        "inductor::resize_storage_bytes_", "aten::_nested_view_from_buffer", "higher_order::print",
        "higher_order::invoke_leaf_function", "python::eval", "python::getattr", "torch::load",
        "aten::hash", "aten::_nested_view_from_jagged",
        "aten::relu from_file", "autograd_function::os:system",
    ],
)  # fmt: skip
def test_operators_that_reach_outside_are_forbidden(load, name):
    with pytest.raises(torchcask.ForbiddenError, match=f"node 'relu'.*allow=\\['{name}'\\]"):
        load(calling(name, None))


@each_loader
def test_a_forbidden_operator_cannot_ride_in_a_higher_order_one(load):
    def edit(program):
        program["operators"][0] = ["aten::_print", "aten::_print(str s) -> ()"]

    data = saved(CASES["effect_token"]()[0])
    assert (
        json.loads(records_of(data)["programs/0.json"])["operators"][0][0] == "case_effects::note"
    )
    with pytest.raises(torchcask.ForbiddenError, match="aten::_print"):
        load(forged(data, program=edit))


@torch.library.custom_op("test_strangers::write", mutates_args=())
def write(x: torch.Tensor, paths: str) -> torch.Tensor:
    return x + len(paths)


@torch.library.custom_op("test_strangers::release", mutates_args=())
def release(x: torch.Tensor, address: int) -> torch.Tensor:
    return x.clone()


write.register_fake(lambda x, paths: torch.empty_like(x))
release.register_fake(lambda x, address: torch.empty_like(x))


@each_loader
def test_another_packages_operators_need_the_option_that_the_message_gives(load):
    data = saved(export(lambda self, x: release(write(x, "ab"), 64), X))
    option = ["test_strangers::release", "test_strangers::write"]
    lying = forged(data, program=setting("operators", 0, 1, to=None))
    for file in (io.BytesIO(data), lying):
        with pytest.raises(torchcask.ForbiddenError, match=re.escape(f"allow={option}")):
            load(file, allow=["test_stranger", "aten"])
    with pytest.raises(torchcask.ForbiddenError, match="node 'release'"):
        load(io.BytesIO(data), allow=["test_strangers::write"])
    for allow in ("test_strangers", option):
        assert torch.equal(load(io.BytesIO(data), allow=allow)(X), X + 2)


def test_every_namespace_of_torchs_is_known_and_its_list_has_no_new_string_takers():
    code = "import torch, torch._dynamo; print(*{s.name for s in torch._C._jit_get_all_schemas()})"
    names = python(code).split()
    assert {name.partition("::")[0] for name in names} <= TORCH_NAMESPACES
    for schema in torch._C._jit_get_all_schemas():
        if is_listed(schema.name):
            texts = {each.name for each in schema.arguments if "str" in str(each.type)}
            assert not {"filename", "path", "file"} & texts


@pytest.mark.parametrize(
    "name",
    ["load_library::__call__", "import_module::os", "loaded_libraries::add", "__class__::__init__"],
)
def test_a_name_cannot_reach_the_methods_of_torch_ops(name):
    with pytest.raises(torchcask.UnknownOperatorError):
        torchcask.load(calling(name, None, ["str", "os"]))


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x, i: torch.ops.aten._unsafe_index(x, [i]),
        lambda self, x, i: torch.ops.aten._unsafe_index_put(x, [i], x[:1]),
        lambda self, x, i: torch.ops.aten._sparse_coo_tensor_unsafe(
            i[None], x[0, :1], [2]
        ).to_dense(),
        lambda self, x, i: torch.ops.aten.sparse_coo_tensor.indices_size(
            i[None], x[0, :1], [2], layout=torch.sparse_coo
        ).to_dense(),
    ],
)
def test_operators_that_skip_a_bounds_check_get_one(forward):
    ep = export(forward, X, torch.tensor([1]))
    for module in both(ep):
        assert torch.equal(module(X, torch.tensor([1])), ep.module()(X, torch.tensor([1])))
        with pytest.raises((IndexError, torchcask.InputError)):
            module(X, torch.tensor([10**9]))


@each_loader
def test_reshape_alias_cannot_see_past_its_storage(load):
    schema = str(torch.ops.aten._reshape_alias.default._schema)
    module = load(
        calling("aten::_reshape_alias", schema, "linear", ["list", [1000, 4]], ["list", [4, 1]])
    )
    with pytest.raises(RuntimeError, match="out of bounds"):
        module(X)


@each_loader
@pytest.mark.parametrize(
    ("keys", "value"),
    [
        ((2,), [5, 4]),
        ((4,), [4, 2]),
        ((4,), [-4, 1]),
        ((5,), 1),
        ((5,), -1),
        ((3,), 9),
        ((3,), -1),
        ((1,), "float64"),
        ((2,), [2**62, 2**62]),
        ((4,), [1]),
    ],
)
def test_every_view_is_checked_against_its_storage(load, keys, value):
    with pytest.raises(torchcask.InvalidError):
        load(forged(mlp(), manifest=setting("tensors", 0, 0, *keys, to=value)))


@each_loader
@pytest.mark.parametrize("name", ["sparse_coo_buffer", "sparse_csr_buffer"])
@pytest.mark.parametrize("index", [4, -1])
def test_every_sparse_index_is_checked(load, name, index):
    records = records_of(saved(CASES[name]()[0]))
    records["storages/0"] = index.to_bytes(8, "little", signed=True) + records["storages/0"][8:]
    with pytest.raises(torchcask.InvalidError, match="weight 'edges'"):
        load(packed(records))


@each_loader
@pytest.mark.parametrize(
    "name",
    [
        "forward",
        "_parameters.x",
        "0.training",
        "__class__.x",
        "0._forward_hooks",
        "to",
        "0",
        "a..b",
    ],
)
def test_no_weight_replaces_an_attribute_of_a_module(load, name):
    error = torchcask.InvalidError if name in ("0", "a..b") else torchcask.ForbiddenError
    owner = name.rpartition(".")[0]
    added = [[0, owner]] if owner.startswith("_") else []
    data = forged(mlp(), manifest=lambda manifest: manifest["modules"].extend(added)).getvalue()
    with pytest.raises(error):
        load(renamed(data, "0.weight", name))


def test_no_text_from_the_file_is_run_imported_or_unpickled(tmp_path):
    """Each string in turn becomes an attack, and a hook watches for it in all that Python does."""
    names = [
        "cond_with_parameters",
        "keyword_and_nested_inputs",
        "refuses_the_untraced_branch",
        "dict_with_enum_keys",
        "registered_dataclass_output",
        "unregistered_namedtuple_output",
        "string_device_and_empty_list_arguments",
    ]
    count = 0
    for name in names:
        ep, calls = CASES[name]()
        data = saved(ep)
        torch.save(calls[0], tmp_path / name)
        found = set()
        for record, content in records_of(data).items():
            if record.endswith(".json"):
                _strings(json.loads(content), found)
        for old in sorted(found):
            for new in ("this", 'a", MARK(), "', "a', MARK(), '", "a=MARK()", "a\nMARK()#"):
                (tmp_path / f"{name}.{(count := count + 1)}").write_bytes(
                    renamed(data, old, new).getvalue()
                )
    code = """
        import builtins, pathlib, torch, torch._dynamo, torchcask
        folder = pathlib.Path(sys.argv[1])
        files = {file: torch.load(file.with_suffix("")) for file in folder.glob("*.*")}
        seen, loaded = [], 0
        builtins.MARK = lambda: seen.append(file)
        def watch(event, args):
            if event == "pickle.find_class" or (event == "import" and args[0] == "this"):
                seen.append((event, file))
        sys.addaudithook(watch)
        for file, (args, kwargs) in files.items():
            for load in torchcask.load, torchcask.load_exported:
                try:
                    module = load(file)
                except torchcask.CaskError:
                    continue
                loaded += 1
                try:
                    module = module.module() if load is torchcask.load_exported else module
                    module(*args, **kwargs)
                except Exception:
                    pass
        print(seen, loaded > len(files) / 4)
    """
    assert python(code, tmp_path) == "[] True"


def _strings(value, found):
    if isinstance(value, str):
        found.add(value)
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            _strings(item, found)


def test_a_context_can_hold_only_passive_dataclasses():
    data = saved(CASES["tensor_subclass_weight"]()[0])
    for context, error in (
        (["global", "os", "system"], torchcask.UnknownClassError),
        (["dataclass", ["global", "subprocess", "Popen"], [], []], torchcask.InvalidError),
    ):
        with pytest.raises(error, match="class"):
            torchcask.load(forged(data, manifest=setting("tensors", 2, 0, 7, to=context)))


@pytest.mark.parametrize(
    "place", ["../outside", "/etc/passwd", "records/../../outside", "records\\..\\x", "outside"]
)
def test_no_record_leaves_its_folder(path, place):
    torchcask.save(mlp(), path, layout="directory")
    records = json.loads((path / "torchcask.json").read_bytes())["records"]
    records[0][2] = place
    index = json.dumps(records)
    (path / "torchcask.json").write_text(
        f'{{"torchcask":1,"checksum":"{xxh3_64_hexdigest(index.encode())}","records":{index}}}'
    )
    with pytest.raises(torchcask.InvalidError, match="path"):
        torchcask.open(path)


def test_messages_carry_no_control_characters():
    with pytest.raises(torchcask.InvalidError) as caught:
        torchcask.load(calling("aten::relu", "aten::relu(Tensor \x1b[2J\n) -> Tensor"))
    assert str(caught.value).isprintable()


def nested(depth, wrap, value):
    return nested(depth - 1, wrap, wrap(value)) if depth else value


def bomb(compression, claimed):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as archive:
        archive.writestr("torchcask.json", bytes(300 << 20))
        archive.filelist[0].file_size = claimed
    return file


def with_record(name, data):
    return packed({**records_of(saved(mlp())), name: data})


def with_size(expression):
    return forged(mlp(), program=setting("ranges", to=[[expression, 0, 5]]))


def add_deep_names(manifest):
    manifest["weights"] += [[f"m{n}{'.a' * 250}.w", "parameter", 1] for n in range(4000)]


def add_many_modules(manifest):
    manifest["modules"] += [[0, f"m{number}"] for number in range(limits.MAX_SUBMODULES)]


def forged_format_1(**edits):
    frozen = Path(__file__).parent.parent / "frozen/format-1/torch-2.13/plain.json.cask"
    file = forged(frozen.read_bytes(), **edits)
    file.getbuffer()[8] = 1  # the header's version
    return file


def keyed(length, leaves):
    inner = {"kind": "list", "children": [{}] * leaves}
    return {"kind": "dict", "keys": [["str", "k" * length]], "children": [inner]}


PAST_A_LIMIT = {
    "argument": lambda: calling("python::neg", None, nested(100, lambda v: ["list", [v]], 1)),
    "json": lambda: with_record("programs/0.json", b'{"guards":[' + b'["call","neg",[' * 10**6),
    "items": lambda: with_record(
        "programs/0.json", b'{"guards":[' + b"1," * limits.MAX_METADATA_ITEMS + b"1]}"
    ),
    "bytes": lambda: with_record("manifest.json", bytes(limits.MAX_METADATA_BYTES + 1)),
    "expression": lambda: forged(
        mlp(), program=setting("guards", to=[["call", "add", [1] * 5000]])
    ),
    "power": lambda: forged(
        mlp(), program=setting("guards", to=[nested(5, lambda v: ["call", "pow", [v, 99]], 9)])
    ),
    "exponent": lambda: with_size(["call", "pow", [3, ["call", "add", [10**9, 1]]]]),
    "symbolic exponent": lambda: with_size(["call", "pow", [3, ["call", "max", [10**9, "s0"]]]]),
    "shift": lambda: with_size(["call", "lshift", [1, 10**12]]),
    "product of sums": lambda: with_size(
        ["call", "mul", [["call", "add", [f"s{n}", 1]] for n in range(40)]]
    ),
    "submodules": lambda: forged(mlp(), manifest=add_many_modules),
    "submodules of format 1": lambda: forged_format_1(manifest=add_deep_names),
    "long key": lambda: forged(mlp(), program=setting("convention", "outputs", to=keyed(10**5, 1))),
    "many keys": lambda: forged(
        mlp(), program=setting("convention", "outputs", to=keyed(4000, 10**4))
    ),
    "stacks": lambda: forged(
        mlp(),
        details=setting("sources", to=[[None, "f" * 10**6, 1, "g"], *[[0, "f", 1, "g"]] * 99]),
    ),
    "name": lambda: renamed(mlp(), "0.weight", "a." * 300 + "b"),
    "rank": lambda: forged(mlp(), manifest=setting("tensors", 0, 0, 2, to=[1] * 100)),
    "inflation": lambda: bomb(zipfile.ZIP_BZIP2, 300 << 20),
}


def test_past_a_limit_a_file_is_refused_in_little_memory(tmp_path):
    for name, make in PAST_A_LIMIT.items():
        (tmp_path / name).write_bytes(make().getvalue())
    (tmp_path / "lying").write_bytes(bomb(zipfile.ZIP_BZIP2, 1000).getvalue())
    code = """
        import torchcask
        for name in sys.argv[2:]:
            try:
                torchcask.open(f"{sys.argv[1]}/{name}").verify()
            except torchcask.CaskError as error:
                print(type(error).__name__)
        peak = next(line for line in open("/proc/self/status") if "VmHWM" in line)
        print(int(peak.split()[1]) < 200_000)
    """
    assert python(code, tmp_path, *PAST_A_LIMIT, "lying").split() == ["LimitError"] * len(
        PAST_A_LIMIT
    ) + ["DamagedError", "True"]


def test_a_listing_or_drawing_that_repeats_one_long_type_is_refused(tmp_path):
    def repeat_node(program):
        program["graph"]["nodes"] += [[f"n{at}", 1, ["linear"]] for at in range(5000)]

    def describe_them(details):
        size = ["call", "max", [10**17] * 1000]
        details["types"].append(["tensor", "float32", [size], [1]])
        details["graphs"][0]["notes"][-1:-1] = [[len(details["types"]) - 1]] * 5000

    data = forged(mlp(), program=repeat_node, details=describe_them).getvalue()
    (tmp_path / "m").write_bytes(data)
    for line in (["inspect", "m", "--graph"], ["view", "m", "--output", "m.html"]):
        assert "past the limit" in command(*line, cwd=tmp_path).stderr


def test_save_applies_the_limits_too():
    with pytest.raises(torchcask.LimitError, match="nesting"):
        saved(export(lambda self, x: nested(70, lambda v: [v], x), X))
    with pytest.raises(torchcask.LimitError, match="length"):
        saved(export(lambda self, x: x, X, **{"w" * 5000: nn.Buffer(X)}))
