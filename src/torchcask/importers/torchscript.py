"""Files from `torch.jit.save`. Only torch can compile their code, so we check that first."""

import ast
import io
import tempfile
import warnings
import zipfile
from typing import Any

import torch
from torch.jit import _pickle

from torchcask.archive.contents import Contents
from torchcask.errors import CaskWarning, InvalidError, UnsupportedError
from torchcask.importers.torch_zip import TorchZip, needs_trust
from torchcask.script.encoding import encode_script
from torchcask.script.probes import C
from torchcask.script.types import is_named_tuple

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
                warnings.simplefilter("ignore", DeprecationWarning)
                warnings.simplefilter("ignore", FutureWarning)
                module = torch.jit._serialization.load(copy.name)
        except Exception as error:  # torch's reader, unpickler and compiler each have their own
            raise InvalidError(f"torch cannot load it ({str(error).strip()[:500]})") from None
    if "traced_inputs.pkl" in archive.paths:
        _restore_input_shapes(module, archive)
    return encode_script(module, None, None)


def _restore_input_shapes(module: Any, archive: TorchZip) -> None:
    """torch's own `_restore_shapes` fails on an input that is a tuple."""
    with zipfile.ZipFile(checkpoint := io.BytesIO(), "w") as examples:
        examples.writestr("examples/version", "3")
        examples.writestr("examples/data.pkl", archive.read_metadata("traced_inputs.pkl"))
    checkpoint.seek(0)
    try:
        tags: list[Any] = [_pickle.restore_type_tag, _pickle.build_tensorlist]
        with torch.serialization.safe_globals(tags), torch.serialization.skip_data():
            by_method = torch.load(checkpoint, weights_only=True)
        for name, inputs in by_method.items():
            values = list(module._c._get_method(name).graph.inputs())[1:]
            for value, example in zip(values, inputs, strict=False):
                value.setType(_shaped(value.type(), example))
    except Exception as error:  # the module is whole without them
        message = f"the shapes of the traced inputs are left out ({error!r:.200})."
        warnings.warn(message, CaskWarning, stacklevel=2)


def _shaped(declared: Any, example: Any) -> Any:
    if declared.kind() == "TensorType":
        return C.TensorType.create_from_tensor(example)
    if declared.kind() == "TupleType" and not is_named_tuple(declared):
        pairs = zip(declared.elements(), example, strict=True)
        return C.TupleType([_shaped(*pair) for pair in pairs])
    return declared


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
