"""Real ranks under FSDP2, on a folder and on an S3 server."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp

import torchcask
from tests.distributed.training import Run
from tests.support.processes import python
from tests.support.servers import minio_server, s3_server
from tests.support.sharded import write_shards
from tests.support.states import exactly

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """MinIO, which `.ci/run` installs where conda-forge has it. Elsewhere it is moto's server."""
    minio = shutil.which("minio")
    with minio_server(minio, tmp_path_factory.mktemp("minio")) if minio else s3_server() as options:
        yield options


def run_ranks(job, ranks, folder, dest, options):
    settings = {"job": job, "ranks": ranks, "folder": str(folder), "dest": dest, "options": options}
    processes = [
        subprocess.Popen(
            [
                sys.executable,
                "-m",
                "tests.distributed.training",
                json.dumps(settings | {"rank": rank}),
            ],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(ranks)
    ]
    try:
        output = "".join(process.communicate(timeout=300)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], output


@pytest.mark.parametrize("store", ["folder", pytest.param("s3", marks=pytest.mark.tools)])
def test_two_ranks_train_and_one_or_three_resume_after_a_rank_is_killed(store, tmp_path, request):
    options = request.getfixturevalue("s3") if store == "s3" else None
    dest = "s3://models/run" if options else str(tmp_path / "run")
    statuses, output = run_ranks("train", 2, tmp_path, dest, options)
    assert statuses == [0, 0], output
    assert re.search("Error: .*partial", output)
    assert "'pair' has a DTensor in a tuple" in output
    assert "each element of 'theirs' exactly once" in output
    trained = torch.load(tmp_path / "trained.pt")
    fs, path = fsspec.url_to_fs(dest, use_listings_cache=False, **options or {})
    assert len(fs.ls(path)) == 3
    assert fs.du(path) < 1.001 * 3 * 4 * 66 * 40_001

    statuses, output = run_ranks("die", 2, tmp_path, dest, options)
    assert statuses == [1, -signal.SIGKILL], output
    assert len(fs.ls(path)) == 4
    torchcask.open(dest, storage_options=options).verify()
    assert exactly(torchcask.load_state(dest, storage_options=options)) == exactly({"run": trained})

    alone = Run(seed=1)
    reader = torchcask.distributed.Reader(dest, storage_options=options)
    dcp.load({"run": alone}, storage_reader=reader)
    torch.testing.assert_close(alone.state_dict()["model"], trained["model"], rtol=0, atol=0)
    assert exactly(alone.state_dict()["optimizer"]) == exactly(trained["optimizer"])

    statuses, output = run_ranks("resume", 3, tmp_path, dest, options)
    assert statuses == [0, 0, 0], output
    assert exactly(torch.load(tmp_path / "resumed.pt")) == exactly(trained)
    further = [
        torch.load(tmp_path / f"{job} further.pt")["model"] for job in ("resumed", "trained")
    ]
    torch.testing.assert_close(*further)

    writer = torchcask.distributed.Writer(dest, storage_options=options)
    dcp.save({"run": alone}, storage_writer=writer)
    assert len(fs.ls(path)) == 2


@pytest.mark.tools
def test_a_failed_upload_or_a_lost_shard_on_s3(s3, monkeypatch):
    import s3fs

    dest = "s3://models/failing"
    write_shards([{"w": torch.ones(3)}], dest, storage_options=s3)()
    upload_part = s3fs.S3File._upload_chunk

    def lose_the_connection(file, final=False):
        if final:
            raise ConnectionResetError
        return upload_part(file, final)

    with monkeypatch.context() as patch, pytest.raises(torchcask.AccessError, match="Connection"):
        patch.setattr(s3fs.S3File, "_upload_chunk", lose_the_connection)
        write_shards([{"w": torch.zeros(15_000_000)}], dest, storage_options=s3)
    assert torchcask.load_state(f"{dest}/", storage_options=s3)["w"].all()
    fs = fsspec.filesystem("s3", use_listings_cache=False, **s3)
    (shard,) = fs.glob(f"{dest}/shard-*")
    fs.rm(shard)
    with pytest.raises(torchcask.DamagedError, match=f"{Path(shard).name}' is missing"):
        torchcask.load_state(dest, storage_options=s3)
    write_shards([{"w": torch.ones(3)}], "s3://models/unfinished", storage_options=s3)
    with pytest.raises(torchcask.AccessError, match=r"without the index\.cask of a finished"):
        torchcask.load_state("s3://models/unfinished", storage_options=s3)


@pytest.mark.tools
def test_a_background_upload_is_finished_at_exit(s3):
    code = """
        import json, torch, torchcask
        torchcask.save_state(
            torch.ones(20_000_000), "s3://models/late.cask", background=True,
            storage_options=json.loads(sys.argv[1]),
        )
    """
    # A name must be looked up, which the back end does on a pool of threads.
    python(code, json.dumps(s3).replace("127.0.0.1", "localhost"))
    assert torchcask.load_state("s3://models/late.cask", storage_options=s3).all()
