"""How much a file may ask of its reader. `save` applies them too, so what it writes loads.

For scale: the largest record of SmolLM2-135M, with 30 layers, is 0.23 MB and has 28,000 values.
"""

from collections.abc import Iterable, Iterator

from torchcask.errors import LimitError

# The index, and each record of schema: the manifest, a program, its details, a tree of state.
MAX_METADATA_BYTES = 128 << 20
# Values in one such record, counted before any is built. This bounds the number of nodes,
# tensors and records alike.
MAX_METADATA_ITEMS = 16_000_000
# Lists in lists, graphs in graphs, types in types, and terms in an expression.
MAX_NESTING = 64
# Modules in modules, and frames in a stack of source locations.
MAX_PATH_DEPTH = 256
# Containers in containers, in a tree of state.
MAX_STATE_DEPTH = 128
# Keys of one hash in a dict or set of a tree of state. Inserting them takes quadratic time.
MAX_EQUAL_HASHES = 256
# Tensor subclasses in tensor subclasses.
MAX_SUBCLASS_NESTING = 8
# Plain tensors in one tensor subclass, at any depth.
MAX_TENSOR_PARTS = 1024
# Opcodes in the pickle of a file from `torch.save`. A tensor takes some 30.
MAX_PICKLE_OPERATIONS = 16_000_000
# Containers and other objects in it. A tensor takes 8.
MAX_PICKLE_OBJECTS = 4_000_000
# Files of a sharded checkpoint.
MAX_SHARDS = 200_000
# Bases in a chain. A load reads each that a weight has changed in.
MAX_BASES = 128
# Submodules of a model, a shared one counted each time. Each takes some 2 kB when it is loaded.
MAX_SUBMODULES = 200_000
# Classes of a model: modules whose code differs.
MAX_CLASSES = 20_000
# Parameters of one of a model's methods.
MAX_PARAMETERS = 1024
# Branches and inner functions in one another, in such a method.
# Python compiles 100 levels of indentation, and each may take two.
MAX_BRANCH_NESTING = 40
# `no_grad` or autocast blocks in each other, in such a method. Python compiles 20.
MAX_CONTEXT_NESTING = 16
# Statements that `view` draws for one method, with its calls written out.
MAX_DRAWN_NODES = 1_000_000
# Types in one TorchScript type, written out.
MAX_TYPE_SIZE = 16_384
# Characters in the name of a weight, a value, an operator or a file, or in the path to an input.
MAX_NAME_LENGTH = 4096
# Characters in the paths to all of a call's inputs or outputs. Each repeats the keys above it.
MAX_PATHS_LENGTH = 8 << 20
# Characters in a program's stack traces, listing or drawing, or in the names of a state's tensors.
MAX_TEXT_LENGTH = 64 << 20
# Characters in an operator's schema.
MAX_SCHEMA_LENGTH = 16_384
# Dimensions of a tensor.
MAX_RANK = 64
# Terms in one shape expression or guard, as it is stored and multiplied out.
MAX_EXPRESSION_SIZE = 4096
# Bits in an integer that an expression works out; and so also an exponent.
MAX_INTEGER_BITS = 4096
# The directory of a zip: some 200,000 members.
MAX_ZIP_DIRECTORY_BYTES = 16 << 20
# A zip, or compressed weights, may inflate to this many times their size, plus the allowance.
MAX_INFLATION_RATIO = 400
INFLATION_ALLOWANCE = 128 << 20


def most_inflated(size: int) -> int:
    """How many bytes `size` stored ones may become."""
    return MAX_INFLATION_RATIO * size + INFLATION_ALLOWANCE


def check_limit(what: str, found: int, limit: int) -> None:
    if found > limit:
        raise LimitError(
            f"{what} is {found:,}, past the limit of {limit:,}. No real model comes near it: "
            "distrust the file. If it is yours, split the program, or keep long lists as tensors."
        )


def limited_text(what: str, lines: Iterable[str]) -> Iterator[str]:
    """Passes the lines on, until they are past the limit."""
    total = 0
    for line in lines:
        total += len(line)
        check_limit(f"the length of {what}", total, MAX_TEXT_LENGTH)
        yield line
