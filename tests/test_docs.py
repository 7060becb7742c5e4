"""Every example in the docs and in `examples/` runs, and the docs list what the code has."""

import re
import shlex
from pathlib import Path

import pytest

import torchcask
from tests.support.processes import command, python, script
from tests.support.servers import s3_server
from torchcask import limits

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "SECURITY.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


def run_page(page, folder, **env):
    """Its Python runs as one program. Each command must then print the lines that follow it."""
    python(f"import os\nos.chdir({str(folder)!r})\n" + "\n".join(blocks(page, "python")), **env)
    for step in "".join(blocks(page, "console")).split("$ torchcask ")[1:]:
        line, *expected = step.splitlines()
        done = command(*shlex.split(line), barred=(), cwd=folder)
        assert done.returncode == 0, done.stderr
        assert set(expected) <= set((done.stdout + done.stderr).splitlines())


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "python") and page.stem != "deploying"],
    ids=lambda page: page.stem,
)
def test_the_examples_of_a_page_run(page, tmp_path):
    run_page(page, tmp_path)


@pytest.mark.tools
def test_the_examples_for_deploying_run(tmp_path):
    with s3_server() as options:
        run_page(
            ROOT / "docs/deploying.md",
            tmp_path,
            FSSPEC_S3_ENDPOINT_URL=options["endpoint_url"],
            FSSPEC_S3_KEY=options["key"],
            FSSPEC_S3_SECRET=options["secret"],
        )


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_every_limit_and_error_is_documented():
    listed = re.findall(r"^\| `([A-Z_]+)` \| ([\d,]+) ", (ROOT / "SECURITY.md").read_text(), re.M)
    assert dict(listed) == {k: f"{v:,}" for k, v in vars(limits).items() if k.isupper()}
    guide = (ROOT / "docs/guide.md").read_text()
    assert [name for name in torchcask.__all__ if "Error" in name and name not in guide] == []


def test_the_demo():
    ours = next(x for x in script(ROOT / "examples/demo.py").splitlines() if "torchcask.load" in x)
    assert ours.endswith("the same bits")


def test_transfer_learning(path):
    script(ROOT / "examples/transfer.py", "save", path)
    accuracy = script(ROOT / "examples/transfer.py", "tune", path, path).split()[-1]
    assert float(accuracy) > 0.95


def test_two_ranks_save_and_three_resume():
    output = script(ROOT / "examples/sharded.py")
    assert output.count("starts at step 5, with 400 rows") == 3
    assert "step 10: [1200, 512]" in output


def without_transformers(example, *args):
    code = "import runpy; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    return python(code, ROOT / "examples" / example, *args, barred=["transformers"]).splitlines()


@pytest.mark.slow
@pytest.mark.models
def test_embedding_sentences(path):
    script(ROOT / "examples/embed.py", "save", path)
    sentences = "a wading bird", "a tax form", "a heron in the reeds"
    best, _ = without_transformers("embed.py", "rank", path, *sentences)
    assert "heron" in best
    path.unlink()


@pytest.mark.slow
@pytest.mark.models
def test_generating_text_on_threads(path):
    script(ROOT / "examples/generate.py", "save", path)
    prompts = ["The three largest cities in France are", "One, two, three,"] * 2
    together = without_transformers("generate.py", "run", path, *prompts)
    assert "Paris" in together[0] and "four" in together[1]
    assert together[2:] == together[:2]
    assert without_transformers("generate.py", "run", path, prompts[1]) == together[1:2]
    path.unlink()
