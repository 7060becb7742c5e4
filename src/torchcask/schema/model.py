"""A model: for each module in the manifest's tree, its class, its settings and its own code.

A method's code calls torch's functions and the module's children. Where the model's Python looked
at a size, a mode or an argument, a guard checks that it is still so, or a branch chooses the code.
"""

from collections.abc import Iterator
from typing import Literal

from torchcask.schema.arguments import (
    Argument,
    Global,
    Row,
    Section,
    Text,
    value_names,
)
from torchcask.schema.program import Operator, Tree

# The first input of every method.
SELF = "self"
# The setting of a module that the original called by a reference outside the tree.
HELD = "_is_held_elsewhere"


class Pattern(Row, frozen=True, omit_defaults=True):
    """What a guard or a branch asks of a value."""

    kind: Literal[
        # It is of this type.
        "tensor", "int", "float", "dtype", "device", "module",
        "equal",  # to `value`
        "fixed",  # a number that equals `value`, because the model used it as a plain number
        "truth",  # true or false, as `value` is
        "length",  # `value` items long
        "container",  # like `tree`, whose children are all leaves; in its order if `value` is true
        "record",  # an object whose layout has the digest `value`
    ]  # fmt: skip
    value: Argument = None
    tree: Tree | None = None


class Call(Row, frozen=True, omit_defaults=True, tag="call"):
    """A call of a function, or of an operator if `function` has `::`. Its result gets `name`."""

    name: str
    function: str
    args: tuple[Argument, ...] = ()
    kwargs: dict[str, Argument] | None = None
    blocks: "tuple[Block, ...]" = ()  # passed as functions, before `args`
    tree: Tree | None = None  # the container that it builds or splits

    def arguments(self) -> tuple[Argument, ...]:
        return (*self.args, *self.kwargs.values()) if self.kwargs else self.args


class Guard(Row, frozen=True, tag="guard"):
    """Raises unless the value fits. `source` is the line of the model that looked at it."""

    value: str
    pattern: Pattern
    source: str


class Case(Row, frozen=True):
    pattern: Pattern
    block: "Block"


class Branch(Row, frozen=True, tag="branch"):
    """The last step of a block, which goes on in the first case that fits, or else raises."""

    value: str
    cases: tuple[Case, ...]
    source: str


Step = Call | Guard | Branch


class Block(Row, frozen=True):
    """Steps that may use the values of the blocks around them."""

    inputs: tuple[str, ...]
    steps: tuple[Step, ...]
    result: Argument  # None after a branch

    def walk(self) -> Iterator[Step]:
        """Every step, also those of inner blocks."""
        for step in self.steps:
            yield step
            for block in inner_blocks(step):
                yield from block.walk()

    def used_names(self) -> set[str]:
        """The values that this block and its inner blocks refer to."""
        names = set(value_names([self.result]))
        for step in self.steps:
            names.update(operands(step))
            for block in inner_blocks(step):
                names |= block.used_names()
        return names


def inner_blocks(step: Step) -> tuple[Block, ...]:
    if type(step) is Call:
        return step.blocks
    return tuple(case.block for case in step.cases) if type(step) is Branch else ()


def operands(step: Step) -> list[str]:
    """The values that the step itself refers to."""
    if type(step) is not Call:
        return [step.value]  # type: ignore[union-attr]
    return value_names(step.arguments())


ParameterKind = Literal["positional", "either", "rest", "keyword", "keywords"]
STARS = {"rest": "*", "keywords": "**"}  # what Python writes before a parameter of the kind


class Parameter(Row, frozen=True, omit_defaults=True):
    """One parameter of a method. `rest` is `*args`, and `keywords` is `**kwargs`."""

    name: str
    kind: ParameterKind = "either"
    default: tuple[Argument, ...] = ()  # one, if it has one; `Dots` for one with no plain form


class Method(Section, frozen=True):
    name: str
    parameters: tuple[Parameter, ...]
    body: Block  # its inputs are `SELF`, and then one for each parameter
    # The keys that are taken out of `**kwargs` first, if their values are None.
    optional: tuple[str, ...] = ()


class KeptMode(Row, frozen=True):
    """A submodule that its ancestor's `train(mode)` leaves in the other mode."""

    mode: bool
    path: str


class Class(Section, frozen=True):
    """What alike modules share. Without a `name`, it is the layer of torch.nn that `base` names."""

    base: str = "Module"
    name: Global | None = None
    ancestors: tuple[str, ...] = ()  # the names of its other bases that are not torch.nn's
    methods: tuple[Method, ...] = ()
    inherits_forward: bool = False  # from `base`
    baked: tuple[str, ...] = ()  # the attributes whose values are part of the code
    aliases: dict[str, str] = {}  # for an attribute, the path of the submodule that has it
    kept_modes: tuple[KeptMode, ...] = ()
    # A mode, a parameter's path, and whether `train(mode)` makes it require gradients.
    gradients: tuple[tuple[bool, str, bool], ...] = ()
    has_own_casts: bool = False  # The original did more on a cast, which was not stored.
    untrainable: str | None = None  # why there is no code for training mode


class Instance(Section, frozen=True):
    """A module without its weights and submodules."""

    cls: int
    settings: dict[str, Argument] = {}
    # The names of these in order, including any that are None. Each is empty if none is None.
    parameters: tuple[str, ...] = ()
    buffers: tuple[str, ...] = ()
    children: tuple[str, ...] = ()


class Value(Row, frozen=True, omit_defaults=True):
    """One input or output of a call. A string in `shape` names a size that is free."""

    kind: Literal["tensor", "number", "constant", "object"]
    constant: Argument = None  # for a number, any that the model accepts
    dtype: str = "float32"
    shape: tuple[int | str, ...] = ()
    device: str = "cpu"


class Usage(Section, frozen=True):
    """One way of calling the model that `save` checked."""

    path: str  # from the root to a method
    arguments: Tree  # a dict by the names of parameters
    positional: int  # how many of them went by position
    inputs: tuple[Value, ...]
    result: Tree
    outputs: tuple[Value, ...]
    sizes: dict[str, int] = {}  # a value for each free size of the inputs

    def input_paths(self) -> list[str]:
        """Such as `batch['mask']`."""
        names = [key.text for key in self.arguments.keys if isinstance(key, Text)]
        pairs = zip(names, self.arguments.children, strict=True)
        return [path for name, tree in pairs for path in tree.leaf_paths(name)]


class Model(Section, frozen=True):
    opset_version: dict[str, int]
    torch_version: str
    operators: tuple[Operator, ...]
    classes: tuple[Class, ...]
    instances: tuple[Instance, ...]
    modules: tuple[int, ...]  # the instance of each row of the manifest's modules
    shared: tuple[tuple[int, int], ...] = ()  # a row of those, and the earlier row that it also is
    usages: tuple[Usage, ...] = ()

    def steps(self) -> Iterator[Step]:
        for cls in self.classes:
            for method in cls.methods:
                yield from method.body.walk()

    def functions(self) -> list[str]:
        """The function of every call."""
        return [step.function for step in self.steps() if isinstance(step, Call)]


class NoDetails(Section, frozen=True):
    """A model has nothing that only tools need."""


# The functions that the format itself defines.
SUBMODULE = "module.submodule"  # (module, name)
MEMBER = "module.member"  # (module, name): a weight, the training flag or another attribute
STORE = "module.store"  # (module, name, value)
CALL = "module.call"  # (module, *args, **kwargs)
CHILDREN = "module.children"  # (module): the names of its children
WEIGHTS = "module.weights"  # (module): the names of its own parameters and buffers
IS_SAME = "module.is_same"  # (module, other)
IS_INSTANCE = "module.is_instance"  # (module, *names of classes)
CHECK_HELD = "module.check_held"  # (module): it must be the one that was stored with `HELD`
CLASS_NAME = "module.class_name"  # (module)
IS_HOOKED = "module.is_hooked"  # (module)
VALUE = "container.value"  # (value): gives a list or dict a name
BUILD = "container.build"  # (*children), with a tree
SPLIT = "container.split"  # (container), with a tree
REFILL = "container.refill"  # (list or dict, new contents)
RECORD = "record.new"  # (class name)
FIELD = "record.field"  # (record, key)
UPDATE = "record.update"  # (record, layout, fields, removed)
GRAD = "context.grad"  # (enabled)
AUTOCAST = "context.autocast"  # (device, dtype, enabled)
LEAVE = "context.leave"  # (): ends the innermost context
COND = "flow.cond"  # (if true, if false, predicate, operands)
WHILE_LOOP = "flow.while_loop"  # (test, body, carried values)
VMAP = "flow.vmap"  # (function, inputs, **options)
DIFFERENTIABLE = "flow.differentiable"  # (forward, backward or nothing, inputs)

ON_MODULES = (
    SUBMODULE, MEMBER, STORE, CALL, CHILDREN, WEIGHTS, IS_SAME, IS_INSTANCE, CLASS_NAME, IS_HOOKED,
    CHECK_HELD,
)  # fmt: skip
BY_NAME = (SUBMODULE, MEMBER, STORE)
CONTEXTS = (GRAD, AUTOCAST)
# The numbers of blocks that each of these may take. No other function takes any.
BLOCK_COUNTS = {COND: (2,), WHILE_LOOP: (2,), VMAP: (1,), DIFFERENTIABLE: (1, 2)}
