"""The `ScriptModule` that `load` returns. What it cannot honour, it refuses with a `CaskError`."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn, cast

import torch
from torch import nn
from torch.jit._script import RecursiveScriptModule

from torchcask.errors import UnsupportedError
from torchcask.runtime.attributes import CHANGE_THE_SOURCE, check_new_attribute
from torchcask.runtime.modes import layer_is_live, mode_refusal
from torchcask.schema.arguments import Argument
from torchcask.schema.signatures import parse_signature
from torchcask.values.arguments import encode_argument
from torchcask.values.names import ORIGIN


class LoadedScriptModule(RecursiveScriptModule):
    def train(self, mode: bool = True) -> "LoadedScriptModule":
        if mode and not self._c.hasattr("training"):
            _refuse("train once it is frozen")
        for path, module in self.named_modules():
            if getattr(module, "training", None) != mode:
                _check_mode(module, path, mode)
        return super().train(mode)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """What `to`, `float`, `cuda` and the like all call."""
        modules = list(self.modules()) if recurse else [self]
        for weight in (weight for module in modules for weight in _frozen_weights(module)):
            probe = torch.empty(0, dtype=weight.dtype, device=weight.device)
            converted = fn(probe)
            if converted.dtype != probe.dtype:
                raise UnsupportedError(
                    f"the module is frozen: its weights are {probe.dtype} constants in its graphs. "
                    "Cast the model first, and freeze it again."
                )
            if converted.device != probe.device:
                raise UnsupportedError(
                    "the module is frozen: its weights are constants in its graphs. Load it with "
                    f"device={str(converted.device)!r}."
                )
        for module in modules:
            nn.Module._apply(module, fn, recurse=False)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        # torch keeps a name that the type lacks on the Python side, where no graph reads it.
        if not (self._c.hasattr(name) or name == "training"):
            check_new_attribute(name, value, is_root=vars(self).get("_torchcask_is_root", False))
        _check_untying(self, name)
        _check_staying_on_meta(self, [value])
        with _refusing(f"take this value for {name!r}"):
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name not in vars(self) and self._c.hasattr(name):
            _refuse(f"do without {name!r}")
        super().__delattr__(name)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        setattr(self, name, module)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        with _refusing(f"take the parameter {name!r}"):
            super().register_parameter(name, param)

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        with _refusing(f"take the buffer {name!r}"):
            super().register_buffer(name, tensor, persistent)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        _check_staying_on_meta(self, state_dict.values() if assign else ())
        for module in self.modules() if assign else ():  # before any weight has changed
            for name in vars(module).get("_torchcask_ties", ()):
                _check_untying(module, name)
        return super().load_state_dict(state_dict, strict, assign)

    def _adopt_copy(self, copy: Any) -> "LoadedScriptModule":
        twin = adopt(copy)
        if "_torchcask_on_meta" in vars(self):
            keep_on_meta(twin)
        if ORIGIN in vars(self):
            vars(twin)[ORIGIN] = vars(self)[ORIGIN]
        return twin

    def __copy__(self) -> "LoadedScriptModule":
        return self._adopt_copy(super().__copy__())

    def __deepcopy__(self, memo: dict[int, Any] | None) -> "LoadedScriptModule":
        # torch's copy of a parameter is a result computed from it, which no optimizer takes.
        with torch.no_grad():
            twin = self._adopt_copy(super().__deepcopy__(memo))
        copies: dict[int, nn.Parameter] = {}
        for old, new in zip(self.modules(), twin.modules(), strict=True):
            for name, parameter in old.named_parameters(recurse=False, remove_duplicate=False):
                copy = nn.Parameter(getattr(new, name), parameter.requires_grad)
                cast("Any", new)._c.setattr(name, copies.setdefault(id(parameter), copy))
        return twin


def adopt(root: Any) -> LoadedScriptModule:
    """Makes torch's wrappers of a tree of modules ours."""
    holders: dict[int, list[tuple[Any, str]]] = {}  # of each weight, by the tensor's address
    for module in root.modules():
        object.__setattr__(module, "__class__", LoadedScriptModule)
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            holders.setdefault(tensor._cdata, []).append((module, name))
    for tie in holders.values():
        if len(tie) == 1:
            continue
        native = [(module._c, name) for module, name in tie]
        for module, name in tie:
            vars(module).setdefault("_torchcask_ties", {})[name] = native
    vars(root)["_torchcask_is_root"] = True
    return root  # type: ignore[no-any-return]


def keep_on_meta(root: nn.Module) -> None:
    """For a module whose graphs have devices or constants on `meta`."""
    for module in root.modules():
        vars(module)["_torchcask_on_meta"] = True


def _check_staying_on_meta(module: Any, values: Iterable[Any]) -> None:
    is_real = any(isinstance(value, torch.Tensor) and not value.is_meta for value in values)
    if is_real and "_torchcask_on_meta" in vars(module):
        raise UnsupportedError(
            "the module's graphs are on the device meta, and cannot compute with real weights. "
            "Load the file on a real device."
        )


def _check_untying(module: Any, name: str) -> None:
    """Tracing reads a tied weight under only one of its names."""
    for holder, own in vars(module).get("_torchcask_ties", {}).get(name, ()):
        reads = (node for graph in _graphs(holder) for node in graph.findAllNodes("prim::GetAttr"))
        if not any(node.s("name") == own for node in reads):
            raise UnsupportedError(
                f"{name!r} is tied to another weight, and the graph cannot tell them apart. Copy "
                "the new values into it, as load_state_dict does without assign=True."
            )


def _refuse(action: str) -> NoReturn:
    raise UnsupportedError(f"a TorchScript module cannot {action}. {CHANGE_THE_SOURCE}")


@contextlib.contextmanager
def _refusing(action: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TypeError, AttributeError) as error:
        _refuse(f"{action} ({str(error).strip()[:200].rstrip('.')})")


def _unsupported(name: str) -> Callable[..., NoReturn]:
    return lambda *_args, **_kwargs: _refuse(f"run {name}()")


# torch puts a function named `fail` in the place of each method of `nn.Module` that it has not
# vetted for TorchScript. These only go through the tree and its tensors, and so they work.
_WORKING = ("bfloat16", "xpu", "requires_grad_", "get_submodule", "get_parameter", "get_buffer")
for _name, _method in vars(RecursiveScriptModule).items():
    if getattr(_method, "__name__", None) == "fail":
        _replacement = vars(nn.Module)[_name] if _name in _WORKING else _unsupported(_name)
        setattr(LoadedScriptModule, _name, _replacement)


def _graphs(native: Any) -> list[Any]:
    return [native._get_method(name).graph for name in native._method_names()]


def _frozen_weights(module: Any) -> list[torch.Tensor]:
    """The float constants that may have been weights.

    Freezing takes the training flag away, unless it is told to keep it. Then we go by their use.
    """
    is_frozen = not module._c.hasattr("training")
    nodes = (node for graph in _graphs(module._c) for node in graph.findAllNodes("prim::Constant"))
    tensors = (node.output() for node in nodes if "Tensor" in str(node.output().type()))
    values = [value.toIValue() for value in tensors if is_frozen or _is_used_as_weight(value)]
    leaves = torch.utils._pytree.tree_leaves(values)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]


def _is_used_as_weight(value: Any) -> bool:
    for use in value.uses():
        if use.user.kind().startswith("aten::") and use.user.schema() != "(no schema)":
            parameters = parse_signature(use.user.schema()).parameters[use.offset :]
            if parameters and parameters[0].name in ("weight", "bias", "params"):
                return True
    return False


def _check_mode(module: Any, path: str, mode: bool) -> None:
    """A trace has each layer's training flag as a constant, and no control flow."""
    for graph in _graphs(module._c):
        if graph.findNode("prim::If"):
            continue
        for node in graph.nodes():
            if _is_baked_in_as(node, not mode):
                layer = f"{node.kind()} in {repr(path) if path else 'the root module'}"
                raise mode_refusal(layer, mode, "trace")


def _is_baked_in_as(node: Any, live: bool) -> bool:
    if not node.kind().startswith("aten::") or node.schema() == "(no schema)":
        return False
    values: dict[str, Argument] = {}
    parameters = parse_signature(node.schema()).parameters
    for parameter, value in zip(parameters, node.inputs(), strict=False):
        is_constant = value.node().kind() == "prim::Constant"
        if parameter.type == "bool" and not is_constant:
            return False
        is_plain = is_constant and value.type().kind() != "TensorType"
        values[parameter.name] = encode_argument(value.toIValue(), str) if is_plain else "unknown"
    return layer_is_live(node.kind(), values) == live
