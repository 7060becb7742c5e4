"""Facts about operators: what they write to, what they alias, and whether they are random.

A fact comes from the operator's schema or tags where torch states it there, and otherwise from a
set of exact names. A name without an overload stands for all of its overloads. The tests compare
each set with the operators that torch registers.
"""

import enum
from collections.abc import Collection

import torch

from torchcask.schema.arguments import Argument
from torchcask.schema.program import Node, Operator
from torchcask.schema.signatures import Parameter, parse_signature


def _names(namespace: str, names: str) -> frozenset[str]:
    return frozenset(f"{namespace}::{name}" for name in names.split())


def _is_among(name: str, names: frozenset[str]) -> bool:
    return name in names or name.partition(".")[0] in names


def parameters_of(operator: Operator) -> tuple[Parameter, ...]:
    """The parameters in the operator's schema. A plain Python function has no schema."""
    return parse_signature(operator.schema).parameters if operator.schema else ()


# Writes and aliases


def is_written(parameter: Parameter) -> bool:
    """Whether the schema marks the parameter as written to, as in `Tensor(a!) self`."""
    return "!" in parameter.alias


def aliased_arguments(operator: Operator, node: Node) -> list[Argument]:
    """The node's arguments that, by the schema, are written to or may be viewed by the result."""
    given = parse_signature(operator.schema).bind(node) if operator.schema else {}
    return [given.get(each.name) for each in parameters_of(operator) if each.alias]


def written_arguments(operator: Operator, node: Node) -> list[Argument]:
    """The node's arguments that the operator may write to."""
    if operator.schema is not None:
        given = parse_signature(operator.schema).bind(node)
        return [given.get(each.name) for each in parameters_of(operator) if is_written(each)]
    # The plain functions in these namespaces write to no tensor. A higher-order operator or a
    # custom autograd Function may write to any.
    if operator.namespace in ("python", "torch"):
        return []
    return list(node.arguments())


UNDECLARED_VIEWS = _names(
    "aten",
    """
    _grad_sum_to_size _unsafe_view alpha_dropout atleast_1d atleast_2d atleast_3d
    broadcast_tensors cartesian_prod conj_physical data dropout einsum feature_alpha_dropout
    feature_dropout lift meshgrid native_dropout set_data shallow_copy_data_ sum_to_size
    to_dense to_dense_backward type_as unsafe_chunk unsafe_split unsafe_split_with_sizes
    """,
) | {"prim::data", "prims::conj_physical", "quantized::dropout"}


def may_return_undeclared_view(operator: Operator) -> bool:
    """Whether the result may share memory with an argument that no schema marks as aliased."""
    return not operator.schema or _is_among(operator.name, UNDECLARED_VIEWS)


# Storages

# These can resize an argument, though their schemas do not show them to be out= overloads.
RESIZING = _names(
    "aten",
    """
    _copy_from_and_resize _fused_moving_avg_obs_fq_helper _resize_output_
    fbgemm_linear_fp16_weight.out fbgemm_linear_fp16_weight_fp32_activation.out
    fused_moving_avg_obs_fake_quant resize_ resize_as_ resize_as_sparse_ set_ sparse_resize_
    sparse_resize_and_clear_
    """,
) | {"inductor::resize_storage_bytes_"}


def may_resize(operator: Operator) -> bool:
    """Whether the operator may change the size of an argument's storage."""
    if _is_among(operator.name, RESIZING):
        return True
    written = [each for each in parameters_of(operator) if is_written(each)]
    if operator.namespace == "aten":
        # An out= overload resizes its outputs to fit. They are always keyword-only.
        return any(each.keyword_only for each in written)
    # Other libraries also take outputs by position, so any written argument may be one.
    return bool(written)


# Without a namespace: prims and other libraries use aten's names for the same operations.
STORAGE_ADDRESSING = frozenset((
    "_reinterpret_tensor", "_reshape_alias", "_reshape_alias_copy", "as_strided", "as_strided_",
    "as_strided_copy", "as_strided_scatter", "resize", "resize_", "resize_as", "resize_as_",
    "resize_as_sparse", "resize_as_sparse_", "resize_storage_bytes_", "set", "set_",
    "slice_inverse", "storage_offset", "sym_storage_offset",
))  # fmt: skip


def addresses_storage(operator: Operator) -> bool:
    """Whether the operator can see parts of a storage that lie outside the tensor it is given."""
    if _is_among(operator.name.partition("::")[2], STORAGE_ADDRESSING):
        return True
    return any(each.name == "storage_offset" for each in parameters_of(operator))


# Even those without `unsafe` in their name check their indices only if a global flag is set.
SPARSE_CONSTRUCTORS = _names(
    "aten",
    """
    _sparse_bsc_tensor_unsafe _sparse_bsr_tensor_unsafe _sparse_compressed_tensor_unsafe
    _sparse_compressed_tensor_with_dims _sparse_coo_tensor_unsafe _sparse_coo_tensor_with_dims
    _sparse_coo_tensor_with_dims_and_tensors _sparse_csc_tensor_unsafe _sparse_csr_tensor_unsafe
    sparse_bsc_tensor sparse_bsr_tensor sparse_compressed_tensor sparse_coo_tensor
    sparse_csc_tensor sparse_csr_tensor
    """,
)


def constructs_sparse_tensor(operator: Operator) -> bool:
    """Whether the operator builds a sparse tensor without checking its indices."""
    return _is_among(operator.name, SPARSE_CONSTRUCTORS)


# Randomness and training mode

# An upgrader may stand in for these, and it carries no tags.
RANDOM_PRIMS = _names("prims", "normal uniform")
BERNOULLI = _names("aten", "bernoulli bernoulli_")


def is_random(operator: Operator, op: object) -> bool:
    """Whether the operator may draw random numbers. `op` is the callable that it is linked to."""
    if isinstance(op, torch._ops.OpOverload) and torch.Tag.nondeterministic_seeded in op.tags:
        return True
    return operator.namespace == "rngprims" or _is_among(operator.name, RANDOM_PRIMS)


def is_bernoulli(operator: Operator) -> bool:
    """Whether the operator draws ones with the probability `p`, and zeros otherwise."""
    return _is_among(operator.name, BERNOULLI)


class Layer(enum.Enum):
    """The kinds of operator whose arguments show if they were traced in training mode."""

    DROPOUT = enum.auto()  # its rate is the argument `p`
    FUSED_DROPOUT = enum.auto()  # attention or a recurrent network, with one of `DROPOUT_RATES`
    RRELU = enum.auto()
    NORMALIZATION = enum.auto()  # it may update `running_mean`
    FROZEN_NORMALIZATION = enum.auto()  # it only reads `running_mean`
    BACKWARD = enum.auto()  # it takes a layer's arguments, but computes that layer's gradient


DROPOUTS = _names(
    "aten",
    """
    _fused_dropout alpha_dropout alpha_dropout_ dropout dropout_ feature_alpha_dropout
    feature_alpha_dropout_ feature_dropout feature_dropout_ native_dropout
    """,
)
RRELUS = _names(
    "aten", "rrelu rrelu_ rrelu_with_noise rrelu_with_noise_ rrelu_with_noise_functional"
)
FROZEN_NORMALIZATIONS = _names("aten", "_batch_norm_no_update _native_batch_norm_legit_no_training")

# The names that aten's schemas give to these kinds of parameter.
DROPOUT_RATES = ("dropout_p", "dropout")
TRAINING_FLAGS = ("train", "training", "use_input_stats")
_GRADIENTS = ("grad", "grad_out", "grad_out_", "grad_output", "grad_y")


def layer_kind(name: str, parameter_names: Collection[str]) -> Layer | None:
    """The kind of layer that an operator is, or None if training mode does not change it."""
    if name.partition("::")[0] != "aten":
        return None
    if _is_among(name, DROPOUTS):
        return Layer.DROPOUT
    if _is_among(name, RRELUS):
        return Layer.RRELU
    if _is_among(name, FROZEN_NORMALIZATIONS):
        return Layer.FROZEN_NORMALIZATION
    if "running_mean" in parameter_names:
        kind = Layer.NORMALIZATION
    elif any(rate in parameter_names for rate in DROPOUT_RATES):
        kind = Layer.FUSED_DROPOUT
    else:
        return None
    if any(gradient in parameter_names for gradient in _GRADIENTS):
        return Layer.BACKWARD
    return kind


# Dtypes

BIT_CASTS = _names("aten", "view.dtype view_copy.dtype view_copy.dtype_out")


def reinterprets_bits(operator: Operator) -> bool:
    """Whether the operator reads a tensor's bytes as another dtype."""
    return operator.name in BIT_CASTS


def is_factory(operator: Operator) -> bool:
    """Whether the operator takes a `dtype`, and no tensor from which it could infer one."""
    parameters = parameters_of(operator)
    takes_dtype = any(each.name == "dtype" for each in parameters)
    return takes_dtype and not any("Tensor" in each.type for each in parameters)


SIZE_OPERATORS = _names(
    "aten",
    """
    sym_constrain_range sym_constrain_range_for_size sym_is_contiguous sym_numel sym_size
    sym_storage_offset sym_stride
    """,
) | _names("torch", "sym_int sym_not")


def computes_size(operator: Operator) -> bool:
    """Whether the operator works on symbolic sizes, so that its result is no float tensor."""
    return _is_among(operator.name, SIZE_OPERATORS)


INTEGER_PRESERVING = (
    _names(
        "aten",
        """
        __and__ __or__ __xor__ _to_copy add add_ arange bitwise_and bitwise_and_ bitwise_or
        bitwise_or_ bitwise_xor bitwise_xor_ clamp clamp_ clamp_max clamp_max_ clamp_min clamp_min_
        clone cumsum cumsum_ eq eq_ expand floor_divide floor_divide_ fmod fmod_ ge ge_ gt gt_ le
        le_ lt lt_ masked_fill masked_fill_ mul mul_ ne ne_ remainder remainder_ reshape select
        slice squeeze squeeze_ sub sub_ sum to unsqueeze unsqueeze_ view where
        """,
    )
    | _names(
        "prims",
        """
        add bitwise_and bitwise_or bitwise_xor clone eq fmod ge gt le lt mul ne remainder reshape
        squeeze sub sum where
        """,
    )
    | _names("python", "add eq ge gt le lt mul ne sub")
    | _names("torch", "sym_ite sym_max sym_min sym_sum")
)


def preserves_integers(operator: Operator) -> bool:
    """Whether the operator is known to return no float unless it is given a float or its dtype."""
    return _is_among(operator.name, INTEGER_PRESERVING)


# Function transforms

TRANSFORM_NESTING = _names(
    "torch",
    "_jvp_decrement_nesting _jvp_increment_nesting _vmap_decrement_nesting _vmap_increment_nesting",
)


def changes_transform_nesting(operator: Operator) -> bool:
    """Whether the operator enters or leaves `vmap` or `jvp`, which is state of the thread."""
    return operator.name in TRANSFORM_NESTING
