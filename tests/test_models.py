"""Real pretrained models, from end to end."""

import copy
import json
import subprocess

import onnx
import pytest
import torch
from torch.utils import _pytree as pytree

import torchcask
from tests.support.browser import chromium
from tests.support.processes import command, python, python_command
from tests.support.servers import Files, counting_proxy, free_port, s3_server
from tests.support.snapshots import traced_shapes

pytestmark = [pytest.mark.slow, pytest.mark.models, pytest.mark.tools]
NAMES = ["minilm", "gpt2", "resnet50", "smollm2", "whisper_tiny", "t5_small"]


class Model:
    def __init__(self, name, folder):
        from tests.cases.models import MODELS

        self.name, self.path = name, folder / "model.cask"
        self.ep, self.calls, self.eager = MODELS[name]()
        torchcask.save(self.ep, self.path)
        with torch.no_grad():
            expected = [(kwargs, dict(self.eager(**kwargs))) for _, kwargs in self.calls]
        torch.save(expected, folder / "calls")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    made = {}

    def model(name):
        if name not in made:
            made[name] = Model(name, tmp_path_factory.mktemp(name))
        return made[name]

    yield model
    for each in made.values():
        each.path.unlink()


CHECK = """
    import torch, torchcask
    module = torchcask.load(sys.argv[1])
    for kwargs, want in torch.load(sys.argv[2]):
        with torch.no_grad():
            out = module(**kwargs)
        assert list(out) == list(want)
        for at, (name, tensor) in enumerate(want.items()):
            assert getattr(out, name) is out[name] is out[at]
            assert torch.equal(out[name].view(torch.uint8), tensor.view(torch.uint8)), name
    print(sorted({"sympy", "torch._dynamo"} & sys.modules.keys()))
"""


@pytest.mark.parametrize("name", NAMES)
def test_the_same_bits_without_transformers_sympy_or_dynamo(models, name):
    model = models(name)
    assert python(CHECK, model.path, model.path.with_name("calls"), barred=["transformers"]) == "[]"
    tensors = {
        t.data_ptr(): t for t in (*model.ep.state_dict.values(), *model.ep.constants.values())
    }
    assert model.path.stat().st_size <= sum(t.nbytes for t in tensors.values()) + 2_000_000
    assert list(torchcask.load(model.path, device="meta").state_dict()) == list(
        model.eager.state_dict()
    )


@pytest.mark.parametrize("name", NAMES)
def test_a_pt2_converts_without_transformers(models, name, tmp_path):
    model = models(name)
    torch.export.save(model.ep, theirs := tmp_path / "model.pt2")
    ours = tmp_path / "model.cask"
    assert command("convert", theirs, ours, barred=["transformers"]).returncode == 0
    assert python(CHECK, ours, model.path.with_name("calls"), barred=["transformers"]) == "[]"
    theirs.unlink()
    ours.unlink()


@pytest.mark.parametrize("name", NAMES)
def test_it_runs_on_meta(models, name):
    model = models(name)
    module = torchcask.load(model.path, device="meta")
    kwargs, want = torch.load(model.path.with_name("calls"))[1]
    out = module(**pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), kwargs))
    assert [(t.is_meta, t.shape) for t in out.values()] == [(True, t.shape) for t in want.values()]


@pytest.mark.parametrize("name", NAMES)
def test_saving_the_loaded_program_gives_the_same_bytes(models, name, path):
    original = models(name).path
    torchcask.save(torchcask.load_exported(original), path)
    assert path.read_bytes() == original.read_bytes()
    path.unlink()


@torch.no_grad()
def test_bfloat16_loaded_as_float32_matches_the_eager_model(models):
    model = models("smollm2")
    module, eager = (
        torchcask.load(model.path, dtype=torch.float32),
        copy.deepcopy(model.eager).float(),
    )
    for _, kwargs in model.calls:
        assert torch.equal(module(**kwargs).logits, eager(**kwargs).logits)


def test_prefill_and_decode_share_one_file_and_one_cache(path):
    from tests.cases.models import smollm2_prefill_and_decode

    programs, generate = smollm2_prefill_and_decode()
    torchcask.save(programs, path)
    assert path.stat().st_size < 280_000_000
    prompts = []

    def prefill(ids, positions):
        prompts.append(ids.tolist())
        return programs["prefill"].module()(ids, positions)

    want = generate(prefill, programs["decode"].module())
    code = """
        import json, torch, torchcask
        lm, prompt = torchcask.load(sys.argv[1]), torch.tensor(json.loads(sys.argv[2]))
        torch.set_grad_enabled(False)
        start = prompt.shape[1]
        tokens = [int(lm.prefill(prompt, torch.arange(start)).argmax())]
        for at in range(start, start + 11):
            tokens.append(int(lm.decode(torch.tensor([tokens[-1:]]), torch.tensor([at])).argmax()))
        print(tokens)
    """
    assert json.loads(python(code, path, prompts[0], barred=["transformers"])) == want
    assert len(set(want)) > 6
    path.unlink()


@pytest.mark.parametrize("name", ["minilm", "resnet50"])
@torch.no_grad()
def test_a_traced_model_keeps_its_bits_and_every_shape(models, name, path):
    from tests.cases.models import traced

    model = models(name)
    kwargs = model.calls[0][1]
    original = traced(model.eager, kwargs)
    shapes = traced_shapes(original)
    torchcask.save(original, path)
    module = torchcask.load(path, restore_shapes=True)
    assert traced_shapes(module) == shapes
    assert sum("strides=" in kind for _, kind in shapes) > 100
    for got, want in zip(module(*kwargs.values()), original(*kwargs.values()), strict=True):
        assert torch.equal(got, want)


def test_inspect_moves_little_over_http_and_s3(models):
    path = models("gpt2").path
    data = path.read_bytes()
    with Files(lambda _: data) as server:
        assert "transformer.wte.weight" in command("inspect", server.url).stdout
    with s3_server() as options:
        torchcask.convert(path, url := "s3://models/gpt2.cask", storage_options=options)
        with counting_proxy(options["endpoint_url"]) as proxy:
            through = options | {"endpoint_url": proxy.url}
            flags = [f"--storage-option={k}={json.dumps(v)}" for k, v in through.items()]
            assert "transformer.wte.weight" in command("inspect", url, *flags).stdout
    for log in (server.log, proxy.log):
        assert 0 < len(log) <= 5
        assert sum(size for _, size in log) < 2_000_000


def test_four_mapped_workers_hold_one_copy_of_the_weights(models):
    model = models("gpt2")
    code = """
        import re, torch, torchcask
        def report():
            print(re.search(r"Pss: +(\\d+)", open("/proc/self/smaps_rollup").read())[1], flush=True)
        def step():
            print(flush=True)
            input()
            report()
            input()
        step()
        module = torchcask.load(sys.argv[1], mmap=True)
        with torch.no_grad():
            module(**torch.load(sys.argv[2], mmap=True)[-1][0])
        step()
    """
    line = python_command(code, model.path, model.path.with_name("calls"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    workers = [subprocess.Popen(line, **pipes) for _ in range(4)]

    def total():
        """Each worker measures while all four are at the same step."""
        for _ in range(2):
            answers = [worker.stdout.readline() for worker in workers]
            for worker in workers:
                worker.stdin.write("\n")
        return 1024 * sum(map(int, answers))

    try:
        before, after = total(), total()
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    assert 0.9 < (after - before) / model.path.stat().st_size < 1.2


def test_netron_shows_the_operators_and_weights(models, tmp_path, program_named):
    import netron

    torchcask.save(models("resnet50").ep, path := tmp_path / "resnet.pb")
    onnx.checker.check_model(path)
    address = "127.0.0.1", free_port()
    netron.start(str(path), address, browse=False)
    try:
        with chromium(program_named("chromium", "chromium-browser", "google-chrome")) as page:
            base = "http://{}:{}".format(*address)
            page.route(
                "**", lambda r: r.continue_() if r.request.url.startswith(base) else r.abort()
            )
            page.context.add_cookies([{"name": "consent", "value": "1", "url": base}])
            page.goto(base)
            page.wait_for_selector("#canvas .node-item", timeout=60_000)
            shown = page.text_content("#canvas")
    finally:
        netron.stop(address)
    assert shown.count("conv2d") >= 53
    assert "64×3×7×7" in shown  # noqa: RUF001


@pytest.mark.parametrize("name", ["resnet50", "smollm2"])
def test_the_page_of_a_large_model_draws_little_and_finds_all(
    models, name, tmp_path, program_named
):
    html = tmp_path / "page.html"
    assert command("view", models(name).path, "-o", html).returncode == 0
    with chromium(program_named("chromium", "chromium-browser", "google-chrome")) as page:
        page.goto(html.as_uri())
        assert 5 < page.locator("#scene g").count() < 100
        page.fill("#search", {"resnet50": "stages.3.layers.2", "smollm2": "layers.29.mlp"}[name])
        page.click("#results button")
        assert page.locator(".chosen").count() == 1
        assert page.errors == []
