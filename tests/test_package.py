"""The public names, and the package as users install it."""

import inspect
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from msgspec.structs import astuple

import torchcask
from tests.support.processes import python
from tests.support.small import mlp
from torchcask.kinds import KINDS, Part

ROOT = Path(__file__).parent.parent


def test_the_public_names():
    functions = [name for name in torchcask.__all__ if name.islower() and name[0] != "_"]
    assert functions == [
        "convert", "deserialize", "distributed", "info", "load", "load_exported", "load_state",
        "open", "register_op_handler", "register_upgrader", "save", "save_state", "serialize",
    ]  # fmt: skip
    for name in torchcask.__all__:
        found = getattr(torchcask, name)
        assert not name.endswith("Error") or issubclass(found, torchcask.CaskError)
    assert not hasattr(torchcask, "load_module")
    assert set(torchcask.__all__) <= set(dir(torchcask))


def test_every_public_function_has_a_reference():
    public = [getattr(torchcask, name) for name in torchcask.__all__ if name != "__version__"]
    assert all(each.__doc__ for each in public)
    classes = [torchcask.distributed.Reader, torchcask.distributed.Writer]
    for function in [*filter(inspect.isfunction, public), *classes]:
        text = inspect.getdoc(function)
        assert "Raises:" in text and "Example:" in text, function
        signature = inspect.signature(function)
        assert ("Returns:" in text) == (signature.return_annotation not in (None, "None"))
        for name in signature.parameters:
            assert f"\n    {name}: " in text, (function, name)


def test_every_part_of_every_kind_of_program_exists():
    parts = [part for kind in KINDS.values() for part in astuple(kind) if isinstance(part, Part)]
    assert len(parts) > 10
    assert all(callable(part.get()) for part in parts)


def test_open_needs_no_torch(path):
    torchcask.save(mlp(), path, metadata={"run": 7})
    code = """
        import torchcask
        with torchcask.open(sys.argv[1]) as archive:
            archive.verify()
            print(archive.metadata, list(archive.programs), archive.tensors["0.weight"].shape)
    """
    assert python(code, path, barred=["torch"]) == "{'run': 7} ['forward'] (4, 4)"


def test_torchs_serializer_is_not_used():
    sources = {path.name: path.read_text() for path in (ROOT / "src").rglob("*.py")}
    assert not any("_export.serde" in text for text in sources.values())
    imports = {
        (name, line)
        for name, text in sources.items()
        for line in re.findall(r"(?:import|from) _?pickle\b(?: import.*)?$", text, re.MULTILINE)
    }
    # The second is a module of torch's, with the tags of TorchScript's lists.
    assert imports == {
        ("to_torch.py", "from pickle import Pickler"),
        ("torchscript.py", "import _pickle"),
    }


MAIN_JOB = """
import sys, torch, torchcask
assert torchcask.__file__.startswith(sys.prefix)
model, x = torch.nn.Linear(4, 2), torch.ones(3, 4)
torchcask.save(torch.export.export(model, (x,)), "model.cask")
assert torch.equal(torchcask.load("model.cask")(x), model(x))
"""


@pytest.mark.slow
@pytest.mark.tools
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job_runs_outside_the_checkout(source, tmp_path, program_named):
    def run(*line, cwd=tmp_path):
        done = subprocess.run(line, cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    shutil.copytree(ROOT / "src", (project := tmp_path / "project") / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, project)
        (target,) = tmp_path.glob("*.whl")
    else:
        git = program_named("git"), "-c", "user.name=test", "-c", "user.email=test@localhost"
        for step in (["init"], ["add", "."], ["commit", "-m", "test"]):
            run(*git, *step, cwd=project)
        target = f"git+{project.as_uri()}"
    venv.create(home := tmp_path / "env", with_pip=True)
    run(home / "bin/pip", "install", "--no-deps", target)
    # The dependencies come from this environment. Its own editable torchcask does not.
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    run(home / "bin/python", "-c", MAIN_JOB)
    run(home / "bin/torchcask", "view", "model.cask", "--output", "model.html")
    assert (packages / "torchcask/py.typed").exists()
