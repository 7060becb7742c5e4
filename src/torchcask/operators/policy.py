"""Which operators a file may call: those on a vetted list, and those that the caller allows.

No rule could replace the list: neither tags nor schemas show a side effect such as writing a file,
and an integer argument can be a memory address.
"""

import functools
import os
from collections.abc import Iterable

from torchcask.errors import ForbiddenError, UsageError
from torchcask.schema.program import Operator

# Every namespace that torch 2.9 to 2.16 defines, on import or later, and torchcask's own.
TORCH_NAMESPACES = frozenset(
    """
    _c10d_functional _c10d_functional_autograd _dtensor _inductor_debug _inductor_test _native
    _native_aot _quantized _test ao aten attr autograd_function bucketing c10d c10d_functional
    coor cplib cuda debug_mode_ops debugprims device_mesh dist_c10d export flex_gemm flex_lib fsdp
    higher_order inductor inductor_prims mempool metal metal_prepack mkl mkldnn mkldnn_prepacked
    nvprims onednn onnx onnx_symbolic pippy prepacked prim prims profiler pt2e_quant python
    quantization quantized quantized_decomposed rngprims semi_structured sparse static_runtime
    streams symm_mem torch torch_attn torch_nn torch_vendor_quack torchcask triton vulkan
    vulkan_prepack
    """.split()  # noqa: SIM905
)


@functools.cache
def _listed() -> dict[str, str]:
    """For each namespace, its section of the list, with a space on both sides of every name.

    A load looks up a few dozen of some 2,000 names, so searching the text is faster than splitting.
    """
    path = os.path.join(os.path.dirname(__file__), "allowed.txt")
    with open(path, encoding="utf-8") as file:
        text = file.read().replace("\n", " ")
    sections = text.split("[")[1:]
    return {section.partition("]")[0]: section for section in sections}


@functools.lru_cache(maxsize=4096)
def is_listed(name: str) -> bool:
    """Whether the operator is on the vetted list, which covers all of its overloads."""
    namespace, _, base = name.partition("::")
    # The dots in an autograd Function's name belong to its module, and start no overload.
    if namespace != "autograd_function":
        base = base.partition(".")[0]
    return " " not in base and f" {base} " in _listed().get(namespace, "")


class Policy:
    """The operators that one load may call.

    `allow` adds to the vetted list. It takes namespaces, operators, and single overloads.
    """

    def __init__(self, allow: Iterable[str] | str = ()) -> None:
        names = [allow] if isinstance(allow, str) else list(allow)
        if not all(isinstance(name, str) for name in names):
            raise UsageError("`allow` takes names, such as 'mylib' or 'mylib::read'.")
        self.allow = frozenset(name.removesuffix(".default") for name in names)
        self._unlisted: list[str] = []

    def expect(self, operators: Iterable[Operator]) -> None:
        """Notes every operator of a file, so that one refusal can name all that need allowing."""
        self._unlisted = sorted({each.name for each in operators if not is_listed(each.name)})

    def permits(self, operator: Operator) -> bool:
        if is_listed(operator.name):
            return True
        namespace, _, rest = operator.name.partition("::")
        without_overload = f"{namespace}::{rest.partition('.')[0]}"
        return not self.allow.isdisjoint((namespace, without_overload, operator.name))

    def check(self, operator: Operator) -> None:
        if not self.permits(operator):
            names = self._unlisted or [operator.name]
            flags = " ".join(f"--allow {_shell_quoted(name)}" for name in names)
            raise ForbiddenError(
                f"{operator.name} is not among the operators known to touch only their tensors. If "
                f"you trust the file, pass allow={names!r} (with the command, {flags})."
            )


def _shell_quoted(name: str) -> str:
    """The name comes from the file, and users paste the suggested option into a shell."""
    import shlex  # Only a refusal needs it.

    return shlex.quote(name)
