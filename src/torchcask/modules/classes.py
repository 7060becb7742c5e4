"""The classes of a loaded model's own modules: those that are not torch.nn's."""

import contextlib
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import torch
from torch import nn

from torchcask.errors import UnsupportedError
from torchcask.modules.builtins import BUILTINS, equals
from torchcask.modules.codegen import generate
from torchcask.modules.generated import GeneratedModule
from torchcask.modules.layers import layer_class
from torchcask.modules.library import Library
from torchcask.modules.misses import ModuleMiss
from torchcask.schema.model import MEMBER, Class
from torchcask.values.names import ANCESTORS, check_name

_UNSET = object()


class Blueprint:
    """A stored class, and the Python class that is made from it. Copies of a module share it."""

    def __init__(self, stored: Class, library: Library) -> None:
        self.stored = stored
        self.library = library
        self.baked = frozenset(stored.baked)
        self.cls = self._make_class()

    def _make_class(self) -> type[nn.Module]:
        stored = self.stored
        base = layer_class(stored.base)
        if stored.name is None:
            return base
        members: dict[str, Any] = {"_torchcask": self, "__module__": __name__}
        members[ANCESTORS] = stored.ancestors
        members |= {name: _alias(name, path) for name, path in stored.aliases.items()}
        if not stored.inherits_forward:
            members["forward"] = _without_code
        for method in stored.methods:
            if method.name != "forward":
                check_name(method.name, "method")
            members[method.name] = generate(method, self.library)
        name = stored.name.name.rpartition(".")[2]
        bases = (StoredModule,) if base is nn.Module else (StoredModule, base)
        return type(name if name.isidentifier() else "Module", bases, members)

    def __deepcopy__(self, _: object) -> "Blueprint":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Blueprint, (self.stored, self.library)


class StoredModule(GeneratedModule):
    """The base of the classes that stand for the model's own, and have their names."""

    _torchcask: ClassVar[Blueprint]

    def train(self, mode: bool = True) -> Any:
        stored = self._torchcask.stored
        if mode and stored.untrainable:
            raise UnsupportedError(
                f"{type(self).__name__} has no code for training mode: {stored.untrainable} Keep "
                "it in eval mode, in which it still gives gradients."
            )
        super().train(mode)
        # The user may have removed a submodule or a parameter.
        for kept in stored.kept_modes:
            if kept.mode == mode:
                with contextlib.suppress(AttributeError):
                    self.get_submodule(kept.path).training = not mode
        for its_mode, path, requires_grad in stored.gradients:
            if its_mode == mode:
                with contextlib.suppress(AttributeError):
                    self.get_parameter(path).requires_grad_(requires_grad)
        return self

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """What `to`, `half` and the like all call."""
        weights = (
            (*self.parameters(), *self.buffers()) if self._torchcask.stored.has_own_casts else ()
        )
        if any(fn(each.detach().new_empty(0)).dtype != each.dtype for each in weights):
            raise UnsupportedError(
                f"{type(self).__name__} has a cast of its own, which was not stored. Cast the "
                "original model, and save that."
            )
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def _torchcask_check(self, name: str, value: object) -> None:
        if name in self._torchcask.baked and not equals(value, vars(self).get(name, _UNSET)):
            raise UnsupportedError(
                f"the value of {type(self).__name__}.{name} is part of the stored code, which "
                "cannot follow a change. Replace the whole module; or change the original model, "
                "and save that."
            )


def _alias(name: str, path: str) -> property:
    check_name(f"{path}.{name}", "attribute")
    return property(lambda module: BUILTINS[MEMBER](module.get_submodule(path), name))


def _without_code(self: nn.Module, *args: Any, **kwargs: Any) -> NoReturn:
    raise ModuleMiss(
        f"{type(self).__name__} has no stored `forward`, as no example called it as a module. Save "
        "the original model with its path and an example in `methods`."
    )
