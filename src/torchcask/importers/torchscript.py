"""Files from `torch.jit.save`. Only torch can compile their code, so we check that first."""

import ast
import tempfile
import warnings
import zipfile

import torch

from torchcask.archive.contents import Contents
from torchcask.errors import InvalidError, UnsupportedError
from torchcask.importers.torch_zip import TorchZip, needs_trust
from torchcask.script.encoding import encode_script

# How a constant's printed form may call something.
_CONSTRUCTORS = ("annotate", "torch.device", "float", "complex")


def import_torchscript(archive: TorchZip, trust: bool) -> Contents:
    with tempfile.NamedTemporaryFile(suffix=".pt") as copy:
        # torch has its own zip reader, which could see other members than ours does.
        with zipfile.ZipFile(copy, "w") as checked:
            for path in archive.paths:
                if not trust:
                    _check_member(archive, path)
                if path != "model.json":  # an older format, with more ways to run code
                    checked.writestr(f"module/{path}", archive.read(path))
        copy.flush()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", (DeprecationWarning, FutureWarning))  # type: ignore[arg-type]
                module = torch.jit._serialization.load(
                    copy.name, _restore_shapes="traced_inputs.pkl" in archive.paths
                )
        except Exception as error:  # torch's reader, unpickler and compiler each have their own
            raise InvalidError(f"torch cannot load it ({str(error).strip()[:500]})") from None
    return encode_script(module, None, None)


def _check_member(archive: TorchZip, path: str) -> None:
    if path.lower().endswith(".pkl") and b"__torch__.torch.classes" in archive.read_metadata(path):
        raise UnsupportedError(
            "it holds an object of a native class, as quantized modules do, whose state is opaque. "
            "Export the model with torch.export instead."
        )
    if not path.lower().endswith(".py"):
        return
    code = archive.read_metadata(path)
    if b"__setstate__" in code:
        raise needs_trust(f"{path} has a __setstate__, which would run while it is loaded")
    try:
        nodes = list(ast.walk(ast.parse(code)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise needs_trust(f"{path} cannot be checked for code that would run on loading") from None
    # The compiler works out default values by running them.
    defaults = [
        d for n in nodes if isinstance(n, ast.arguments) for d in (*n.defaults, *n.kw_defaults) if d
    ]
    classes = (node for node in nodes if isinstance(node, ast.ClassDef))
    defaults += [
        s.value
        for c in classes
        for s in c.body
        if isinstance(s, ast.Assign | ast.AnnAssign) and s.value
    ]
    for call in (n for default in defaults for n in ast.walk(default) if isinstance(n, ast.Call)):
        if (name := ast.unparse(call.func)) not in _CONSTRUCTORS:
            raise needs_trust(
                f"a default value in {path} would call {name[:100]} while it is loaded"
            )
