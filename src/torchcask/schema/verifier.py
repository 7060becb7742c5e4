"""The rules for an exported program, and for its parts. They run on every save and load."""

import re
from collections.abc import Container, Iterable, Sized
from typing import Any

from torchcask import limits
from torchcask.errors import InvalidError, VersionError
from torchcask.limits import MAX_NESTING, check_limit
from torchcask.schema import arguments as a
from torchcask.schema import program as p
from torchcask.schema.arguments import ITEM_SIZES, Argument
from torchcask.schema.expression_verifier import verify_expression
from torchcask.schema.expressions import Expression, Probe, terms
from torchcask.schema.manifest import Entry, Manifest
from torchcask.schema.signatures import misfit, parse_signature

# The kinds of argument that have nothing to check.
_ALWAYS_VALID = frozenset((int, bool, type(None), a.Text, a.Option))
_KEYED_TREES = ("dict", "ordered_dict", "default_dict", "namedtuple")

# All about a call that decides whether it fits its operator's schema: the operator, the kind of
# each argument, and the names of the keyword arguments.
_CallKey = tuple[object, ...]


def require(condition: object, fault: str) -> None:
    if not condition:
        raise InvalidError(fault)


def verify_index(index: int | None, table: Sized | int, what: str) -> None:
    """Checks that `index` is None or a row of `table`, which may be given by its length."""
    if index is None:
        return
    count = table if isinstance(table, int) else len(table)
    if not 0 <= index < count:
        raise InvalidError(f"there is no {what} number {index}")


def verify_dtype(name: str) -> None:
    if name not in ITEM_SIZES:
        raise VersionError(f"the dtype {name[:40]!r} is unknown. Upgrade torchcask.")


def verify_device(name: str) -> None:
    if name != "cpu" and not re.fullmatch(r"[a-z_]{1,32}(:[0-9]{1,3})?", name):
        raise InvalidError(f"{name[:40]!r} is not a device")


def verify_path(name: str, what: str) -> None:
    """Checks an attribute path, such as `encoder.layer.0.weight`."""
    # Nearly every name is too short to be past either limit.
    if len(name) > limits.MAX_PATH_DEPTH:
        check_limit(f"the length of the name of a {what}", len(name), limits.MAX_NAME_LENGTH)
        check_limit(f"the depth of the name of a {what}", name.count("."), limits.MAX_PATH_DEPTH)
    if ".." in f".{name}.":
        raise InvalidError(f"the {what} {name!r} has an empty part in its name")


# Arguments, types and trees


def verify_argument(
    argument: Any, defined: Container[str] = (), operators: int = 0, depth: int = 0
) -> None:
    """Checks an argument, which may name the `defined` values and as many `operators`."""
    kind = type(argument)
    if kind is str:
        if argument not in defined:
            raise InvalidError(f"the value {argument[:200]!r} is used before it is defined")
    elif kind in a.CONTAINER_TYPES:
        check_limit("the nesting of an argument", depth, MAX_NESTING)
        count = len(argument.items)
        lacks_value = kind is a.Dict and count % 2 != 0
        lacks_field = kind is a.Settings and count != len(argument.names)
        if lacks_value or lacks_field:
            raise InvalidError("a key or a field has no value")
        for item in argument.items:
            if type(item) not in _ALWAYS_VALID:
                verify_argument(item, defined, operators, depth + 1)
    elif kind is a.Float:
        a.decode_float(argument)
    elif kind is a.Complex:
        verify_argument(a.List((argument.real, argument.imag)))
    elif kind is a.DType:
        verify_dtype(argument.name)
    elif kind is a.Device:
        verify_device(argument.name)
    elif kind is a.OperatorRef:
        verify_index(argument.index, operators, "operator")


def verify_type(value: p.Type, depth: int = 0) -> list[Expression]:
    """Checks a type, and returns the expressions in it."""
    check_limit("the nesting of a type", depth, MAX_NESTING)
    found: list[Expression] = []
    match value:
        case p.TensorType():
            verify_dtype(value.dtype)
            verify_device(value.device)
            check_limit("the rank of a tensor", len(value.shape), limits.MAX_RANK)
            require(len(value.shape) == len(value.stride), "a type's shape and strides differ")
            found = [*value.shape, *value.stride, value.offset]
            verify_shapes(found)
        case p.SymbolicType():
            found = [value.expression]
            verify_shapes(found)
        case p.ConstantType():
            verify_argument(value.value)
        case p.SubclassType():
            verify_argument(value.context)
            require(len(value.names) == len(value.items), "a subclass's parts lack names")
            for item in (value.outer, *value.items):
                found += verify_type(item, depth + 1)
        case p.SequenceType():
            for item in value.items:
                found += verify_type(item, depth + 1)
    return found


def verify_shapes(expressions: Iterable[Expression]) -> None:
    for expression in expressions:
        verify_expression(expression)
        for term in terms(expression):
            require(not isinstance(term, Probe), "a shape probes an input, as only guards may")


def verify_tree(tree: p.Tree, depth: int = 0) -> None:
    check_limit("the nesting of inputs or outputs", depth, MAX_NESTING)
    for argument in (*tree.keys, tree.context):
        verify_argument(argument)
    require(_has_right_key_count(tree), f"a {tree.kind} has not one key for each item")
    require(len(set(tree.keys)) == len(tree.keys), f"a {tree.kind} has one key twice")
    if tree.kind in ("namedtuple", "class"):
        require(tree.cls, f"a {tree.kind} has no name")
    if tree.kind == "namedtuple":
        require(all(isinstance(key, a.Text) for key in tree.keys), "a field has no name")
    if tree.kind == "leaf":
        require(not tree.children, "a leaf has children")
    for child in tree.children:
        verify_tree(child, depth + 1)


def _has_right_key_count(tree: p.Tree) -> bool:
    if tree.kind in _KEYED_TREES:
        return len(tree.keys) == len(tree.children)
    if tree.kind == "class":  # which need not name its children
        return len(tree.keys) in (0, len(tree.children))
    return not tree.keys


def verify_convention(convention: p.Convention) -> None:
    verify_tree(convention.inputs)
    verify_tree(convention.outputs)
    for port in (*convention.input_ports, *convention.output_ports):
        verify_argument(port.value)
    match convention.inputs:
        case p.Tree("tuple", (p.Tree("tuple"), p.Tree("dict", _, keys))):
            require(all(isinstance(key, a.Text) for key in keys), "a keyword is not a string")
        case _:
            raise InvalidError("the inputs are not positional and keyword arguments")
    verify_paths_length([*convention.parameters(), ("out", convention.outputs)])


def verify_paths_length(roots: Iterable[tuple[str, p.Tree]]) -> None:
    total = sum(_length_of_paths(tree, len(name)) for name, tree in roots)
    check_limit("the length of the paths to the inputs and outputs", total, limits.MAX_PATHS_LENGTH)


def _length_of_paths(tree: p.Tree, length: int) -> int:
    """The total length of the paths to a tree and to all in it. Its own path has `length`."""
    check_limit("the length of the path to an input or output", length, limits.MAX_NAME_LENGTH)
    total = length
    for child, step in zip(tree.children, tree.steps(), strict=True):
        total += _length_of_paths(child, length + len(step))
    return total


# Programs


def verify_operators(operators: tuple[p.Operator, ...]) -> None:
    for operator in operators:
        check_limit("the length of an operator's name", len(operator.name), limits.MAX_NAME_LENGTH)
        namespace, _, name = operator.name.partition("::")
        if not (namespace.isidentifier() and name and name.isprintable()):
            raise InvalidError(f"{operator.name!r} is not the name of an operator")
        if operator.schema is not None:
            parse_signature(operator.schema)


def verify_program(program: p.Program, weights: Container[str]) -> None:
    verify_operators(program.operators)
    _verify_graph(program.graph, program.operators, weights, set(), 0)
    _verify_signature(program, weights)
    verify_shapes(each.expression for each in program.ranges)
    for each in program.ranges:
        verify_argument(a.List((each.lower, each.upper)))
    input_types = [each.type for each in program.user_inputs()]
    for guard in program.guards:
        _verify_guard(guard, input_types)


def _verify_guard(guard: Expression, input_types: list[p.Type | None]) -> None:
    verify_expression(guard)
    for term in terms(guard):
        require(not isinstance(term, str), "a guard names a symbol, as only shapes may")
        if not isinstance(term, Probe):
            continue
        verify_index(term.index, input_types, "input")
        tensor = p.tensor_type(input_types[term.index])
        # A guard reads the value of a number, and anything but the value of a tensor.
        reads_value = term.what == "value"
        require(reads_value == (tensor is None), "a guard misreads an input")
        if tensor and term.what != "storage_offset":
            verify_index(term.dim, tensor.shape, "dimension")


def _verify_graph(
    graph: p.Graph,
    operators: tuple[p.Operator, ...],
    weights: Container[str],
    fitting: set[_CallKey],
    depth: int,
) -> None:
    check_limit("the nesting of graphs", depth, MAX_NESTING)
    defined = set(graph.inputs)
    require(len(defined) == len(graph.inputs), "two inputs have one name")
    _verify_nodes(graph, operators, defined, fitting)
    verify_argument(graph.output, defined, len(operators))
    longest = max(map(len, defined), default=0)
    check_limit("the length of a name", longest, limits.MAX_NAME_LENGTH)
    for name, attribute in graph.attributes.items():
        check_limit("the length of a name", len(name), limits.MAX_NAME_LENGTH)
        match attribute:
            case p.Graph():
                _verify_graph(attribute, operators, weights, fitting, depth + 1)
            case p.Embedded(weight):
                require(weight in weights, f"the weight {weight[:200]!r} is missing")
            case p.Structure(tree):
                verify_tree(tree)
            case p.Function(operator):
                verify_index(operator, operators, "operator")


def _verify_nodes(
    graph: p.Graph, operators: tuple[p.Operator, ...], defined: set[str], fitting: set[_CallKey]
) -> None:
    """Checks a graph's nodes, and adds their names to `defined`.

    This loop runs for every node of every load, so it handles the common arguments without a call.
    Most nodes repeat an earlier call, and `fitting` holds the calls that fit their schemas.
    """
    operator_count = len(operators)
    for node in graph.nodes:
        try:
            call: list[object] = [node.operator]
            arguments = node.arguments() if node.kwargs else node.args
            for argument in arguments:
                kind = type(argument)
                if (kind is str and argument in defined) or kind in _ALWAYS_VALID:
                    call.append(kind)
                else:
                    call.append(_verified_kind(argument, defined, operator_count))
            if node.kwargs:
                call.extend(node.kwargs)
            key = tuple(call)
            if key not in fitting:
                _verify_call(node, graph, operators)
                if node.operator != p.FETCH:
                    fitting.add(key)
            if node.name in defined:
                raise InvalidError("its name is taken")
            defined.add(node.name)
        except InvalidError as error:
            raise InvalidError(f"node {node.name[:200]!r}: {error.args[0]}") from None


def _verified_kind(argument: Argument, defined: set[str], operators: int) -> object:
    """Checks an argument, and returns what stands for it in a `_CallKey`."""
    if type(argument) is a.List:
        item_kinds = set()
        for item in argument.items:
            kind = type(item)
            if kind not in _ALWAYS_VALID and not (kind is str and item in defined):
                break
            item_kinds.add(kind)
        else:
            return frozenset(item_kinds)
    verify_argument(argument, defined, operators)
    if type(argument) in a.CONTAINER_TYPES:
        # This equals nothing else, so the call is checked against its schema each time.
        return object()
    return type(argument)


def _verify_call(node: p.Node, graph: p.Graph, operators: tuple[p.Operator, ...]) -> None:
    if node.operator == p.FETCH:
        match node.args:
            case (a.Text(name),) if name in graph.attributes and not node.kwargs:
                return
        raise InvalidError("it fetches an attribute that the graph does not have")
    verify_index(node.operator, operators, "operator")
    operator = operators[node.operator]
    if operator.schema:
        fault = misfit(node, parse_signature(operator.schema))
        if fault:
            raise InvalidError(f"it calls {operator.schema} with {fault}")


def _verify_signature(program: p.Program, weights: Container[str]) -> None:
    _verify_inputs(program, weights)
    _verify_outputs(program)
    _verify_mutations(program)
    verify_convention(program.convention)
    _verify_leaf_counts(program)


def _verify_inputs(program: p.Program, weights: Container[str]) -> None:
    names = program.graph.inputs
    require(len(program.inputs) == len(names), "the signature and graph differ in inputs")
    for each, name in zip(program.inputs, names, strict=True):
        if each.port.name != name and each.port.kind != "constant":
            raise InvalidError(f"the signature has {each.port.name!r} for the input {name!r}")
        if each.role == "user":
            if each.type is None or isinstance(each.type, p.SequenceType):
                raise InvalidError(f"the input {name!r} has no type")
            verify_type(each.type)
            verify_argument(each.port.value)
        elif each.is_weight and (each.target is None or each.target not in weights):
            raise InvalidError(f"the input {name!r} needs the missing weight {each.target!r}")


def _verify_outputs(program: p.Program) -> None:
    results = program.graph.output
    if not isinstance(results, a.Tuple | a.List) or len(results.items) != len(program.outputs):
        raise InvalidError("the signature and graph differ in outputs")
    for output, result in zip(program.outputs, results.items, strict=True):
        verify_argument(output.port.value)
        if output.type:
            verify_type(output.type)
        if output.port.kind != "constant" and result != output.port.name:
            raise InvalidError(f"the signature has the output {output.port.name!r} out of place")


def _verify_mutations(program: p.Program) -> None:
    weights = {each.target for each in program.inputs if each.is_weight}
    tensor_inputs = {each.port.name for each in program.user_inputs() if p.tensor_type(each.type)}
    for output in program.outputs:
        if output.role not in p.MUTATIONS:
            continue
        targets = tensor_inputs if output.role == "input_mutation" else weights
        if output.target not in targets:
            raise InvalidError(f"an output overwrites {output.target!r}, which is not an input")


def _verify_leaf_counts(program: p.Program) -> None:
    """The pytrees of the calling convention have a leaf for each value that goes in or out."""
    convention = program.convention
    if convention.inputs.count_leaves() != len(program.user_inputs()):
        raise InvalidError("the call structure and signature differ in inputs")
    roles = [output.role for output in program.outputs if output.is_returned]
    without_gradients = [role for role in roles if not role.endswith("gradient")]
    if convention.outputs.count_leaves() not in (len(roles), len(without_gradients)):
        raise InvalidError("the call structure and signature differ in outputs")


def verify_entry(program: p.Program, entry: Entry, _: Manifest) -> None:
    """`verify_program`, for a program in a file."""
    verify_program(program, entry.weights)
