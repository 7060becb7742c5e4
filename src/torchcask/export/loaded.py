"""The `ExportedProgram` that we return: torch's, but it enforces its guards without examples."""

import copy
import functools
from typing import Any

import torch
from torch._export import verifier
from torch.export import ExportedProgram

from torchcask import compat
from torchcask.export.guards import encode_guards, without_bases
from torchcask.export.signature import encode_convention, user_values
from torchcask.export.symbols import SymbolEncoder
from torchcask.export.types import encode_type
from torchcask.operators.handlers import HANDLERS
from torchcask.runtime.inputs import InputChecker
from torchcask.runtime.structure import builder


class LoadedProgram(ExportedProgram):
    opset_version: dict[str, int]

    def module(self, check_guards: bool = True) -> torch.fx.GraphModule:
        """torch checks guards by running their text, and only if it has example inputs."""
        module = super().module(check_guards=False)
        if not check_guards:
            return module
        guards, placeholders = _Guards(self), module.graph.find_nodes(op="placeholder")
        module.validate_inputs = False  # type: ignore[assignment]
        module.register_forward_pre_hook(guards.normalize, with_kwargs=True, prepend=True)
        # In the graph, where torch puts its own, they outlive a copy. Hooks do not.
        guards.is_in_graph = bool(placeholders) and compat.guards_may_be_a_node()
        if guards.is_in_graph:
            module._guards_fn = guards
            stack = torch.fx._utils.first_call_function_nn_module_stack(module.graph)
            with module.graph.inserting_after(placeholders[-1]):
                node = module.graph.call_module("_guards_fn", tuple(placeholders))
            node.meta["nn_module_stack"] = stack
            module.recompile()
        return module

    def run_decompositions(self, *args: Any, **kwargs: Any) -> ExportedProgram:
        plain: Any = copy.copy(self)
        plain.__class__ = ExportedProgram
        return self._adopt(plain.run_decompositions(*args, **kwargs))

    def _update(self, *args: Any, **kwargs: Any) -> ExportedProgram:
        return self._adopt(super()._update(*args, **kwargs))

    def _adopt(self, derived: Any) -> ExportedProgram:
        derived.__class__, derived.opset_version = LoadedProgram, self.opset_version
        derived._guards_code = list(dict.fromkeys([*self._guards_code, *derived._guards_code]))
        return derived  # type: ignore[no-any-return]


def name_sources(ep: ExportedProgram) -> None:
    """Tells the ShapeEnv where its symbols come from, or it drops the guards that lowering adds."""
    from torch._dynamo import source

    for at, value in enumerate(user_values(ep)):
        origin: Any = source.GetItemSource(source.LocalSource("flat_args"), at)
        found = [(value, origin)]
        if isinstance(value, torch.Tensor):
            size = source.TensorProperty.SIZE
            found = [
                (s, source.TensorPropertySource(origin, size, d)) for d, s in enumerate(value.shape)
            ]
        for size, where in found:
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                size.node.shape_env.var_to_sources.setdefault(size.node.expr, [where])


class _Guards(torch.nn.Module):
    _is_impure = True  # or FX would remove the call, which has no result
    is_in_graph = False

    def __init__(self, ep: Any) -> None:
        super().__init__()
        symbols, inputs = SymbolEncoder(), user_values(ep)
        self._convention = encode_convention(ep.module_call_graph[0].signature)
        self._types = [encode_type(value, symbols) for value in inputs]
        self._ranges = symbols.ranges(ep.range_constraints)
        self._guards = encode_guards(without_bases(ep._guards_code, inputs), self._convention)
        self._prepare()

    def _prepare(self) -> None:
        # Not dtypes: torch does not, and its module may be cast.
        self._check = InputChecker(self._convention, self._types, self._ranges, self._guards, False)
        self._build = builder(self._convention.inputs)

    def forward(self, *flat: Any) -> None:
        self._check.check(flat)

    def normalize(self, _: Any, args: Any, kwargs: Any) -> Any:
        """Hands on the arguments in just the form that torch's generated code takes apart."""
        flat = self._check.flatten(args, kwargs)
        if not self.is_in_graph:
            self._check.check(flat)
        return self._build(iter(flat))

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("_check", "_build")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._prepare()


@functools.cache
def verifier_for(dialect: str) -> Any:
    """torch's verifier for the dialect, which also accepts the types that have a handler."""
    base: Any = verifier.Verifier if dialect == "ATEN" else verifier.TrainingIRVerifier

    def allowed_op_types(self: Any) -> tuple[type, ...]:
        return (*base.allowed_op_types(self), *(each.op_type for each in HANDLERS.values()))

    # torch files each subclass under its dialect, so ours takes the real one only afterwards.
    members = {"dialect": f"TORCHCASK_{dialect}", "allowed_op_types": allowed_op_types}
    cls: Any = type(base)(base.__name__, (base,), members)
    cls.dialect = dialect
    return cls
