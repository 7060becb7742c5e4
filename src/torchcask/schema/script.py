"""A TorchScript module: its types, with their methods as graphs, and its objects.

In the arguments here, a bare string refers to a tensor (`tensor:3`, a row of the manifest's table),
an object (`object:0`) or a member of an enum (`member:5.MAX`, after the enum's type).
"""

import itertools
from collections.abc import Iterator
from typing import Literal, NamedTuple

from torchcask.schema.arguments import Argument, Device, Global, Row, Section, leaves
from torchcask.schema.program import Operator

# fmt: off
Kind = Literal[
    "Tensor", "int", "float", "complex", "number", "bool", "str", "None", "Any", "Device",
    "Generator", "Stream", "List", "Dict", "Optional", "Union", "Tuple", "Future", "NamedTuple",
    "Enum", "Class", "Module", "Interface", "ModuleInterface", "Await", "QScheme", "AnyList",
    "AnyTuple", "AnyEnum", "AnyClass", "Packed",
]
# fmt: on
# The kinds of type that are declared with a name.
NAMED = ("NamedTuple", "Enum", "Class", "Module", "Interface", "ModuleInterface", "Packed")
# The statements whose one block is a graph of its own, which sees no value from outside.
SUBGRAPH_CALLS = ("prim::fork", "prim::awaitable")
_MAX_REFERENCE_DIGITS = 9
_MAX_SPELLED_WORDS = 400


class PackedClass(NamedTuple):
    """One of torch's native classes for the weights of a quantized layer."""

    values: tuple[str, ...]  # what an object is stored as, and packed from again
    methods: tuple[str, ...]  # those that a graph may call. None takes an argument.


_CONVOLUTION_VALUES = (
    "weight", "bias", "stride", "padding", "output_padding", "dilation", "groups", "transpose",
)  # fmt: skip
_CONVOLUTION = PackedClass(_CONVOLUTION_VALUES, (*_CONVOLUTION_VALUES, "unpack"))
NATIVE_PREFIX = "__torch__.torch.classes."
# The types of the kind `Packed`, by name.
PACKED_CLASSES = {
    f"{NATIVE_PREFIX}quantized.LinearPackedParamsBase": PackedClass(
        ("weight", "bias"), ("bias", "unpack")
    ),
    f"{NATIVE_PREFIX}quantized.Conv2dPackedParamsBase": _CONVOLUTION,
    f"{NATIVE_PREFIX}quantized.Conv3dPackedParamsBase": _CONVOLUTION,
    f"{NATIVE_PREFIX}quantized.EmbeddingPackedParamsBase": PackedClass(
        ("weight", "scales", "zero_points", "bits"), ("bit_rate", "unpack", "version")
    ),
    f"{NATIVE_PREFIX}rnn.CellParamsBase": PackedClass(
        ("input", "hidden", "input_bias", "hidden_bias", "reduce_range"), ()
    ),
}


class Reference(NamedTuple):
    """What a bare string among a script's arguments refers to. `str` gives that string."""

    kind: Literal["tensor", "object", "member"]
    number: int  # a row of the manifest's tensors, of `Script.objects`, or of `Script.types`
    member: str = ""  # the name of the enum's member

    def __str__(self) -> str:
        if self.kind == "member":
            return f"member:{self.number}.{self.member}"
        return f"{self.kind}:{self.number}"


def parse_reference(argument: object) -> Reference | None:
    """Reads `tensor:3`, `object:0` or `member:5.MAX`. Any other argument gives None.

    Whether the row exists is for the verifier to say.
    """
    if not isinstance(argument, str):
        return None
    kind, _, rest = argument.partition(":")
    digits, dot, member = rest.partition(".")
    if not (digits.isascii() and digits.isdigit()) or len(digits) > _MAX_REFERENCE_DIGITS:
        return None
    match kind:
        case "tensor" | "object" if not dot:
            return Reference(kind, int(digits))
        case "member":
            return Reference(kind, int(digits), member)
    return None


class Statement(Row, frozen=True):
    """One of TorchScript's nodes, such as `prim::If`.

    Values are numbered through a method, from 0 for `self`: first a block's inputs, and then for
    each statement its outputs and the values of its blocks.
    """

    operator: int
    inputs: tuple[int, ...]  # the numbers of the values that it takes
    outputs: tuple[int, ...]  # the types of the values that it defines
    attributes: dict[str, Argument] | None = None
    blocks: "tuple[Block, ...]" = ()


class Block(Row, frozen=True):
    """The body of a method, of a branch or of a loop."""

    inputs: tuple[int, ...]  # the types of the values that it defines on entry
    statements: tuple[Statement, ...]
    outputs: tuple[int, ...]  # the numbers of the values that it returns

    def walk(self) -> Iterator[Statement]:
        """Every statement, with those of the inner blocks."""
        for statement in self.statements:
            yield statement
            for block in statement.blocks:
                yield from block.walk()

    def value_types(self) -> list[int]:
        """The type of each value, by its number."""
        types = list(self.inputs)
        for statement in self.statements:
            types += statement.outputs
            for block in statement.blocks:
                types += block.value_types()
        return types


class Parameter(Row, frozen=True):
    name: str
    type: int
    default: tuple[Argument] | None = None  # in a tuple, since a default may itself be None
    keyword_only: bool = False
    length: int | None = None  # of a list for which one number may stand


class Method(Section, frozen=True):
    name: str
    parameters: tuple[Parameter, ...]  # after `self`
    returns: int
    body: Block | None = None  # none in an interface


class Field(Row, frozen=True):
    name: str
    type: int
    role: Literal["attribute", "parameter", "buffer"] = "attribute"


class ScriptType(Section, frozen=True):
    """A row of `Script.types`. `items` and `fields` refer to earlier rows, and methods to any."""

    kind: Kind
    items: tuple[int, ...] = ()  # of a container; the type of an enum's values
    name: str = ""
    fields: tuple[Field, ...] = ()
    constants: dict[str, Argument] = {}  # of a module; an enum's members
    methods: tuple[Method, ...] = ()

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def python_name(self) -> Global:
        """The class that the type was scripted from. torch leaves `__main__` out of names."""
        module = self.name.removeprefix("__torch__").rpartition(".")[0]
        return Global(module.removeprefix(".") or "__main__", self.short_name)

    def value_names(self) -> tuple[str, ...]:
        """The names of the values that an object of this type has."""
        if self.kind == "Packed":
            return PACKED_CLASSES[self.name].values
        return tuple(field.name for field in self.fields)


class Object(Row, frozen=True):
    """A module, an instance of a scripted class, or the packed weights of a quantized layer."""

    type: int
    values: tuple[Argument, ...]  # by the type's `value_names`. Objects here are earlier ones.


class MethodBody(NamedTuple):
    """A method that has a body, and the type that it belongs to."""

    owner: ScriptType
    method: Method
    body: Block


class Script(Section, frozen=True):
    opset_version: dict[str, int]
    torch_version: str
    operators: tuple[Operator, ...]
    types: tuple[ScriptType, ...]
    objects: tuple[Object, ...]  # the last is the module

    @property
    def root(self) -> ScriptType:
        """The type of the outermost module."""
        return self.types[self.objects[-1].type]

    def is_submodule(self, field: Field) -> bool:
        return self.types[field.type].kind in ("Module", "ModuleInterface")

    def submodules(self, row: int) -> Iterator[tuple[str, int]]:
        """The name and the row of each submodule of an object."""
        each = self.objects[row]
        for field, value in zip(self.types[each.type].fields, each.values, strict=False):
            reference = parse_reference(value) if self.is_submodule(field) else None
            if reference:
                yield field.name, reference.number

    def bodies(self) -> Iterator[MethodBody]:
        for owner in self.types:
            for method in owner.methods:
                if method.body:
                    yield MethodBody(owner, method, method.body)

    def devices(self) -> set[str]:
        """The devices that attributes, default values and constants name."""
        devices = set()
        for argument in self._arguments():
            for leaf in leaves(argument):
                if isinstance(leaf, Device):
                    devices.add(leaf.name)
        return devices

    def _arguments(self) -> Iterator[Argument]:
        for each in self.objects:
            yield from each.values
        for owner in self.types:
            for method in owner.methods:
                for parameter in method.parameters:
                    yield from parameter.default or ()
        for _, _, body in self.bodies():
            for statement in body.walk():
                if statement.attributes:
                    yield from statement.attributes.values()

    def spell(self, index: int) -> str:
        """A type as Python annotates it, cut short if it has hundreds of parts."""
        return "".join(itertools.islice(self._words(index), _MAX_SPELLED_WORDS))

    def _words(self, index: int) -> Iterator[str]:
        stored = self.types[index]
        if stored.kind in NAMED:
            yield stored.short_name
            return
        yield stored.kind
        if not stored.items:
            return
        yield "["
        for position, item in enumerate(stored.items):
            if position > 0:
                yield ", "
            yield from self._words(item)
        yield "]"


class TensorShape(Row, frozen=True, tag="tensor"):
    """What tracing saw of a tensor. None is unknown."""

    dtype: str | None
    shape: tuple[int | None, ...] | None
    stride: tuple[int, ...] | None = None
    device: str | None = None
    requires_grad: bool = False


class ItemShapes(Row, frozen=True, tag="items"):
    """For each of a container type's `items`, an earlier row of the table or None."""

    items: tuple[int | None, ...]


class Shapes(Section, frozen=True):
    """The shapes that tracing recorded.

    `methods` has an entry for each of `Script.bodies`, which gives each value's row of `shapes` or
    None. The entry is empty if no value of that method has a shape.
    """

    shapes: tuple[TensorShape | ItemShapes, ...]
    methods: tuple[tuple[int | None, ...], ...]
