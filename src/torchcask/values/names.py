"""The names that a weight, a submodule or a program cannot have on an `nn.Module`."""

from torch import nn

from torchcask.errors import ForbiddenError

# The attribute in which what a load returns keeps the `Store` that it came from.
ORIGIN = "_torchcask_origin"
# Where an `nn.Module` keeps its hooks.
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_hooks", "_backward_pre_hooks")
# The attribute in which a loaded model's class has the names of the original's bases.
ANCESTORS = "_torchcask_ancestors"
_TAKEN = frozenset([*dir(nn.Module), *vars(nn.Module())])


def is_taken(name: str) -> bool:
    is_special = name.startswith("__") and name.endswith("__")
    return name in _TAKEN or is_special or name.startswith("_torchcask")


def check_name(name: str, what: str) -> None:
    """Checks a dotted name from a file, or for one."""
    for part in name.split("."):
        if is_taken(part):
            raise ForbiddenError(
                f"the {what} {name!r} would replace nn.Module's attribute {part!r}. Rename it."
            )
