"""The instances of a script's own classes, its enums, and how its code reaches into objects.

No types are checked while a script runs, so a forged one can pass any value for any other. The
functions here see to it that it reads and calls nothing but what a script has defined.
"""

import enum
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import nn

from torchcask.errors import InputError, InvalidError
from torchcask.modules.generated import blank
from torchcask.schema.arguments import Global
from torchcask.schema.script import ScriptType
from torchcask.tensors.packed import is_packed
from torchcask.transpile.enumerations import DTYPES
from torchcask.values.arguments import decode_argument
from torchcask.values.classes import find_enum
from torchcask.values.names import is_taken

# The special methods that keep their names. Python calls none of these of its own accord.
_OF_MODULES = frozenset(("forward", "training", "__len__", "__getitem__", "__contains__"))
_OF_OBJECTS = frozenset(
    f"__{name}__"
    for name in """
        add and bool call contains delitem enter eq exit float ge getitem gt init int le len lt mod
        mul ne or pow setitem sub truediv xor
    """.split()  # noqa: SIM905
)


def member_name(owner: ScriptType, name: str) -> str:
    """The Python name of an attribute or method, which must not take the place of Python's own."""
    if owner.kind in ("Module", "ModuleInterface"):
        is_free = name in _OF_MODULES or not is_taken(name)
    else:
        is_special = name.startswith("__") and name.endswith("__")
        is_free = name in _OF_OBJECTS or not (is_special or name.startswith("_torchcask"))
    return name if is_free else f"_torchcask_member_{name}"


def field_name(owner: ScriptType, name: str) -> str:
    """As `member_name`, but a value must not pass for one of the special methods either."""
    is_method = name != "training" and (name in _OF_MODULES or name in _OF_OBJECTS)
    return f"_torchcask_field_{name}" if is_method else member_name(owner, name)


class ScriptedObject:
    """The base of the classes that stand for a script's own, and have their names."""

    _torchcask: ClassVar[Any]  # its `Blueprint`

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return blank, (self._torchcask,), vars(self)


def as_object(value: Any) -> Any:
    if not isinstance(value, ScriptedObject):
        raise InputError(
            f"the script needs an object of its own, and got a {type(value).__name__}."
        )
    return value


def as_module(value: Any) -> Any:
    if not isinstance(value, nn.Module):
        raise InputError(f"the script needs a module, and got a {type(value).__name__}.")
    return value


def as_packed(value: Any) -> Any:
    if not is_packed(value):
        raise InputError(f"the script needs packed weights, and got a {type(value).__name__}.")
    return value


def _as_autocast(value: Any) -> Any:
    """The class does nothing in a script: the JIT finds its blocks, and adds the casts."""
    settings = as_object(value)
    return torch.autocast(settings.device, DTYPES[settings.fast_dtype], settings._enabled)


# For torch's own contexts, what makes the real one. Tracers and compilers know those.
CONTEXTS: dict[Global, Callable[[Any], Any]] = {
    Global("torch.amp.autocast_mode", "autocast"): _as_autocast,
    Global("torch.cpu.amp.autocast_mode", "autocast"): _as_autocast,
    Global("torch.cuda.amp.autocast_mode", "autocast"): _as_autocast,
    Global("torch.autograd.grad_mode", "no_grad"): lambda _: torch.no_grad(),
}


def enter(exits: list[Callable[..., Any]], context: Any) -> Any:
    """Starts a `with` block. `exits` has the way out of each that the method is in."""
    entered = context.__enter__()
    exits.append(context.__exit__)
    return entered


def leave(exits: list[Callable[..., Any]]) -> None:
    exits.pop()(None, None, None)


def leave_all(exits: list[Callable[..., Any]]) -> None:
    while exits:
        leave(exits)


def enum_class(stored: ScriptType) -> type[enum.Enum]:
    """The user's own enum if it is imported, and otherwise one like it."""
    members = {name: decode_argument(value) for name, value in stored.constants.items()}
    if not all(isinstance(value, int | float | str) for value in members.values()):
        raise InvalidError(f"the enum {stored.name} has a value that is no number or string")
    found = find_enum(stored.python_name, members)
    return found or _stand_in_enum(stored.python_name, tuple(members.items()))


@functools.cache
def _stand_in_enum(name: Global, members: tuple[tuple[str, Any], ...]) -> type[enum.Enum]:
    class StandInEnum(enum.Enum):
        def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
            return _restore_member, (name, members, self.name)

    # A name with underscores at both ends would be a setting of the class, and no member.
    if any(member.startswith("_") and member.endswith("_") for member, _ in members):
        raise InvalidError(f"the enum {name.name} has a member with a reserved name")
    try:
        make: Any = StandInEnum
        cls: type[enum.Enum] = make(name.name, members, module=__name__)
    except (TypeError, ValueError) as error:
        raise InvalidError(f"the enum {name.name} cannot be made ({error})") from None
    if len(cls.__members__) != len(members):
        raise InvalidError(f"the enum {name.name} has a member with a reserved name")
    return cls


def _restore_member(name: Global, members: tuple[tuple[str, Any], ...], member: str) -> enum.Enum:
    return (find_enum(name, dict(members)) or _stand_in_enum(name, members))[member]
