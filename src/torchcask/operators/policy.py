"""Which operators a file may call: those on a vetted list, and those that the caller allows.

Neither tags nor schemas show a side effect, and an integer argument can be an address. So there is
no rule but the list.
"""

import functools
import os
from collections.abc import Iterable

from torchcask.errors import ForbiddenError, UsageError
from torchcask.schema.program import Operator

# Every namespace that torch 2.9 to 2.16 defines, on import or later, and those that we name.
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
    """Each namespace's allowed names, between spaces: searching is cheaper than splitting."""
    with open(os.path.join(os.path.dirname(__file__), "allowed.txt"), encoding="utf-8") as file:
        sections = file.read().replace("\n", " ").split("[")[1:]
    return {section.partition("]")[0]: section for section in sections}


def is_listed(name: str) -> bool:
    namespace, _, rest = name.partition("::")
    base = rest if namespace == "autograd_function" else rest.partition(".")[0]
    return " " not in base and f" {base} " in _listed().get(namespace, "")


class Policy:
    def __init__(self, allow: Iterable[str] | str = ()) -> None:
        names = [allow] if isinstance(allow, str) else list(allow)
        if not all(isinstance(name, str) for name in names):
            raise UsageError("`allow` takes names, such as 'mylib' or 'mylib::read'.")
        self.allow = frozenset(name.removesuffix(".default") for name in names)
        self._unlisted: list[str] = []

    def expect(self, operators: Iterable[Operator]) -> None:
        """Tells it all that a file calls, so that the option in a refusal is the whole of it."""
        self._unlisted = sorted({each.name for each in operators if not is_listed(each.name)})

    def permits(self, operator: Operator) -> bool:
        namespace, _, rest = operator.name.partition("::")
        spellings = {operator.name, namespace, f"{namespace}::{rest.partition('.')[0]}"}
        return is_listed(operator.name) or not self.allow.isdisjoint(spellings)

    def check(self, operator: Operator) -> None:
        if not self.permits(operator):
            names = self._unlisted or [operator.name]
            flags = " ".join(f"--allow {_as_word(name)}" for name in names)
            raise ForbiddenError(
                f"{operator.name} is not among the operators known to touch only their tensors. If "
                f"you trust the file, pass allow={names!r} (with the command, {flags})."
            )


def _as_word(name: str) -> str:
    """Users paste the option into a shell, and the name is from the file."""
    import shlex

    return shlex.quote(name)
