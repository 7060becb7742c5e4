"""The modules that hold an exported program's weights. Their code is all in the one graph.

So a change to a weight's values is seen, and any other change to them is refused.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn

from torchcask.errors import UnsupportedError
from torchcask.runtime.attributes import CHANGE_THE_SOURCE, check_new_attribute
from torchcask.runtime.modes import BakedMode
from torchcask.schema.manifest import Module


class _NoHooks(OrderedDict[int, Any]):
    """A submodule's table of forward or backward hooks. It stays empty, so all can share one."""

    def __setitem__(self, _key: int, _hook: Any) -> NoReturn:
        raise _hook_refusal("a submodule")


def _hook_refusal(owner: str) -> UnsupportedError:
    return UnsupportedError(
        f"a hook on {owner} would never run: its code is part of the graph. Hook the root module, "
        "or hook the original model and export again."
    )


# The attributes of a new submodule, and those among them that each needs its own copy of.
_BLANK = vars(nn.Module())
_BLANK |= {name: _NoHooks() for name in _BLANK if name.startswith(("_forward_", "_backward_"))}
_CONTAINERS = [
    (name, type(value)) for name, value in _BLANK.items() if type(value) in (dict, OrderedDict, set)
]


class Position:
    """Where one module stands in the stored tree. The copies of a module share it."""

    __slots__ = ("children", "cls", "mode", "name", "parent", "weights")

    def __init__(self, parent: "Position | None", stored: Module, mode: BakedMode) -> None:
        self.parent = parent
        self.name = stored.name
        self.cls = stored.cls
        self.mode = mode  # of the whole graph
        self.children = 0
        self.weights: dict[str, str] = {}  # the role of each of its own
        if parent:
            parent.children += 1

    def path(self, *below: str) -> str:
        return self.parent.path(self.name, *below) if self.parent else ".".join(below)

    def __deepcopy__(self, _: object) -> "Position":
        return self


class GraphPart(nn.Module):
    """What the root and its submodules refuse alike."""

    def _torchcask_position(self) -> Position:
        raise NotImplementedError

    def _get_name(self) -> str:
        """What `repr` calls it: the original's class, where the file says."""
        name = self._torchcask_position().cls.rpartition(".")[2]
        return name if name.isidentifier() else type(self).__name__

    def train(self, mode: bool = True) -> Any:
        self._torchcask_position().mode.check(mode)
        return super().train(mode)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__dict__":  # DataParallel fills a new replica this way.
            return super().__setattr__(name, value)
        position = self._torchcask_position()
        if name in position.weights:
            self._torchcask_check_weight(name, value)
        elif name == "training":
            if value != self.training:
                position.mode.check(value)
        elif name in self._modules:
            self._torchcask_check_submodule(name, value)
        else:
            check_new_attribute(name, value, is_root=position.parent is None)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        position = self._torchcask_position()
        if name in position.weights or name in self._modules:
            raise UnsupportedError(
                f"{position.path(name)!r} cannot be removed, pruned or parametrized: the graph "
                f"reads it directly. {CHANGE_THE_SOURCE}"
            )
        super().__delattr__(name)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        self._torchcask_check_submodule(name, module)
        super().add_module(name, module)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        self._torchcask_check_weight(name, param, "parameter")
        super().register_parameter(name, param)

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        self._torchcask_check_weight(name, tensor, "buffer", "transient")
        super().register_buffer(name, tensor, persistent)

    def _torchcask_check_submodule(self, name: str, new: object) -> None:
        """Only a copy of a submodule has the same code."""
        position = self._torchcask_position()
        own = new._torchcask if isinstance(new, Submodule) else None
        if own is None or own.parent is not position or own.name != name:
            raise replaced_submodule(position.path(name))

    def _torchcask_check_weight(self, name: str, new: object, *roles: str) -> None:
        """`roles` are those that the new tensor can replace, if that is not any."""
        position = self._torchcask_position()
        path = position.path(name)
        if roles and position.weights.get(name) not in roles:
            raise UnsupportedError(
                f"the graph would never read a new {roles[0]} {path!r}, so it cannot be pruned "
                f"or given more weights. {CHANGE_THE_SOURCE}"
            )
        old = getattr(self, name, new)
        if not isinstance(new, torch.Tensor) or new.shape != getattr(old, "shape", None):
            raise UnsupportedError(
                f"{path!r} can be replaced only by a tensor of its shape, which the graph has "
                f"baked in. {CHANGE_THE_SOURCE}"
            )


def replaced_submodule(path: str) -> UnsupportedError:
    return UnsupportedError(
        f"the submodule {path!r} cannot be replaced or added: the graph has the code of the "
        f"original ones. {CHANGE_THE_SOURCE}"
    )


class Submodule(GraphPart):
    """A submodule of the original."""

    __slots__ = ("_torchcask",)
    _torchcask: Position

    def __init__(self, position: Position) -> None:
        # This leaves what `nn.Module.__init__` does, in a fraction of its time.
        vars(self).update(_BLANK)
        vars(self).update([(name, kind()) for name, kind in _CONTAINERS])
        object.__setattr__(self, "_torchcask", position)

    def _torchcask_position(self) -> Position:
        return self._torchcask

    def forward(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        raise UnsupportedError(
            f"the submodule {self._torchcask.path()!r} has no code of its own. Call the root "
            "module, or export the submodule as a further program."
        )

    def _torchcask_refuse_hook(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        raise _hook_refusal(f"the submodule {self._torchcask.path()!r}")

    register_forward_hook = _torchcask_refuse_hook
    register_forward_pre_hook = _torchcask_refuse_hook
    register_backward_hook = _torchcask_refuse_hook
    register_full_backward_hook = _torchcask_refuse_hook
    register_full_backward_pre_hook = _torchcask_refuse_hook

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """What `to`, `float`, `cuda` and the like all call. The root's does not come here."""
        tensors = (*self.parameters(recurse), *self.buffers(recurse))
        for dtype, device in {(tensor.dtype, tensor.device) for tensor in tensors}:
            converted = fn(torch.empty(0, dtype=dtype, device=device))
            if (converted.dtype, converted.device) != (dtype, device):
                raise UnsupportedError(
                    f"the submodule {self._torchcask.path()!r} cannot be cast or moved alone: the "
                    "graph has its dtypes and devices baked in. Cast or move the root module."
                )
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_torchcask": self._torchcask}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        object.__setattr__(self, "_torchcask", state.pop("_torchcask"))
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def _replicate_for_data_parallel(self) -> "Submodule":
        replica = object.__new__(Submodule)
        replica.__setstate__(self.__getstate__())
        vars(replica).update(
            _parameters={},
            _buffers=dict(self._buffers),
            _modules=dict(self._modules),
            _is_replica=True,
        )
        return replica
