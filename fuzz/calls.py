"""Calls what a changed file loads as. A call may loop or allocate without end, so a child makes it.

A kernel or TorchScript may refuse its arguments in any way. A memory fault or an abort is a
finding, and so is any error but a `CaskError` from torchcask's own code.
"""

import copy
import faulthandler
import os
import resource
import signal
import traceback
from pathlib import Path

import torch

import torchcask

SECONDS = 2
MEMORY = 1 << 30
# torch's own `a % b` traps on a zero, as do the kernels that divide by a stride or a group count.
_ENDINGS = (0, -signal.SIGALRM, -signal.SIGFPE)
_SOURCE = str(Path(torchcask.__file__).parent)
# These only pass the file's arguments on, to torch or to one another.
_RELAYS = (
    "higher_order.py", "twins.py", "substitutes.py", "functions.py", "builtins.py", "records.py",
    "enumerations.py", "linking.py",
)  # fmt: skip
_EQUIVALENTS = str(Path(_SOURCE, "transpile", "equivalents"))


def call_in_a_child(loaded, calls):
    read_end, write_end = os.pipe()
    if not (child := os.fork()):
        try:
            _confine()
            os.write(write_end, _findings(loaded, calls).encode()[:4096])
        finally:
            os._exit(0)
    os.close(write_end)
    with open(read_end, errors="replace") as pipe:
        findings = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert not findings, findings
    assert status in _ENDINGS, f"a call ended its process with status {status}"


def _confine():
    faulthandler.disable()  # The parent judges how the child ended.
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + MEMORY,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(SECONDS)
    torch.set_num_threads(1)


def _findings(loaded, calls):
    """A call is a method's name and its arguments, or positional and keyword arguments."""
    for first, second in copy.deepcopy(calls):
        try:
            module = loaded if isinstance(loaded, torch.nn.Module) else loaded.module()
            if isinstance(first, str):
                getattr(module, first, lambda *_: None)(*second)
            else:
                module(*first, **second)
        except torchcask.CaskError:
            pass
        except Exception as error:
            origin = traceback.extract_tb(error.__traceback__)[-1].filename
            is_relay = origin.endswith(_RELAYS) or origin.startswith(_EQUIVALENTS)
            if origin.startswith(_SOURCE) and not is_relay:
                return traceback.format_exc()[-4000:]
    return ""
