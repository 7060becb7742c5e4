"""The `ScriptModule` that `load` returns. What it cannot honour, it refuses with a `CaskError`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, cast

import torch
from torch import nn
from torch.jit._script import RecursiveScriptModule

from torchcask.errors import UnsupportedError
from torchcask.runtime import script_restrictions as restrictions
from torchcask.runtime.attributes import CHANGE_THE_SOURCE, check_new_attribute
from torchcask.runtime.script_restrictions import RESTRICTIONS
from torchcask.values.names import ORIGIN


class LoadedScriptModule(restrictions.RestrictedModule, RecursiveScriptModule):
    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """What `to`, `float`, `cuda` and the like all call."""
        modules = list(self.modules()) if recurse else [self]
        restrictions.check_conversion(modules, fn)
        for module in modules:
            nn.Module._apply(module, fn, recurse=False)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        # torch keeps a name that the type lacks on the Python side, where no graph reads it.
        if not (self._c.hasattr(name) or name == "training"):
            check_new_attribute(name, value, is_root=vars(self).get("_torchcask_is_root", False))
        restrictions.check_assignment(self, name, value)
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

    def _adopt_copy(self, copy: Any) -> "LoadedScriptModule":
        twin = adopt(copy)
        for path, module in self.named_modules(remove_duplicate=False):
            if RESTRICTIONS in vars(module):
                vars(twin.get_submodule(path))[RESTRICTIONS] = vars(module)[RESTRICTIONS]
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
