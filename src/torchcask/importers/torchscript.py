"""Files from `torch.jit.save`.

Only torch can compile the code in them, and loading can run some of it. So the code is checked
before torch sees the file.
"""

import io
import re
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
from torchcask.importers.script_code import STRING_LITERAL, check_harmless
from torchcask.importers.torch_zip import TorchZip
from torchcask.operators.naming import decode_operator
from torchcask.operators.packages import import_advice
from torchcask.operators.policy import TORCH_NAMESPACES
from torchcask.schema.contents import Contents
from torchcask.schema.script import PACKED_CLASSES
from torchcask.script.encoding import encode_script
from torchcask.script.native import JitType, ModuleWrapper
from torchcask.script.probes import C
from torchcask.script.types import is_named_tuple

# The only members that torch is shown. A `model.json` would select its older reader, which runs
# more of the file's code.
_PROGRAM = re.compile(r"version|byteorder|(data|constants)\.pkl|(\.data|code|data|constants)/.*")
_HOOKS = re.compile(rb"^ +__forward(_pre)?_hooks__ = \[[^\]]", re.MULTILINE)
_NATIVE_CLASS = re.compile(rb"c(__torch__\.torch\.classes[\w.]{0,200})\n(\w{1,200})\n")
_OPERATOR_CALL = re.compile(rb"(?<![\w.])ops\.(\w+)\.(\w+)\(")


def import_torchscript(archive: TorchZip, trust: bool) -> Contents:
    _check(archive, trust)
    homes = ScriptHomes(archive)
    module = load_with_torch(archive, homes.location)
    if "traced_inputs.pkl" in archive.paths:
        _restore_input_shapes(module, archive)
    return encode_script(module, None, homes.match)


def _check(archive: TorchZip, trust: bool) -> None:
    paths = filter(_PROGRAM.fullmatch, archive.paths)
    code = {path: archive.read_metadata(path) for path in paths if path.lower().endswith(".py")}
    # These refusals come first, so that nobody is asked to trust a file that cannot be converted.
    for path in ("data.pkl", "constants.pkl"):
        _refuse_native(archive.read_metadata(path))
    for path, text in code.items():
        _check_storable(path, text)
    if not trust:
        for path, text in code.items():
            check_harmless(path, text)


def load_with_torch(archive: TorchZip, location: str | None) -> ModuleWrapper:
    """Only for a file that `import_torchscript` accepts. `location` is the `map_location`."""
    with archive.rezipped(filter(_PROGRAM.fullmatch, archive.paths), ".pt") as copy:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)
                warnings.simplefilter("ignore", FutureWarning)
                return torch.jit._serialization.load(copy, map_location=location)
        except Exception as error:  # torch's reader, unpickler and compiler each have their own
            raise InvalidError(f"torch cannot load it ({str(error).strip()[:500]})") from None


def _restore_input_shapes(module: ModuleWrapper, archive: TorchZip) -> None:
    """Gives each method's inputs the types of the examples that it was traced with.

    torch's own `_restore_shapes` fails on an input that is a tuple.
    """
    # Wrapped as a checkpoint, the pickle can be read with `weights_only`, which runs no code.
    checkpoint = io.BytesIO()
    with zipfile.ZipFile(checkpoint, "w") as examples:
        examples.writestr("examples/version", "3")
        examples.writestr("examples/data.pkl", archive.read_metadata("traced_inputs.pkl"))
    checkpoint.seek(0)
    homes = Homes()
    try:
        tags: list[Any] = [_pickle.restore_type_tag, _pickle.build_tensorlist]
        with torch.serialization.safe_globals(tags), torch.serialization.skip_data():
            by_method = torch.load(checkpoint, map_location=homes.note, weights_only=True)
        for name, inputs in by_method.items():
            graph = module._c._get_method(name).graph
            values = list(graph.inputs())[1:]  # without `self`
            for value, example in zip(values, inputs, strict=False):
                value.setType(_shaped(value.type(), example, homes))
    except Exception as error:  # the module is whole without them
        message = f"the shapes of the traced inputs are left out ({error!r:.200})."
        warnings.warn(message, CaskWarning, stacklevel=2)


def _shaped(declared: JitType, example: Any, homes: Homes) -> JitType:
    if declared.kind() == "TensorType":
        device = torch.device(homes.of(example.untyped_storage()))
        return C.TensorType.create_from_tensor(example).with_device(device)
    if declared.kind() == "TupleType" and not is_named_tuple(declared):
        pairs = zip(declared.elements(), example, strict=True)
        return C.TupleType([_shaped(item, value, homes) for item, value in pairs])
    return declared


def _refuse_native(data: bytes) -> None:
    """A pickle spells a class as its module and its name, each on a line."""
    for module, cls in set(_NATIVE_CLASS.findall(data)):
        name = b".".join((module, cls)).decode()
        if name not in PACKED_CLASSES:
            raise UnsupportedError(
                f"it holds a {name.removeprefix('__torch__.')}, a native class whose state "
                "is opaque. Convert the module from before optimize_for_mobile or any other "
                "back end changed it; or keep that state in tensors, and script it again."
            )


def _check_storable(path: str, code: bytes) -> None:
    """Refuses code that has hooks, or that calls an operator which this process lacks."""
    code = STRING_LITERAL.sub(b'""', code)
    if _HOOKS.search(code):
        raise UnsupportedError(
            f"a module in {path} has a hook. Move its work into `forward`, and script it again."
        )
    for namespace, name in set(_OPERATOR_CALL.findall(code)):
        _check_registered(namespace.decode(), name.decode())


def _check_registered(namespace: str, name: str) -> None:
    operator = f"{namespace}::{name}"
    if namespace == "prim" or C._jit_get_schemas_for_operator(operator):
        return
    if namespace not in TORCH_NAMESPACES:
        raise UnknownOperatorError(
            f"it calls {operator}, which is not registered. {import_advice(namespace)}"
        )
    # Looking for one of torch's own operators imports the module that registers it.
    if decode_operator(operator) is None:
        raise VersionError(f"it calls {operator}, which this torch lacks. Use another.")
