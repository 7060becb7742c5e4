"""The `ScriptModule` that `load` returns. What it cannot honour, it refuses with a `CaskError`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn
from torch.jit._script import RecursiveScriptModule

from torchcask.errors import UnsupportedError
from torchcask.runtime.attributes import CHANGE_THE_SOURCE, check_new_attribute
from torchcask.runtime.modes import layer_is_live, mode_refusal
from torchcask.schema.arguments import Argument
from torchcask.schema.signatures import parse_signature
from torchcask.values.arguments import encode_argument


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
        for weight in _frozen_weights(self):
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
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def __setattr__(self, name: str, value: Any) -> None:
        # torch keeps a name that the type lacks on the Python side, where no graph reads it.
        if not (self._c.hasattr(name) or name == "training"):
            check_new_attribute(name, value, is_root=vars(self).get("_torchcask_is_root", False))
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

    def __copy__(self) -> "LoadedScriptModule":
        return adopt(super().__copy__())

    def __deepcopy__(self, memo: dict[int, Any] | None) -> "LoadedScriptModule":
        return adopt(super().__deepcopy__(memo))


def adopt(root: Any) -> LoadedScriptModule:
    """Makes torch's wrappers of a tree of modules ours."""
    for module in root.modules():
        object.__setattr__(module, "__class__", LoadedScriptModule)
    vars(root)["_torchcask_is_root"] = True
    return root  # type: ignore[no-any-return]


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


def _graphs(module: Any) -> list[Any]:
    return [module._c._get_method(name).graph for name in module._c._method_names()]


def _frozen_weights(module: Any) -> list[torch.Tensor]:
    """The float constants of a module that freezing has left without its training flag."""
    if module._c.hasattr("training"):
        return []
    nodes = [node for graph in _graphs(module) for node in graph.findAllNodes("prim::Constant")]
    values = [node.output().toIValue() for node in nodes if "Tensor" in str(node.output().type())]
    leaves = torch.utils._pytree.tree_leaves(values)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]


def _check_mode(module: Any, path: str, mode: bool) -> None:
    """A trace has each layer's training flag as a constant, and no control flow."""
    for graph in _graphs(module):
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
