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

_BARE = frozenset((int, bool, type(None), a.Text, a.Option))  # arguments with nothing to check


def require(condition: object, fault: str) -> None:
    if not condition:
        raise InvalidError(fault)


def verify_index(index: int | None, table: Sized | int, what: str) -> None:
    if index is not None and not 0 <= index < (table if isinstance(table, int) else len(table)):
        raise InvalidError(f"there is no {what} number {index}")


def verify_dtype(name: str) -> None:
    if name not in ITEM_SIZES:
        raise VersionError(f"the dtype {name[:40]!r} is unknown. Upgrade torchcask.")


def verify_device(name: str) -> None:
    require(
        name == "cpu" or re.fullmatch(r"[a-z_]{1,32}(:[0-9]{1,3})?", name),
        f"{name[:40]!r} is not a device",
    )


def verify_path(name: str, what: str) -> None:
    """Checks a dotted name."""
    if len(name) > limits.MAX_PATH_DEPTH:  # a shorter one is within both limits
        check_limit(f"the length of the name of a {what}", len(name), limits.MAX_NAME_LENGTH)
        check_limit(f"the depth of the name of a {what}", name.count("."), limits.MAX_PATH_DEPTH)
    if ".." in f".{name}.":
        raise InvalidError(f"the {what} {name!r} has an empty part in its name")


# Arguments, types and trees


def verify_argument(
    argument: Any, defined: Container[str] = (), operators: int = 0, depth: int = 0
) -> None:
    kind = type(argument)
    if kind is str:
        if argument not in defined:
            raise InvalidError(f"the value {argument[:200]!r} is used before it is defined")
    elif kind in a.CONTAINER_TYPES:
        check_limit("the nesting of an argument", depth, MAX_NESTING)
        count = len(argument.items)
        if (kind is a.Dict and count % 2) or (kind is a.Settings and count != len(argument.names)):
            raise InvalidError("a key or a field has no value")
        for item in argument.items:
            if type(item) not in _BARE:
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
        case p.SymbolicType():
            found = [value.expression]
        case p.ConstantType():
            verify_argument(value.value)
        case p.SubclassType():
            verify_argument(value.context)
            require(len(value.names) == len(value.items), "a subclass's parts lack names")
            return [e for item in (value.outer, *value.items) for e in verify_type(item, depth + 1)]
        case p.SequenceType():
            return [e for item in value.items for e in verify_type(item, depth + 1)]
    verify_shapes(found)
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
    keyed = tree.kind in ("dict", "ordered_dict", "default_dict", "namedtuple")
    counts = (len(tree.children), 0) if tree.kind == "class" else (len(tree.children) * keyed,)
    require(len(tree.keys) in counts, f"a {tree.kind} has not one key for each item")
    require(len(set(tree.keys)) == len(tree.keys), f"a {tree.kind} has one key twice")
    require(tree.cls or tree.kind not in ("namedtuple", "class"), f"a {tree.kind} has no name")
    if tree.kind == "namedtuple":
        require(all(isinstance(key, a.Text) for key in tree.keys), "a field has no name")
    require(tree.kind != "leaf" or not tree.children, "a leaf has children")
    for child in tree.children:
        verify_tree(child, depth + 1)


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
    roots = [*convention.parameters(), ("out", convention.outputs)]
    total = sum(_length_of_paths(tree, len(name)) for name, tree in roots)
    check_limit("the length of the paths to the inputs and outputs", total, limits.MAX_PATHS_LENGTH)


def _length_of_paths(tree: p.Tree, length: int) -> int:
    """Of the paths to a container, which has this length, and to all that is in it."""
    check_limit("the length of the path to an input or output", length, limits.MAX_NAME_LENGTH)
    pairs = zip(tree.children, tree.steps(), strict=True)
    return length + sum(_length_of_paths(child, length + len(step)) for child, step in pairs)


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
    types = [each.type for each in program.user_inputs()]
    for guard in program.guards:
        verify_expression(guard)
        for term in terms(guard):
            require(not isinstance(term, str), "a guard names a symbol, as only shapes may")
            if isinstance(term, Probe):
                verify_index(term.index, types, "input")
                tensor = p.tensor_type(types[term.index])
                require((term.what == "value") == (tensor is None), "a guard misreads an input")
                if tensor and term.what != "storage_offset":
                    verify_index(term.dim, tensor.shape, "dimension")


def _verify_graph(
    graph: p.Graph,
    operators: tuple[p.Operator, ...],
    weights: Container[str],
    fitting: set[tuple[object, ...]],
    depth: int,
) -> None:
    """`fitting` remembers the calls that are known to fit: most nodes repeat an earlier one."""
    check_limit("the nesting of graphs", depth, MAX_NESTING)
    defined = set(graph.inputs)
    require(len(defined) == len(graph.inputs), "two inputs have one name")
    count = len(operators)
    node = None
    try:
        for node in graph.nodes:
            call: list[object] = [node.operator]
            for argument in node.arguments() if node.kwargs else node.args:
                kind = type(argument)
                if (kind is str and argument in defined) or kind in _BARE:
                    call.append(kind)
                else:
                    call.append(_outline(argument, defined, count))
            if (key := (*call, *(node.kwargs or ()))) not in fitting:
                _verify_call(node, graph, operators)
                if node.operator != p.FETCH:
                    fitting.add(key)
            if node.name in defined:
                raise InvalidError("its name is taken")
            defined.add(node.name)
    except InvalidError as error:
        raise InvalidError(f"node {node and node.name[:200]!r}: {error.args[0]}") from None
    verify_argument(graph.output, defined, count)
    check_limit("the length of a name", max(map(len, defined), default=0), limits.MAX_NAME_LENGTH)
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


def _outline(argument: Argument, defined: set[str], operators: int) -> object:
    """Checks an argument, and returns all about it that decides which types it fits."""
    if type(argument) is a.List:
        kinds = [
            str if type(i) is str and i in defined else type(i) if type(i) in _BARE else None
            for i in argument.items
        ]
        if None not in kinds:
            return frozenset(kinds)
    verify_argument(argument, defined, operators)
    return object() if type(argument) in a.CONTAINER_TYPES else type(argument)


def _verify_call(node: p.Node, graph: p.Graph, operators: tuple[p.Operator, ...]) -> None:
    if node.operator == p.FETCH:
        match node.args:
            case (a.Text(name),) if name in graph.attributes and not node.kwargs:
                return
        raise InvalidError("it fetches an attribute that the graph does not have")
    verify_index(node.operator, operators, "operator")
    operator = operators[node.operator]
    if operator.schema and (fault := misfit(node, parse_signature(operator.schema))):
        raise InvalidError(f"it calls {operator.schema} with {fault}")


def _verify_signature(program: p.Program, weights: Container[str]) -> None:
    graph = program.graph
    require(len(program.inputs) == len(graph.inputs), "the signature and graph differ in inputs")
    for each, name in zip(program.inputs, graph.inputs, strict=True):
        if each.port.name != name and each.port.kind != "constant":
            raise InvalidError(f"the signature has {each.port.name!r} for the input {name!r}")
        if each.role == "user":
            if each.type is None or isinstance(each.type, p.SequenceType):
                raise InvalidError(f"the input {name!r} has no type")
            verify_type(each.type)
            verify_argument(each.port.value)
        elif each.is_weight and (each.target is None or each.target not in weights):
            raise InvalidError(f"the input {name!r} needs the missing weight {each.target!r}")
    results = graph.output.items if isinstance(graph.output, a.Tuple | a.List) else None
    if results is None or len(results) != len(program.outputs):
        raise InvalidError("the signature and graph differ in outputs")
    for output, result in zip(program.outputs, results, strict=True):
        verify_argument(output.port.value)
        if output.type:
            verify_type(output.type)
        if output.port.kind != "constant" and result != output.port.name:
            raise InvalidError(f"the signature has the output {output.port.name!r} out of place")
    targets = {(False, e.target) for e in program.inputs if e.is_weight}
    targets |= {(True, e.port.name) for e in program.user_inputs() if p.tensor_type(e.type)}
    for output in program.outputs:
        if output.role in p.MUTATIONS:
            known = (output.role == "input_mutation", output.target) in targets
            require(known, f"an output overwrites {output.target!r}, which is not an input")
    verify_convention(convention := program.convention)
    taken, returned = convention.inputs.count_leaves(), convention.outputs.count_leaves()
    require(
        taken == len(program.user_inputs()), "the call structure and signature differ in inputs"
    )
    roles = [output.role for output in program.outputs if output.is_returned]
    without_gradients = sum(not role.endswith("gradient") for role in roles)
    require(
        returned in (len(roles), without_gradients),
        "the call structure and signature differ in outputs",
    )


def verify_entry(program: p.Program, entry: Entry, _: Manifest) -> None:
    """`verify_program`, for a program in a file."""
    verify_program(program, entry.weights)
