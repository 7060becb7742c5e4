"""The rules for a model. They run on every save and load."""

import keyword
import re
from typing import get_args

from torchcask import limits
from torchcask.errors import InvalidError
from torchcask.limits import check_limit
from torchcask.schema import arguments as a
from torchcask.schema import model as m
from torchcask.schema.manifest import Entry, Manifest
from torchcask.schema.program import Node, Tree
from torchcask.schema.signatures import misfit, parse_signature
from torchcask.schema.verifier import (
    require,
    verify_argument,
    verify_device,
    verify_dtype,
    verify_index,
    verify_operators,
    verify_path,
    verify_paths_length,
    verify_tree,
)

_PARAMETER_ORDER = get_args(m.ParameterKind)
_GENERATED_NAME = re.compile(r"_[a-z][0-9]+")


def is_parameter_name(name: str) -> bool:
    """Whether a generated function can have a parameter of this name."""
    is_reserved = name == m.SELF or keyword.iskeyword(name) or _GENERATED_NAME.fullmatch(name)
    return name.isidentifier() and len(name) <= limits.MAX_NAME_LENGTH and not is_reserved


def verify_model(model: m.Model, _: Entry, manifest: Manifest) -> None:
    verify_operators(model.operators)
    require(len(manifest.programs) == 1, "a model is not the only program")
    check_limit("the number of classes", len(model.classes), limits.MAX_CLASSES)
    schemas = {operator.name: operator.schema for operator in model.operators}
    for cls in model.classes:
        _verify_class(cls, schemas)
    for instance in model.instances:
        verify_index(instance.cls, model.classes, "class")
        for setting in instance.settings.values():
            verify_argument(setting)
    _verify_modules(model, manifest)
    for usage in model.usages:
        _verify_usage(usage)


def verify_no_details(_details: m.NoDetails, _model: m.Model) -> None:
    """There is nothing in them."""


def _verify_modules(model: m.Model, manifest: Manifest) -> None:
    require(len(model.modules) == len(manifest.modules), "it has not one instance for each module")
    total = 0
    sizes = [_size_of(instance) for instance in model.instances]
    for row in model.modules:
        verify_index(row, model.instances, "instance")
        total += sizes[row]
    check_limit("the number of the modules' attributes", total, limits.MAX_METADATA_ITEMS)
    shared = dict(model.shared)
    for row, first in shared.items():
        verify_index(row, model.modules, "module")
        require(0 < first < row and first not in shared, "a shared module has no first place")
    for row, module in enumerate(manifest.modules):
        if module.parent in shared:
            require(row in shared, "a shared module has a submodule that is not shared")
    _verify_unfolded_tree(manifest, shared)


def _verify_unfolded_tree(manifest: Manifest, shared: dict[int, int]) -> None:
    """Each place of a shared module lists all its submodules, so sharing cannot make a cycle."""
    if not shared:
        return
    children: list[dict[str, int]] = [{} for _ in manifest.modules]
    for row, module in enumerate(manifest.modules):
        if module.parent is not None:
            children[module.parent][module.name] = shared.get(row, row)
    for row, first in shared.items():
        require(children[row] == children[first], "a shared module differs between its places")


def _size_of(instance: m.Instance) -> int:
    settings = sum(1 + _count(setting) for setting in instance.settings.values())
    return settings + len(instance.parameters) + len(instance.buffers) + len(instance.children)


def _count(argument: a.Argument) -> int:
    return sum(1 + _count(item) for item in getattr(argument, "items", ()))


def _verify_class(cls: m.Class, schemas: dict[str, str | None]) -> None:
    if cls.name:
        length = len(cls.name.module) + len(cls.name.name)
        check_limit("the length of a class's name", length, limits.MAX_NAME_LENGTH)
    else:
        require(cls == m.Class(cls.base), "a layer of torch.nn has code of its own")
    for path in (*cls.aliases.values(), *(kept.path for kept in cls.kept_modes if kept.path)):
        verify_path(path, "submodule")
    for method in cls.methods:
        try:
            _verify_method(method, schemas)
        except InvalidError as error:
            owner = cls.name.name if cls.name else cls.base
            raise InvalidError(f"{owner[:200]}.{method.name[:200]}: {error.args[0]}") from None


def _verify_method(method: m.Method, schemas: dict[str, str | None]) -> None:
    require(method.name.isidentifier(), "its name is no identifier")
    parameters = method.parameters
    check_limit("the number of a method's parameters", len(parameters), limits.MAX_PARAMETERS)
    names = {each.name for each in parameters}
    require(all(map(is_parameter_name, names)), "a parameter has an impossible name")
    require(len(names) == len(parameters), "two parameters have one name")
    kinds = [each.kind for each in parameters]
    is_ordered = kinds == sorted(kinds, key=_PARAMETER_ORDER.index)
    are_single = kinds.count("rest") <= 1 and kinds.count("keywords") <= 1
    require(is_ordered and are_single, "its parameters are out of order")
    defaults = [len(each.default) for each in parameters if each.kind in ("positional", "either")]
    require(defaults == sorted(defaults), "a parameter without a default follows one with it")
    for each in parameters:
        most = 0 if each.kind in ("rest", "keywords") else 1
        require(len(each.default) <= most, "a parameter has too many defaults")
        verify_argument(a.Tuple(each.default))
    require("keywords" in kinds or not method.optional, "it has optional keywords, and takes none")
    inputs = method.body.inputs
    require(inputs[:1] == (m.SELF,), "its first input is not the module")
    require(len(inputs) == len(parameters) + 1, "it has not one input for each parameter")
    _Scope(schemas).verify(method.body, depth=0, contexts=0)


class _Scope:
    """The values that a step may use. A block's own are removed again at its end."""

    def __init__(self, schemas: dict[str, str | None]) -> None:
        self._schemas = schemas
        self._defined: set[str] = set()
        self._modules = {m.SELF}  # the values that are known to be modules

    def verify(self, block: m.Block, depth: int, contexts: int) -> None:
        check_limit("the nesting of branches", depth, limits.MAX_BRANCH_NESTING)
        own: list[str] = []
        own_modules: list[str] = []
        for name in block.inputs:
            self._define(name, own)
        for step in block.steps:
            if type(step) is m.Call:
                self._verify_call(step, depth)
                self._define(step.name, own)
                contexts += (step.function in m.CONTEXTS) - (step.function == m.LEAVE)
                require(contexts >= 0, "it leaves a context that it has not entered")
                check_limit("the nesting of contexts", contexts, limits.MAX_CONTEXT_NESTING)
                if step.function == m.SUBMODULE:
                    self._note_module(step.name, own_modules)
            elif type(step) is m.Guard:
                self._verify_test(step.value, step.pattern)
                if step.pattern.kind == "module":
                    self._note_module(step.value, own_modules)
            elif type(step) is m.Branch:
                require(step is block.steps[-1], "a branch is not the last step of its block")
                self._verify_branch(step, depth, contexts)
        verify_argument(block.result, self._defined)
        self._defined.difference_update(own)
        self._modules.difference_update(own_modules)

    def _define(self, name: str, own: list[str]) -> None:
        check_limit("the length of a name", len(name), limits.MAX_NAME_LENGTH)
        require(name not in self._defined, "two values have one name")
        self._defined.add(name)
        own.append(name)

    def _note_module(self, name: str, own_modules: list[str]) -> None:
        if name not in self._modules:
            self._modules.add(name)
            own_modules.append(name)

    def _verify_branch(self, branch: m.Branch, depth: int, contexts: int) -> None:
        for case in branch.cases:
            self._verify_test(branch.value, case.pattern)
            require(not case.block.inputs, "a case has inputs")
            known: list[str] = []
            if case.pattern.kind == "module":
                self._note_module(branch.value, known)
            self.verify(case.block, depth + 1, contexts)
            self._modules.difference_update(known)
        require(branch.cases, "a branch has no case")

    def _verify_test(self, value: str, pattern: m.Pattern) -> None:
        verify_argument(value, self._defined)
        verify_argument(pattern.value)
        if pattern.tree or pattern.kind == "container":
            _verify_container(pattern.tree)

    def _verify_call(self, call: m.Call, depth: int) -> None:
        function = call.function
        check_limit("the length of a function's name", len(function), limits.MAX_NAME_LENGTH)
        for argument in call.arguments():
            if type(argument) is not str or argument not in self._defined:
                verify_argument(argument, self._defined)
        if function in m.ON_MODULES:
            # This keeps a file from calling, or reading the attributes of, anything else.
            is_module = call.args and call.args[0] in self._modules
            require(is_module, "it uses a value as a module that may be none")
        if function in m.BY_NAME:
            is_named = len(call.args) > 1 and type(call.args[1]) is a.Text and not call.kwargs
            require(is_named, "it uses an attribute that has no name")
        if call.tree or function in (m.BUILD, m.SPLIT):
            _verify_container(call.tree)
            require(not call.kwargs, "it gives keywords to a container")
        if function == m.VALUE:
            require(len(call.args) == 1, "it names no value")
        if "::" in function:
            self._verify_operator_call(call)
        # `Tensor.new(cdata=...)` takes an address in memory.
        require(not (call.kwargs and "cdata" in call.kwargs), "it passes an address")
        counts = m.BLOCK_COUNTS.get(function, (0,))
        require(len(call.blocks) in counts, "a call has a wrong number of blocks")
        for block in call.blocks:
            self.verify(block, depth + 1, contexts=0)

    def _verify_operator_call(self, call: m.Call) -> None:
        schema = self._schemas.get(call.function)
        if not schema:
            raise InvalidError(f"it calls {call.function}, whose schema it does not have")
        fault = misfit(Node(call.name, 0, call.args, call.kwargs), parse_signature(schema))
        if fault:
            raise InvalidError(f"it calls {schema} with {fault}")


def _verify_container(tree: Tree | None) -> None:
    if tree is None or tree.kind == "leaf" or any(child.children for child in tree.children):
        raise InvalidError("a container has no structure")
    verify_tree(tree)


def _verify_usage(usage: m.Usage) -> None:
    verify_path(usage.path, "method")
    for tree, values in ((usage.arguments, usage.inputs), (usage.result, usage.outputs)):
        verify_tree(tree)
        verify_paths_length([("", tree)])
        require(tree.count_leaves() == len(values), "a usage has not one type for each value")
        for value in values:
            verify_argument(value.constant)
            verify_dtype(value.dtype)
            verify_device(value.device)
            check_limit("the rank of a tensor", len(value.shape), limits.MAX_RANK)
    keys = usage.arguments.keys
    are_names = usage.arguments.kind == "dict" and all(type(key) is a.Text for key in keys)
    require(are_names and 0 <= usage.positional <= len(keys), "a usage's arguments have no names")
    for value in usage.inputs:
        for size in value.shape:
            number = usage.sizes.get(size, -1) if isinstance(size, str) else size
            require(0 <= number < 2**63, "a usage has an impossible size")
