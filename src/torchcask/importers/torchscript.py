"""Files from `torch.jit.save`. Only torch can compile their code, so we check that first."""

import ast
import io
import re
import tempfile
import warnings
import zipfile
from typing import Any

import torch
from torch.jit import _pickle

from torchcask.errors import (
    CaskWarning,
    InvalidError,
    UnknownOperatorError,
    UnsupportedError,
    VersionError,
)
from torchcask.importers.homes import Homes, ScriptHomes
from torchcask.importers.torch_zip import TorchZip, needs_trust
from torchcask.operators.naming import decode_operator
from torchcask.operators.packages import import_advice
from torchcask.operators.policy import TORCH_NAMESPACES
from torchcask.schema.contents import Contents
from torchcask.script.encoding import encode_script
from torchcask.script.probes import C
from torchcask.script.types import is_named_tuple

# How a constant's printed form may call something.
_CONSTRUCTORS = ("annotate", "torch.device", "float", "complex")
# What torch's reader needs. A `model.json` would send it to an older one, which runs more code.
_PROGRAM = re.compile(r"version|byteorder|(data|constants)\.pkl|(\.data|code|data|constants)/.*")
_STRING = re.compile(rb'"(?:[^"\\\n]|\\.)*"')
_OPERATOR = re.compile(rb"(?<![\w.])ops\.(\w+)\.(\w+)\(")


def import_torchscript(archive: TorchZip, trust: bool) -> Contents:
    paths = list(filter(_PROGRAM.fullmatch, archive.paths))
    code = {path: archive.read_metadata(path) for path in paths if path.lower().endswith(".py")}
    # First what no trust would mend.
    for path in ("data.pkl", "constants.pkl"):
        _refuse_native(archive.read_metadata(path))
    _check_storable(code)
    for path in () if trust else code:
        _check_harmless(path, code[path])
    homes = ScriptHomes(archive)
    with tempfile.NamedTemporaryFile(suffix=".pt") as copy:
        # torch has its own zip reader, which could see other members than ours does.
        with zipfile.ZipFile(copy, "w") as checked:
            for path in paths:
                checked.writestr(f"module/{path}", archive.read(path))
        copy.flush()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)
                warnings.simplefilter("ignore", FutureWarning)
                module = torch.jit._serialization.load(copy.name, map_location=homes.location)
        except Exception as error:  # torch's reader, unpickler and compiler each have their own
            raise InvalidError(f"torch cannot load it ({str(error).strip()[:500]})") from None
    if "traced_inputs.pkl" in archive.paths:
        _restore_input_shapes(module, archive)
    return encode_script(module, None, homes.match)


def _restore_input_shapes(module: Any, archive: TorchZip) -> None:
    """torch's own `_restore_shapes` fails on an input that is a tuple."""
    with zipfile.ZipFile(checkpoint := io.BytesIO(), "w") as examples:
        examples.writestr("examples/version", "3")
        examples.writestr("examples/data.pkl", archive.read_metadata("traced_inputs.pkl"))
    checkpoint.seek(0)
    homes = Homes()
    try:
        tags: list[Any] = [_pickle.restore_type_tag, _pickle.build_tensorlist]
        with torch.serialization.safe_globals(tags), torch.serialization.skip_data():
            by_method = torch.load(checkpoint, homes.note, weights_only=True)
        for name, inputs in by_method.items():
            values = list(module._c._get_method(name).graph.inputs())[1:]
            for value, example in zip(values, inputs, strict=False):
                value.setType(_shaped(value.type(), example, homes))
    except Exception as error:  # the module is whole without them
        message = f"the shapes of the traced inputs are left out ({error!r:.200})."
        warnings.warn(message, CaskWarning, stacklevel=2)


def _shaped(declared: Any, example: Any, homes: Homes) -> Any:
    if declared.kind() == "TensorType":
        device = torch.device(homes.of(example.untyped_storage()))
        return C.TensorType.create_from_tensor(example).with_device(device)
    if declared.kind() == "TupleType" and not is_named_tuple(declared):
        pairs = zip(declared.elements(), example, strict=True)
        return C.TupleType([_shaped(item, value, homes) for item, value in pairs])
    return declared


def _refuse_native(data: bytes) -> None:
    if b"__torch__.torch.classes" in data:
        raise UnsupportedError(
            "it holds an object of a native class, as quantized modules do, whose state is opaque. "
            "Keep the TorchScript file; or quantize the float model with torchao, export that and "
            "give it to torchcask.save."
        )


def _check_storable(code: dict[str, bytes]) -> None:
    for path, text in code.items():
        text = _STRING.sub(b'""', text)
        if re.search(rb"^ +__forward(_pre)?_hooks__ = \[[^\]]", text, re.MULTILINE):
            raise UnsupportedError(
                f"a module in {path} has a hook. Move its work into `forward`, and script it again."
            )
        for match in set(_OPERATOR.findall(text)):
            namespace, name = map(bytes.decode, match)
            operator = f"{namespace}::{name}"
            if namespace == "prim" or C._jit_get_schemas_for_operator(operator):
                continue
            if namespace in TORCH_NAMESPACES and decode_operator(operator) is None:
                raise VersionError(f"it calls {operator}, which this torch lacks. Use another.")
            if namespace not in TORCH_NAMESPACES:
                raise UnknownOperatorError(
                    f"it calls {operator}, which is not registered. {import_advice(namespace)}"
                )


def _check_harmless(path: str, code: bytes) -> None:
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
