"""The base of the module classes that a load generates."""

from typing import Any, ClassVar

import torch
from torch import nn

# Stands for the new value of an attribute that is being deleted.
DELETED = object()


class GeneratedModule(nn.Module):
    """A subclass decides which changes its code can follow.

    Its `_torchcask` makes the class again in another process, and has it as `cls`.
    """

    _torchcask: ClassVar[Any]

    def _torchcask_check(self, name: str, value: object) -> None:
        """Raises if the attribute cannot take this value."""
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        self._torchcask_check(name, value)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self._torchcask_check(name, DELETED)
        super().__delattr__(name)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        self._torchcask_check(name, module)
        super().add_module(name, module)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        self._torchcask_check(name, param)
        super().register_parameter(name, param)

    def register_buffer(
        self, name: str, tensor: torch.Tensor | None, persistent: bool = True
    ) -> None:
        self._torchcask_check(name, tensor)
        super().register_buffer(name, tensor, persistent)

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return blank, (self._torchcask,), self.__getstate__()  # type: ignore[no-untyped-call]


def blank(blueprint: Any) -> Any:
    return object.__new__(blueprint.cls)
