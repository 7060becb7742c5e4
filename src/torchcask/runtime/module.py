"""The `nn.Module` that `load` returns for exported programs."""

import copy
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from torchcask.errors import UnsupportedError, UsageError
from torchcask.runtime.plan import Plan
from torchcask.runtime.submodules import GraphPart, Position


class LoadedModule(GraphPart):
    """One program is `forward`. Named programs are methods, over one set of weights."""

    _torchcask: Plan

    def __init__(self, plan: Plan) -> None:
        """Without its weights, which `plan.slots.set` puts in."""
        vars(self)["_torchcask"] = plan
        super().__init__()
        plan.slots.grow(self)
        for name in plan.runners.keys() & self._modules.keys():
            # `model.encoder` is both a program and a submodule: calling the one runs the other.
            vars(self._modules[name])["forward"] = _Method(self, name)
        self.register_load_state_dict_post_hook(_after_load_state_dict)  # type: ignore[no-untyped-call]

    def _torchcask_position(self) -> Position:
        return self._torchcask.slots.root

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return _run(self, "forward", args, kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "_torchcask" or name not in self._torchcask.runners:
                raise

        def method(self: LoadedModule, /, *args: Any, **kwargs: Any) -> Any:
            return _run(self, name, args, kwargs)

        method.__name__ = name
        return types.MethodType(method, self)

    def __dir__(self) -> Iterable[str]:
        return sorted({*super().__dir__(), *self._torchcask.runners})  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        return f"programs: {', '.join(self._torchcask.runners)}"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """What `to`, `float`, `cuda` and the like all call."""
        from torchcask.runtime.moves import Move

        move = Move(self._torchcask, self._torchcask.slots.get(self), fn)
        if not recurse and self._modules and move.plan is not self._torchcask:
            raise UnsupportedError(
                "the root cannot be cast or moved without its submodules, as they share one "
                "graph. Leave out recurse=False."
            )
        for module in self.modules() if recurse else [self]:
            nn.Module._apply(module, move.convert, recurse=False)
        move.finish(self)
        self._torchcask = move.plan
        return self

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        from torchcask.runtime.assignment import plan_assignment

        # The check comes before any weight changes, so that a refusal leaves the module as it was.
        assign = metadata.get("assign_to_params_buffers")
        vars(self)["_torchcask_pending"] = plan_assignment(self, state, prefix) if assign else None
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def __deepcopy__(self, memo: dict[int, Any]) -> "LoadedModule":
        from torchcask.runtime.sharing import shared_copies

        # A Parameter's own copy would part it from the others on its storage.
        memo |= shared_copies(self._torchcask.slots.present(self), memo)
        twin = object.__new__(type(self))
        memo[id(self)] = twin
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))  # type: ignore[no-untyped-call]
        return twin


def _run(module: LoadedModule, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    plan = module._torchcask
    if name not in plan.runners:
        raise UsageError(f"the module has no forward. Call one of: {', '.join(plan.runners)}.")
    return plan.runners[name](module, args, kwargs)


class _Method:
    """A program as the `forward` of the submodule that has its name."""

    def __init__(self, module: LoadedModule, name: str) -> None:
        self._module = module
        self._name = name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _run(self._module, self._name, args, kwargs)


def _after_load_state_dict(module: LoadedModule, _: object) -> None:
    finish = vars(module).pop("_torchcask_pending", None)
    if finish:
        module._torchcask = finish()
