"""Looks at the model's own code, for what it does with a value where no proxy can notice."""

import dis
import functools
import linecache
import re
from types import CodeType, FrameType

import torch

_MESSAGE = re.compile("raise|assert|check|print|log|warn|error|msg|message", re.IGNORECASE)
_LINES_OF_A_MESSAGE = 5


@functools.lru_cache(maxsize=4096)
def compared_by_identity(code: CodeType) -> tuple[tuple[str, str], ...]:
    """For each `is` in the function, the last two names before it, as in `query is key`."""
    pairs = []
    names = ["", ""]
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IS_OP":
            pairs.append((names[-2], names[-1]))
        # From Python 3.13 on, one instruction may load two variables.
        loaded = instruction.argval if "FAST" in instruction.opname else None
        for name in loaded if isinstance(loaded, tuple) else [instruction.argval]:
            names.append(name if isinstance(name, str) else "")
    return tuple(pairs)


def compares_dtypes_by_identity(code: CodeType) -> bool:
    """Whether the function has something like `is torch.float16`."""
    return any(
        "dtype" in name or isinstance(vars(torch).get(name), torch.dtype)
        for _, name in compared_by_identity(code)
    )


def is_making_a_message(frame: FrameType) -> bool:
    """Whether the text that this line makes seems to be for an error or a log."""
    numbers = range(frame.f_lineno - _LINES_OF_A_MESSAGE + 1, frame.f_lineno + 1)
    lines = [linecache.getline(frame.f_code.co_filename, number) for number in numbers]
    # Only a line that is indented less can have begun the same statement.
    depth = _indentation(lines[-1])
    statement = [line for line in lines if _indentation(line) < depth and "(" in line]
    return any(_MESSAGE.search(line) for line in (*statement[-1:], lines[-1]))


def _indentation(line: str) -> int:
    return len(line) - len(line.lstrip())
