"""The `ExportedProgram` that a load returns. It enforces its guards without example inputs."""

import copy
import functools
from typing import Any, cast

import torch
from torch._export import verifier
from torch._guards import Source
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
        """The program as a module that checks its inputs against the guards' trees.

        torch would check them by running their source, and only if it had example inputs.
        """
        module = super().module(check_guards=False)
        if not check_guards:
            return module
        guards = _Guards(self)
        module.validate_inputs = False  # type: ignore[assignment]
        module.register_forward_pre_hook(guards.normalize, with_kwargs=True, prepend=True)
        # A copy of the module loses its hooks. So the check is a node where it can be, as in torch.
        placeholders = module.graph.find_nodes(op="placeholder")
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

    def _adopt(self, derived: ExportedProgram) -> ExportedProgram:
        """Makes a program that torch derived from this one a `LoadedProgram` with its guards."""
        derived.__class__ = LoadedProgram
        adopted = cast("LoadedProgram", derived)
        adopted.opset_version = self.opset_version
        guards = [*self._guards_code, *adopted._guards_code]
        adopted._guards_code = list(dict.fromkeys(guards))
        return adopted


def name_sources(ep: ExportedProgram) -> None:
    """Tells the ShapeEnv which input each symbol comes from.

    Without that, torch drops the guards that it finds while it lowers the program.
    """
    # Importing dynamo is slow, so it waits until a program has been built.
    from torch._dynamo import source

    for index, value in enumerate(user_values(ep)):
        input_source = source.GetItemSource(source.LocalSource("flat_args"), index)
        if not isinstance(value, torch.Tensor):
            _name_source(value, input_source)
            continue
        for dim, size in enumerate(value.shape):
            size_source = source.TensorPropertySource(input_source, source.TensorProperty.SIZE, dim)
            _name_source(size, size_source)


def _name_source(number: object, origin: Source) -> None:
    if isinstance(number, torch.SymInt) and number.node.expr.is_Symbol:
        number.node.shape_env.var_to_sources.setdefault(number.node.expr, [origin])


class _Guards(torch.nn.Module):
    """Checks a call's inputs: in `forward` if it is a node of the graph, and else in the hook."""

    # Without this, FX would remove the node as dead code, since it has no result.
    _is_impure = True
    is_in_graph = False

    def __init__(self, ep: Any) -> None:
        super().__init__()
        symbols = SymbolEncoder()
        inputs = user_values(ep)
        self._convention = encode_convention(ep.module_call_graph[0].signature)
        self._types = [encode_type(value, symbols) for value in inputs]
        self._ranges = symbols.ranges(ep.range_constraints)
        self._guards = encode_guards(without_bases(ep._guards_code, inputs), self._convention)
        self._prepare()

    def _prepare(self) -> None:
        """Makes the two members that hold closures, which cannot be pickled."""
        # torch does not check dtypes either, and the caller may cast its module.
        self._check = InputChecker(
            self._convention, self._types, self._ranges, self._guards, check_dtypes=False
        )
        self._build = builder(self._convention.inputs)

    def forward(self, *flat: Any) -> None:
        self._check.check(flat)

    def normalize(self, _: Any, args: Any, kwargs: Any) -> Any:
        """The forward pre-hook. It gives the arguments the exact pytree that the graph expects."""
        flat = self._check.flatten(args, kwargs)
        if not self.is_in_graph:
            self._check.check(flat)
        return self._build(iter(flat))

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        del state["_check"]
        del state["_build"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._prepare()


@functools.cache
def verifier_for(dialect: str) -> type[verifier.Verifier]:
    """torch's verifier for the dialect, which also accepts the types that have a handler."""
    base: Any = verifier.Verifier if dialect == "ATEN" else verifier.TrainingIRVerifier

    def allowed_op_types(self: Any) -> tuple[type, ...]:
        handled = [handler.op_type for handler in HANDLERS.values()]
        return (*base.allowed_op_types(self), *handled)

    # torch registers each new subclass under its dialect, and the real one is taken. So the class
    # is created with a dialect of its own, and gets the real one afterwards.
    members = {"dialect": f"TORCHCASK_{dialect}", "allowed_op_types": allowed_op_types}
    cls: type[verifier.Verifier] = type(base)(base.__name__, (base,), members)
    cls.dialect = dialect
    return cls
