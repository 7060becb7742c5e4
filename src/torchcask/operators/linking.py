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
from torchcask.operators.naming import decode_operator
from torchcask.operators.policy import TORCH_NAMESPACES, Policy
from torchcask.operators.substitutes import as_operator
from torchcask.operators.twins import checked_twin
from torchcask.operators.upgraders import find_upgrader, has_upgraders
from torchcask.schema.arguments import OperatorRef, leaves
from torchcask.schema.program import FETCH, Function, Node, Operator, Program
from torchcask.schema.signatures import Signature, parse_signature


class Link(Struct, frozen=True):
    """`running` is the schema that calls must be refitted to, if it is not the stored one."""

    op: Any
    running: Signature | None = None


class Linker:
    """Links the operators of one program."""

    def __init__(
        self, policy: Policy, opset_version: Mapping[str, int], torch_version: str
    ) -> None:
        self._policy, self._opsets, self._torch_version = policy, opset_version, torch_version

    def link(self, stored: Operator, given: Callable[[Signature], set[str]]) -> Link:
        """`given` says which parameters the program sets to anything but their default."""
        if stored.namespace in TORCH_NAMESPACES:  # looking for one can import more of torch
            self._policy.check(stored)
        op, schema = decode_operator(stored.name) or (None, None)
        has_changed = op is None or schema != stored.schema
        upgrader = find_upgrader(stored, self._opsets.get(stored.namespace), has_changed)
        if op is None and upgrader is None:
            raise self._missing(stored)
        if stored.namespace not in TORCH_NAMESPACES and stored.namespace not in HANDLERS:
            self._policy.check(stored)
        if upgrader:
            return Link(as_operator(stored, upgrader))
        if twin := checked_twin(stored.name, op):
            op = as_operator(Operator(stored.name, schema), twin)
        if not has_changed:
            return Link(op)
        from torchcask.operators.drift import difference

        fault: str | None = "only one of the two has a schema"
        if stored.schema and schema:
            old, new = parse_signature(stored.schema), parse_signature(schema)
            if not (fault := difference(old, new, given(old))):
                return Link(op, new)
        raise self.changed(stored, f"{fault}. It was {stored.schema}, and is {schema}")

    def upgrades(self, stored: Operator) -> bool:
        """Whether an upgrader applies to the operator although its schema is unchanged."""
        return find_upgrader(stored, self._opsets.get(stored.namespace), False) is not None

    def changed(self, stored: Operator, how: str) -> VersionError:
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


def link_program(program: Program, policy: Policy) -> tuple[Program, list[Any]]:
    """The program with its calls fitted to this process's operators, and those operators."""
    linker = Linker(policy, program.opset_version, program.torch_version)
    links: list[Link] = []
    for index, stored in enumerate(program.operators):
        try:
            links.append(linker.link(stored, functools.partial(_given, program, index)))
        except CaskError:
            users = (node for node in program.nodes() if index in _operators_of(node))
            with placed(next((f"node {node.name!r}" for node in users), "the operator table")):
                raise
    if any(link.running for link in links):
        program = _refitted(program, links, linker)
    return program, [link.op for link in links]


def _operators_of(node: Node) -> list[int]:
    found = (leaf for argument in node.arguments() for leaf in leaves(argument))
    return [node.operator, *(leaf.index for leaf in found if isinstance(leaf, OperatorRef))]


def _given(program: Program, operator: int, signature: Signature) -> set[str]:
    from torchcask.operators.drift import departs_from_default

    parameters = {parameter.name: parameter for parameter in signature.parameters}
    return {
        name
        for node in program.nodes()
        if node.operator == operator
        for name, argument in signature.bind(node).items()
        if departs_from_default(parameters[name], argument)
    }


def _refitted(program: Program, links: list[Link], linker: Linker) -> Program:
    from torchcask.operators.drift import refit

    def signatures(index: int) -> tuple[Signature, Signature] | None:
        running = index != FETCH and links[index].running
        return (
            (parse_signature(program.operators[index].schema or ""), running) if running else None
        )

    def fitted(node: Node) -> Node:
        pair = signatures(node.operator)
        return refit(node, *pair) if pair else node

    # A higher-order operator passes arguments on in its own way, so we cannot rewrite them.
    passed = {index for node in program.nodes() for index in _operators_of(node)[1:]}
    attributes = [a for _, graph in program.graph.walk() for a in graph.attributes.values()]
    for index in passed | {a.operator for a in attributes if isinstance(a, Function)}:
        if pair := signatures(index):
            old, new = ([(p.name, p.default) for p in s.parameters] for s in pair)
            if old != new[: len(old)]:
                how = "its arguments moved or changed defaults, inside a higher-order operator"
                raise linker.changed(program.operators[index], how)
    return replace(program, graph=program.graph.map_nodes(fitted))


def check_opsets(
    stored: Mapping[str, int], operators: tuple[Operator, ...], expected: Mapping[str, int] | None
) -> None:
    used = {operator.namespace for operator in operators}
    for namespace, version in opsets(expected, with_aten=False).items():
        found = stored.get(namespace)
        if found == version or (found is None and namespace not in used):
            continue
        if found is None or found > version or not has_upgraders(namespace, found):
            raise VersionError(
                f"it was saved for opset version {found} of {namespace!r}, and {version} is "
                "expected. Save it again, or use torchcask.register_upgrader for an older version."
            )


def opsets(given: Mapping[str, int] | None, with_aten: bool = True) -> dict[str, int]:
    """A caller's opset versions, checked; and torch's own, unless the caller gave that."""
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not all(
        isinstance(name, str)
        and name.isidentifier()
        and type(version) is int
        and 0 <= version < 2**31
        for name, version in given.items()
    ):
        raise UsageError(f"{given!r} is not opset versions. Give a dict such as {{'mylib': 2}}.")
    own = {"aten": torch._C._get_max_operator_version()} if with_aten else {}
    return dict(sorted({**own, **given}.items()))
