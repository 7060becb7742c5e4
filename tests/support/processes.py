"""Fresh processes that cannot import the tests, nor whatever else is barred."""

import os
import subprocess
import sys
import tempfile
import textwrap

_BAR = """
import sys
class Barred:
    def find_spec(self, name, path=None, target=None):
        if name in {barred!r} or name.partition(".")[0] in {barred!r}:
            raise ModuleNotFoundError(f"{{name}} is barred", name=name)
sys.meta_path.insert(0, Barred())
"""


def python_command(code, *args, barred=()):
    source = _BAR.format(barred=("tests", *barred)) + textwrap.dedent(code)
    return [sys.executable, "-W", "ignore", "-c", source, *map(str, args)]


def python(code, *args, barred=(), **env):
    """Returns what the code prints."""
    done = subprocess.run(
        python_command(code, *args, barred=barred),
        cwd=tempfile.gettempdir(),
        env={**os.environ, "OMP_NUM_THREADS": "1", **env},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def command(*args, barred=("torch",), cwd=None):
    """Runs `torchcask`, without torch unless told otherwise."""
    line = python_command("from torchcask.cli.main import main; main()", *args, barred=barred)
    done = subprocess.run(line, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def script(path, *args):
    """Returns what the file prints."""
    done = subprocess.run(
        [sys.executable, path, *args], capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
