import json
import socket
import traceback

import fsspec
import pytest
import torch

import torchcask
from tests.support.processes import command, python
from tests.support.servers import Files, free_port, s3_server
from tests.support.small import mlp, saved

pytestmark = pytest.mark.tools
X = torch.ones(2, 4)


@pytest.fixture(scope="module")
def big():
    return mlp(width=700_000)


@pytest.fixture(scope="module")
def s3():
    with s3_server() as options:
        yield options


@pytest.mark.parametrize("layout", ["cask", "zip", "zip-deflated", "protobuf"])
def test_s3_round_trip(s3, big, layout):
    torchcask.save(big, url := f"s3://models/{layout}", layout=layout, storage_options=s3)
    assert torch.equal(torchcask.load(url, storage_options=s3)(X), big.module()(X))
    torchcask.save(mlp(), url, layout=layout, storage_options=s3)
    assert torch.equal(
        torchcask.load_exported(url, storage_options=s3).module()(X), mlp().module()(X)
    )


def test_a_failed_upload_leaves_the_old_object_and_no_parts(s3, path):
    torchcask.save(mlp(width=5_000_000), path)
    torchcask.save(mlp(), "s3://models/kept", storage_options=s3)
    sent = []

    def interrupt(count):
        sent.append(count)
        if sum(sent) > 100e6:  # past the first part
            raise KeyboardInterrupt

    for name in ("kept", "new"):
        sent.clear()
        with pytest.raises(KeyboardInterrupt):
            torchcask.convert(
                path,
                f"s3://models/{name}",
                force=True,
                storage_options=s3,
                progress=lambda _: interrupt,
            )
    fs = fsspec.filesystem("s3", **s3)
    assert fs.cat_file("models/kept") == saved(mlp())
    assert not fs.exists("models/new")
    assert not fs.list_multipart_uploads("models")


def test_the_command_takes_urls(s3, path):
    torchcask.save(mlp(), path)
    options = [
        f"--storage-option={key}={value if isinstance(value, str) else json.dumps(value)}"
        for key, value in s3.items()
    ]
    assert command("convert", path, "s3://models/cli.zip", *options).returncode == 0
    assert "--force" in command("convert", path, "s3://models/cli.zip", *options).stderr
    assert command("diff", path, "s3://models/cli.zip", *options).returncode == 0


def test_missing_objects_and_buckets(s3):
    with pytest.raises(torchcask.AccessError, match="s3://models/absent: there is no such object"):
        torchcask.open("s3://models/absent", storage_options=s3)
    with pytest.raises(torchcask.AccessError, match="s3://nowhere/a"):
        torchcask.save(mlp(), "s3://nowhere/a", storage_options=s3)


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("layout", ["cask", "zip"])
def test_http_moves_each_byte_about_once(big, ranges, layout):
    data = saved(big, layout=layout)
    with Files(lambda _: data, ranges) as server:
        assert torch.equal(torchcask.load(server.url)(X), big.module()(X))
    assert sum(size for _, size in server.log) < 1.1 * len(data)
    assert (len(server.log) > 3) == ranges


def test_an_object_that_is_replaced_in_mid_read_is_an_error(big):
    versions = [saved(big), saved(mlp(width=700_000, seed=1))]
    with (
        Files(lambda n: versions[n > 3]) as server,
        pytest.raises(torchcask.DamagedError, match="fetch it again"),
    ):
        torchcask.load(server.url)


def test_failed_connections_give_the_cause_and_no_secret(big):
    data = saved(big)
    with (
        Files(lambda _: data, drop_after=600_000) as server,
        socket.create_server(("127.0.0.1", 0)) as silent,
    ):
        for place, cause in [
            (f"{server.server_port}/model.cask", "payload|length"),
            (f"{server.server_port}/absent", "404"),
            (f"{server.server_port}/private", "403"),
            (f"{free_port()}/model.cask", "Cannot connect"),
            (f"{silent.getsockname()[1]}/model.cask", "Timeout"),
        ]:
            url = "http://user:{}@127.0.0.1:{}?token={}".format(
                "hun" + "ter2", place, "it's-s3c" + "ret"
            )
            with pytest.raises(
                torchcask.AccessError, match=f"http://127.0.0.1:{place}: .*({cause})"
            ) as caught:
                torchcask.load(url, storage_options={"timeout": 0.5})
            shown = "".join(traceback.format_exception(caught.value))
            assert "hunter2" not in shown
            assert "s3cret" not in shown


def test_a_missing_back_end_is_named():
    code = """
        import torchcask
        for url in "s3://models/a", "nonesuch://a":
            try:
                torchcask.open(url)
            except torchcask.AccessError as error:
                print(error)
    """
    first, second = python(code, barred=["s3fs"]).splitlines()
    assert "Install s3fs" in first
    assert "Protocol not known" in second


def test_other_file_systems(tmp_path):
    for url in (
        "memory://models/a.cask",
        f"file://{tmp_path}/a.cask",
        f"local://{tmp_path}/b.cask",
        f"simplecache::local://{tmp_path}/c.cask",
        "filecache::memory://models/d.cask",
    ):
        torchcask.save(mlp(), url)
        assert torch.equal(torchcask.load(url)(X), mlp().module()(X))
