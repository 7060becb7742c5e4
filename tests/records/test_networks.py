"""Servers that fail now and then, sign their URLs, or count requests; and unusual back ends."""

import email.utils
import io
import json
import tarfile
import time
import urllib.parse

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp
from fsspec.implementations.arrow import ArrowFSWrapper
from torch import nn

import torchcask
from tests.support.processes import command, python
from tests.support.servers import Files, _Handler, ftp_server
from tests.support.small import mlp, saved, trace

pytestmark = pytest.mark.tools
X = torch.ones(2, 4)


@pytest.fixture(scope="module")
def big():
    return mlp(width=1_500_000)


@pytest.fixture(scope="module")
def many():
    layers = nn.Sequential(*(nn.Linear(101, 101) for _ in range(150)))
    return layers, torch.export.export(layers, (torch.ones(101),))


def failing_once(at, status, headers=()):
    times = []

    def answer(_):
        times.append(time.time())
        return (status, dict(headers)) if len(times) == at else None

    return answer, times


@pytest.mark.parametrize("at", [1, 2, 4])
@pytest.mark.parametrize("status", [429, 500, 503, "drop"])
def test_one_failed_request_is_tried_again(big, at, status):
    data = saved(big)
    if status == "drop":
        fault = {"drop_after": lambda number: 10 if number == at else None}
    else:
        fault = {"answer": failing_once(at, status)[0]}
    with Files(lambda _: data, **fault) as server:
        assert torch.equal(torchcask.load(server.url)(X), big.module()(X))


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured(as_date):
    data, until = saved(mlp()), int(time.time()) + 3
    header = email.utils.formatdate(until, usegmt=True) if as_date else "1"
    answer, times = failing_once(1, 429, {"Retry-After": header})
    with Files(lambda _: data, answer=answer) as server:
        torchcask.load(server.url)
    assert times[1] >= (until if as_date else times[0] + 1)


@pytest.mark.parametrize(
    ("status", "headers", "message"),
    [
        (403, {}, "403"),
        (302, {}, "does not say where"),
        (503, {"Retry-After": "3600"}, "Try again in 3600 seconds"),
    ],
)
def test_what_will_not_pass_soon_is_asked_once(status, headers, message):
    answer, times = failing_once(1, status, headers)
    with Files(None, answer=answer) as server, pytest.raises(torchcask.AccessError, match=message):
        torchcask.load(server.url)
    assert len(times) == 1


def test_a_signed_url_is_sent_as_given_after_a_redirect_too():
    signed = "/a%2Fb/model.cask?name=x%2A%3DUTF-8%27%27m&type=a%2fb&at=1::2&it's=%7E&Signature=hush"
    data, seen = saved(mlp()), []

    def answer(request):
        seen.append(request.headers["Accept-Encoding"])
        if request.path == "/gr%C3%B6%C3%9Fe%201":
            return 302, {"Location": signed}
        return None if request.path == signed else (403, {})

    with Files(lambda _: data, answer=answer) as server:
        origin = server.url.removesuffix("/model.cask")
        for path in (signed, "/größe 1"):
            assert "hush" not in repr(torchcask.open(origin + path))
        with pytest.raises(torchcask.AccessError, match="403") as caught:
            torchcask.load(origin + signed + "&more=a b")
    assert "hush" not in str(caught.value)
    assert set(seen) == {"identity"}


def test_proxy_variables_are_honoured():
    data, asked = saved(mlp()), []
    with (
        Files(lambda _: data, answer=lambda request: asked.append(request.path)) as proxy,
        Files(None, answer=lambda _: (403, {})) as origin,
    ):
        address = proxy.url.removesuffix("/model.cask")
        code = "import torchcask; torchcask.open(sys.argv[1]).verify()"
        python(code, origin.url, http_proxy=address, HTTP_PROXY=address, no_proxy="", NO_PROXY="")
    assert set(asked) == {origin.url}


def test_a_paths_uri_is_that_path(tmp_path):
    path = tmp_path / "größe 100% #1?.cask"
    torchcask.save(mlp(), path.as_uri())
    assert path.read_bytes() == saved(mlp())
    torchcask.open(path.as_uri().replace("file://", "file://localhost")).verify()


@pytest.mark.parametrize("layout", ["cask", "zip", "zip-deflated", "protobuf"])
def test_small_records_take_few_requests_in_every_layout_and_command(many, layout, tmp_path):
    layers, ep = many
    data = saved(ep, layout=layout)

    def to_safetensors(url):
        with pytest.warns(torchcask.CaskWarning, match="weights only"):
            torchcask.convert(url, tmp_path / "m.safetensors")

    for action in (
        torchcask.load,
        torchcask.load_exported,
        to_safetensors,
        lambda url: torchcask.open(url).verify(),
        lambda url: torchcask.convert(url, io.BytesIO()),
        lambda url: dcp.load(
            layers.state_dict(), storage_reader=torchcask.distributed.Reader(url), no_dist=True
        ),
        lambda url: command("diff", url, tmp_path / "local").check_returncode(),
    ):
        (tmp_path / "local").write_bytes(data)
        with Files(lambda _: data) as server:
            action(server.url)
        assert len(server.log) <= 8, action
        assert sum(size for _, size in server.log) < 1.25 * len(data), action


def test_torchs_own_files_take_few_requests_too(many):
    layers, ep = many
    for write, program in (
        (torch.export.save, ep),
        (torch.jit._serialization.save, trace(layers, torch.ones(101))),
    ):
        write(program, file := io.BytesIO())
        with Files(lambda _, file=file: file.getvalue()) as server:
            torchcask.convert(server.url, io.BytesIO())
        assert len(server.log) <= 8


def test_back_ends_that_share_one_connection_or_handle(big, tmp_path):
    with ftp_server(tmp_path) as url:
        for program in (mlp(), big):
            torchcask.save(program, f"{url}/model.cask")
        with tarfile.open(tmp_path / "all.tar", "w") as archive:
            archive.add(tmp_path / "model.cask", "model.cask")
        for source in (f"{url}/model.cask", f"tar://model.cask::{tmp_path}/all.tar"):
            assert torch.equal(torchcask.load(source)(X), big.module()(X))
            torchcask.open(source).verify()
    assert sorted(file.name for file in tmp_path.iterdir()) == ["all.tar", "model.cask"]


def interrupted_copy(source, url, **options):
    def interrupt(_count):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        torchcask.convert(source, url, force=True, progress=lambda _: interrupt, **options)


class Arrow(ArrowFSWrapper):
    """Arrow's local file system, which `hdfs://` is built on too."""

    protocol = "arrowlocal"

    def __init__(self):
        from pyarrow.fs import LocalFileSystem

        super().__init__(LocalFileSystem())


@pytest.mark.parametrize("scheme", ["arrowlocal", "local", "memory"])
def test_a_failed_save_leaves_the_old_object_where_opening_would_empty_it(scheme, tmp_path):
    fsspec.register_implementation("arrowlocal", Arrow, clobber=True)
    url = f"{scheme}://{tmp_path}/model.cask"
    for seed in (1, 0):
        torchcask.save(mlp(seed=seed), url)
    interrupted_copy(io.BytesIO(saved(mlp(seed=2))), url)
    fs, path = fsspec.core.url_to_fs(url)
    assert fs.cat_file(path) == saved(mlp())
    assert len(fs.ls(str(tmp_path))) == 1


class Hub(_Handler):
    """As much of the Hugging Face Hub as one file in one repository needs."""

    def reply(self, value):
        body = json.dumps(value).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def listed(self):
        size = len(self.server.content(0))
        return [{"type": "file", "path": "model.cask", "size": size, "oid": "0" * 40}]

    def do_GET(self):
        path = urllib.parse.urlsplit(self.path).path
        if not path.startswith("/api/"):
            return super().do_GET()
        self.reply(self.listed() if "/tree/" in path else {"id": "team/model"})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if "/preupload/" in self.path:
            plan = {"path": "model.cask", "uploadMode": "regular", "shouldIgnore": False}
            return self.reply({"files": [plan]})
        if "/commit/" not in self.path:
            return self.reply(self.listed())
        self.server.commits.append(body)
        origin = self.server.url.removesuffix("/model.cask")
        self.reply({"commitUrl": f"{origin}/team/model/commit/0", "commitOid": "0"})


def test_a_hub_repository_is_read_once_and_written_in_one_commit(big, path):
    data = saved(big)
    torchcask.save(mlp(), path)
    code = """
        import torchcask
        url = "hf://team/model/model.cask"
        torchcask.open(url).verify()
        def fail(_count):
            raise torchcask.UsageError("stop")
        try:
            torchcask.convert(sys.argv[1], url, force=True, progress=lambda _: fail)
        except torchcask.UsageError:
            torchcask.convert(sys.argv[1], url, force=True)
    """
    with Files(lambda _: data) as hub:
        hub.RequestHandlerClass, hub.commits = Hub, []
        python(
            code,
            path,
            HF_ENDPOINT=hub.url.removesuffix("/model.cask"),
            HF_HOME=str(path.parent),
            HF_TOKEN="test",
            HF_HUB_DISABLE_TELEMETRY="1",
            HF_HUB_DISABLE_XET="1",
        )
    assert sum(size for _, size in hub.log) < 1.05 * len(data)
    assert len(hub.commits) == 1
