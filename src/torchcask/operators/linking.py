"""Finds what to call for each stored operator, or says why nothing can be."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from msgspec import Struct
from msgspec.structs import replace

from torchcask import compat
from torchcask.errors import CaskError, UnknownOperatorError, UsageError, VersionError, placed
from torchcask.operators.handlers import HANDLERS
from torchcask.operators.naming import Op, Resolved, decode_operator
from torchcask.operators.policy import TORCH_NAMESPACES, Policy
from torchcask.operators.substitutes import as_operator
from torchcask.operators.traits import parameters_of
from torchcask.operators.twins import checked_twin
from torchcask.operators.upgraders import find_upgrader, has_upgraders
from torchcask.schema.arguments import OperatorRef, leaves
from torchcask.schema.program import FETCH, Function, Node, Operator, Program
from torchcask.schema.signatures import Signature, parse_signature


class Link(Struct, frozen=True):
    """What to call for a stored operator."""

    op: Op
    running: Signature | None = None  # the schema to refit calls to, if it is not the stored one


class LinkedProgram(Struct, frozen=True):
    program: Program  # with its calls fitted to this process's operators
    ops: list[Any]  # the `Op` for each entry of `program.operators`


# Given an operator's stored signature, names the parameters that some call of the operator sets to
# anything but their default.
GivenParameters = Callable[[Signature], set[str]]


class Linker:
    """Links the operators of one program."""

    def __init__(
        self, policy: Policy, opset_version: Mapping[str, int], torch_version: str
    ) -> None:
        self._policy = policy
        self._opsets = opset_version
        self._torch_version = torch_version

    def link(self, stored: Operator, given: GivenParameters) -> Link:
        """Raises if the operator is forbidden, is not registered, or has changed too much."""
        is_from_torch = stored.namespace in TORCH_NAMESPACES
        # Looking up one of torch's operators can import more of torch, so the policy comes first.
        if is_from_torch:
            self._policy.check(stored)
        resolved = decode_operator(stored.name) or Resolved(None, None)
        op = resolved.op
        schema = resolved.schema
        has_changed = op is None or schema != stored.schema
        upgrader = find_upgrader(stored, self._opsets.get(stored.namespace), has_changed)
        if op is None and upgrader is None:
            raise self._missing(stored)
        # Registering a handler is itself consent to call its operators.
        if not is_from_torch and stored.namespace not in HANDLERS:
            self._policy.check(stored)
        if upgrader:
            return Link(as_operator(stored, upgrader))
        twin = checked_twin(stored.name, op)
        if twin:
            op = as_operator(Operator(stored.name, schema), twin)
        if has_changed:
            return Link(op, self._compatible_signature(stored, schema, given))
        return Link(op)

    def _compatible_signature(
        self, stored: Operator, schema: str | None, given: GivenParameters
    ) -> Signature:
        """The running `schema`, parsed. Raises if the stored calls cannot be refitted to it."""
        # Schemas seldom change, so an ordinary load does not import `drift`.
        from torchcask.operators.drift import difference

        fault: str | None
        if stored.schema and schema:
            old = parse_signature(stored.schema)
            new = parse_signature(schema)
            fault = difference(old, new, given(old))
            if not fault:
                return new
        else:
            fault = "only one of the two has a schema"
        raise self.changed(stored, f"{fault}. It was {stored.schema}, and is {schema}")

    def upgrades(self, stored: Operator) -> bool:
        """Whether an upgrader applies to the operator although its schema is unchanged."""
        opset_version = self._opsets.get(stored.namespace)
        return find_upgrader(stored, opset_version, has_changed=False) is not None

    def changed(self, stored: Operator, how: str) -> VersionError:
        """The error for an operator that is no longer what it was when the file was saved."""
        return VersionError(
            f"{stored.name} has changed since it was saved (with torch {self._torch_version}; this "
            f"is {compat.TORCH_VERSION}): {how}. Use the versions that saved it, or "
            "torchcask.register_upgrader."
        )

    def _missing(self, stored: Operator) -> CaskError:
        if stored.namespace == "autograd_function":
            advice = "Import the module that defines it before loading."
        elif stored.namespace in TORCH_NAMESPACES:
            return self.changed(stored, "this torch does not have it")
        elif stored.namespace in HANDLERS:
            advice = f"The handler for {stored.namespace!r} does not know it; update its package."
        else:
            from torchcask.operators.packages import import_advice

            advice = import_advice(stored.namespace)
        return UnknownOperatorError(f"it calls {stored.name}, which is not registered. {advice}")


def link_program(program: Program, policy: Policy) -> LinkedProgram:
    """Links every operator of the program. An error names the first node that uses the operator."""
    linker = Linker(policy, program.opset_version, program.torch_version)
    links: list[Link] = []
    for index, stored in enumerate(program.operators):
        try:
            links.append(linker.link(stored, functools.partial(_given_parameters, program, index)))
        except CaskError:
            with placed(_first_use(program, index)):
                raise
    if any(link.running for link in links):
        _check_passed_operators(program, links, linker)
        program = _refitted(program, links)
    return LinkedProgram(program, [link.op for link in links])


def _first_use(program: Program, operator: int) -> str:
    for node in program.nodes():
        if node.operator == operator or operator in _passed_operators(node):
            return f"node {node.name!r}"
    return "the operator table"


def _passed_operators(node: Node) -> list[int]:
    """The operators among the node's arguments, which a higher-order operator will call."""
    arguments = (leaf for argument in node.arguments() for leaf in leaves(argument))
    return [leaf.index for leaf in arguments if isinstance(leaf, OperatorRef)]


def _given_parameters(program: Program, operator: int, signature: Signature) -> set[str]:
    from torchcask.operators.drift import departs_from_default

    parameters = {parameter.name: parameter for parameter in signature.parameters}
    return {
        name
        for node in program.nodes()
        if node.operator == operator
        for name, argument in signature.bind(node).items()
        if departs_from_default(parameters[name], argument)
    }


def _check_passed_operators(program: Program, links: list[Link], linker: Linker) -> None:
    """Refuses a change that needs refitting in an operator that a higher-order operator calls.

    Each higher-order operator passes arguments on in its own way, so they cannot be rewritten. Only
    new parameters at the end do no harm.
    """
    passed = {index for node in program.nodes() for index in _passed_operators(node)}
    for _, graph in program.graph.walk():
        passed |= {
            each.operator for each in graph.attributes.values() if isinstance(each, Function)
        }
    for index in passed:
        running = links[index].running
        if running is None:
            continue
        stored = program.operators[index]
        old = [(each.name, each.default) for each in parameters_of(stored)]
        new = [(each.name, each.default) for each in running.parameters]
        if old != new[: len(old)]:
            how = "its arguments moved or changed defaults, inside a higher-order operator"
            raise linker.changed(stored, how)


def _refitted(program: Program, links: list[Link]) -> Program:
    from torchcask.operators.drift import refit

    def refit_node(node: Node) -> Node:
        if node.operator == FETCH:
            return node
        running = links[node.operator].running
        if running is None:
            return node
        stored = parse_signature(program.operators[node.operator].schema or "")
        return refit(node, stored, running)

    return replace(program, graph=program.graph.map_nodes(refit_node))


def check_opsets(
    stored: Mapping[str, int], operators: tuple[Operator, ...], expected: Mapping[str, int] | None
) -> None:
    """Raises unless each `expected` opset version is the stored one, or upgraders lead to it."""
    used = {operator.namespace for operator in operators}
    for namespace, version in opsets(expected, with_aten=False).items():
        found = stored.get(namespace)
        if found == version:
            continue
        if found is None and namespace not in used:
            continue
        if found is None or found > version or not has_upgraders(namespace, found):
            raise VersionError(
                f"it was saved for opset version {found} of {namespace!r}, and {version} is "
                "expected. Save it again, or use torchcask.register_upgrader for an older version."
            )


def opsets(given: Mapping[str, int] | None, with_aten: bool = True) -> dict[str, int]:
    """The caller's opset versions, checked and sorted. That of aten defaults to this torch's."""
    if given is None:
        given = {}
    if not isinstance(given, Mapping) or not all(_is_opset(*item) for item in given.items()):
        raise UsageError(f"{given!r} is not opset versions. Give a dict such as {{'mylib': 2}}.")
    versions = dict(given)
    if with_aten:
        versions.setdefault("aten", torch._C._get_max_operator_version())
    return dict(sorted(versions.items()))


def _is_opset(namespace: object, version: object) -> bool:
    if not (isinstance(namespace, str) and namespace.isidentifier()):
        return False
    return type(version) is int and 0 <= version < 2**31
