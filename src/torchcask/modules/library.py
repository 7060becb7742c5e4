"""What to call for each function that a model's code names."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from torchcask import compat
from torchcask.errors import ForbiddenError
from torchcask.modules.builtins import BUILTINS
from torchcask.operators.functions import Function, find_function
from torchcask.operators.policy import Policy
from torchcask.schema.model import Call
from torchcask.schema.program import Node, Operator
from torchcask.schema.signatures import Signature, parse_signature

if TYPE_CHECKING:
    from torchcask.operators.linking import Link


class Library:
    """The operators of one model, linked to this process.

    `devices` leads from each stored device that the load changed to what it is now.
    """

    def __init__(
        self,
        operators: tuple[Operator, ...],
        opset_version: dict[str, int],
        torch_version: str,
        policy: Policy,
        devices: Mapping[str, str],
    ) -> None:
        self.operators = {operator.name: operator for operator in operators}
        self.opset_version = opset_version
        self.devices = devices
        self._arguments = (operators, opset_version, torch_version, policy, devices)
        self._torch_version = torch_version
        self._links: dict[str, Link] = {}
        if operators:  # Most models call none by name, and the import is a twentieth of a load.
            from torchcask.operators.linking import Linker

            linker = Linker(policy, opset_version, torch_version)
            self._links = {each.name: linker.link(each, _every_parameter) for each in operators}

    def function(self, name: str) -> Function:
        if name in self._links:
            return self._links[name].op
        found = BUILTINS.get(name) or find_function(name)
        if found is None:
            raise ForbiddenError(
                f"it calls {name!r}, which is not among the functions of torch "
                f"{compat.TORCH_VERSION} that are known to touch only their tensors. It was saved "
                f"with torch {self._torch_version[:40]}: use that, and upgrade torchcask."
            )
        return found

    def fitted(self, call: Call) -> Call:
        """The call with the arguments that its operator takes in this process."""
        link = self._links.get(call.function)
        if link is None or link.running is None:
            return call
        from torchcask.operators.drift import refit

        stored = parse_signature(self.operators[call.function].schema or "")
        node = refit(Node(call.name, 0, call.args, call.kwargs), stored, link.running)
        return replace(call, args=node.args, kwargs=node.kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # The process that unpickles it may have other operators, so it links them again.
        return Library, self._arguments


def _every_parameter(signature: Signature) -> set[str]:
    return {parameter.name for parameter in signature.parameters}
