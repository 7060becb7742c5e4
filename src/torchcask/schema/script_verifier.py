"""The rules for a TorchScript module: its types, objects, method signatures and shapes."""

import graphlib
from collections.abc import Container

from torchcask import limits
from torchcask.errors import InvalidError, placed
from torchcask.limits import check_limit
from torchcask.schema.arguments import Argument, List
from torchcask.schema.body_verifier import MethodKey, verify_body
from torchcask.schema.manifest import Entry, Manifest
from torchcask.schema.script import (
    NAMED,
    PACKED_CLASSES,
    Field,
    ItemShapes,
    Method,
    Script,
    ScriptType,
    Shapes,
    TensorShape,
    parse_reference,
)
from torchcask.schema.verifier import (
    require,
    verify_argument,
    verify_device,
    verify_dtype,
    verify_index,
    verify_operators,
)

# How many `items` a type of each kind has. A Tuple or Union has any number, and the rest have none.
_ITEM_COUNTS = {"List": 1, "Optional": 1, "Future": 1, "Await": 1, "Enum": 1, "Dict": 2}


class _References(Container[str]):
    """The valid references: to so many tensors, to these objects, and to any enum's members."""

    def __init__(self, script: Script, tensors: int, objects: Container[int]) -> None:
        self._types = script.types
        self._tensors = tensors
        self._objects = objects

    def __contains__(self, text: object) -> bool:
        reference = parse_reference(text)
        if reference is None:
            return False
        if reference.kind == "tensor":
            return reference.number < self._tensors
        if reference.kind == "object":
            return reference.number in self._objects
        if reference.number >= len(self._types):
            return False
        enum = self._types[reference.number]
        return enum.kind == "Enum" and reference.member in enum.constants


def verify_script(script: Script, _: Entry, manifest: Manifest) -> None:
    tensors = len(manifest.tensors)
    verify_operators(script.operators)
    _verify_types(script)
    _verify_objects(script, tensors)
    # Freezing makes constants of packed weights.
    kinds = (script.types[each.type].kind for each in script.objects)
    packed = {row for row, kind in enumerate(kinds) if kind == "Packed"}
    references = _References(script, tensors, objects=packed)
    calls: dict[MethodKey, set[MethodKey]] = {}
    for index, stored in enumerate(script.types):
        verify_argument(List(tuple(stored.constants.values())), references)
        for method in stored.methods:
            with placed(f"method {stored.name}.{method.name}"):
                callees = _verify_method(script, index, method, references)
            calls[MethodKey(index, method.name)] = callees
    _verify_call_graph(calls)


def _verify_objects(script: Script, tensors: int) -> None:
    require(script.objects, "it holds no module")
    # Python wraps a shared submodule once for each attribute path to it, so each path counts.
    tree_sizes: list[int] = []
    for index, each in enumerate(script.objects):
        verify_index(each.type, script.types, "type")
        stored = script.types[each.type]
        has_objects = stored.kind in ("Class", "Module", "Packed")
        fits = has_objects and len(stored.value_names()) == len(each.values)
        require(fits, "an object does not fit its type")
        verify_argument(List(each.values), _References(script, tensors, objects=range(index)))
        if stored.kind == "Module":
            for field, value in zip(stored.fields, each.values, strict=True):
                require(_suits_module(script, field, value), f"{field.name!r} is of another kind")
        tree_size = 1
        for value in each.values:
            reference = parse_reference(value)
            if reference is not None and reference.kind == "object":
                tree_size += tree_sizes[reference.number]
        check_limit("the number of submodules", tree_size, limits.MAX_SUBMODULES)
        tree_sizes.append(tree_size)
    require(script.root.kind == "Module", "its last object is not a module")


def _suits_module(script: Script, field: Field, value: Argument) -> bool:
    """Whether a submodule is a module, and a parameter or buffer is a tensor or None."""
    if script.is_submodule(field):
        reference = parse_reference(value)
        if reference is None or reference.kind != "object" or field.role != "attribute":
            return False
        return script.types[script.objects[reference.number].type].kind == "Module"
    if field.role == "attribute" or value is None:
        return True
    return isinstance(value, str) and value.startswith("tensor:")


def _verify_call_graph(calls: dict[MethodKey, set[MethodKey]]) -> None:
    depths: dict[MethodKey, int] = {}
    try:
        for caller in graphlib.TopologicalSorter(calls).static_order():
            depth = 1 + max((depths[callee] for callee in calls[caller]), default=0)
            check_limit("the depth of calls", depth, limits.MAX_PATH_DEPTH)
            depths[caller] = depth
    except graphlib.CycleError:
        raise InvalidError("a method calls itself") from None


def _verify_types(script: Script) -> None:
    sizes: list[int] = []
    depths: list[int] = []
    for index, stored in enumerate(script.types):
        parts = [*stored.items, *(field.type for field in stored.fields)]
        for part in parts:
            verify_index(part, index, "earlier type")
        if stored.kind not in ("Tuple", "Union"):
            count = len(stored.items)
            require(count == _ITEM_COUNTS.get(stored.kind, 0), f"a {stored.kind} has {count} items")
        depth = 1 + max((depths[part] for part in parts), default=0)
        size = 1
        if stored.kind not in ("Class", "Module"):  # these are written out by name alone
            size += sum(sizes[part] for part in parts)
        check_limit("the nesting of a type", depth, limits.MAX_PATH_DEPTH)
        check_limit("the size of a type", size, limits.MAX_TYPE_SIZE)
        depths.append(depth)
        sizes.append(size)
        if stored.kind == "Packed":
            require(stored.name in PACKED_CLASSES, "a native class is not one of packed weights")
        if stored.kind in NAMED and stored.kind != "Packed":
            _verify_names(stored)
        else:
            require(not (stored.fields or stored.methods), f"a {stored.kind} has members")


def _verify_names(stored: ScriptType) -> None:
    check_limit("the length of a type's name", len(stored.name), limits.MAX_NAME_LENGTH)
    require(_is_type_name(stored.name), f"{stored.name!r} is not a type's name")
    field_names = [field.name for field in stored.fields]
    method_names = [method.name for method in stored.methods]
    for names in (field_names, method_names):
        are_distinct = len(set(names)) == len(names)
        are_plain = all(name and "." not in name for name in names)
        require(are_distinct and are_plain, f"{stored.name} has a bad member")


def _is_type_name(name: str) -> bool:
    root, *path = name.split(".")
    if root != "__torch__" or not path:
        return False
    is_native_class = path[:2] == ["torch", "classes"]
    return all(path) and path[-1].isidentifier() and not is_native_class


def _verify_method(
    script: Script, owner: int, method: Method, references: _References
) -> set[MethodKey]:
    """Checks a method of the type `owner`, and returns the methods that it calls."""
    for parameter in method.parameters:
        verify_index(parameter.type, script.types, "type")
    verify_index(method.returns, script.types, "type")
    for parameter in method.parameters:
        verify_argument(List(parameter.default or ()), references)
    body = method.body
    is_abstract = script.types[owner].kind in ("Interface", "ModuleInterface")
    require((body is None) == is_abstract, "only an interface's methods go without a body")
    if body is None:
        return set()
    require(body.inputs[:1] == (owner,), "its first input is not its object")
    fits = len(body.inputs) == 1 + len(method.parameters) and len(body.outputs) == 1
    require(fits, "it does not fit its signature")
    return verify_body(body, script, references)


def verify_shapes(shapes: Shapes, script: Script) -> None:
    for index, shape in enumerate(shapes.shapes):
        if isinstance(shape, ItemShapes):
            for item in shape.items:
                verify_index(item, index, "earlier shape")
        else:
            _verify_tensor_shape(shape)
    bodies = [each.body for each in script.bodies()]
    require(len(bodies) == len(shapes.methods), "the shapes are those of other methods")
    for body, rows in zip(bodies, shapes.methods, strict=True):
        require(len(rows) in (0, len(body.value_types())), "the shapes are those of other values")
        for row in rows:
            verify_index(row, shapes.shapes, "shape")


def _verify_tensor_shape(tensor: TensorShape) -> None:
    if tensor.dtype:
        verify_dtype(tensor.dtype)
    if tensor.device:
        verify_device(tensor.device)
    sizes = tensor.shape or ()
    strides = tensor.stride or ()
    check_limit("the rank of a tensor", len(sizes), limits.MAX_RANK)
    for number in (*sizes, *strides):
        require(number is None or 0 <= number < 2**63, "a shape is impossible")
