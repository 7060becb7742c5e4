"""Names a source file without the machine that it is on."""

import functools
import os
import re

# The start of a file's path if it is absolute, or leads out of the working directory.
_OUTSIDE = re.compile(r"/|~|[A-Za-z]:|\.\./")


@functools.lru_cache(maxsize=4096)
def import_path(file: str) -> str:
    """A source file's path from its import root, which says nothing of the machine."""
    file = file.replace("\\", "/")
    # Generated code has a name such as `<eval_with_key>.7`, whose number differs from run to run.
    file = re.sub(r"^(<.*>).*", r"\1", file)
    installed = re.search(r".*/(?:site|dist)-packages/(.*)", file)
    if installed:
        return installed[1]
    if not _OUTSIDE.match(file):
        return file
    folder, path = os.path.split(file)
    while os.path.basename(folder) and os.path.exists(os.path.join(folder, "__init__.py")):
        folder, package = os.path.split(folder)
        path = f"{package}/{path}"
    return path
