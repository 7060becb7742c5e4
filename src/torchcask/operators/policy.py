"""Which operators a file may call.

Neither tags nor schemas show a side effect, so torch's own operators go by a list.
"""

import functools
import os
import re
from collections.abc import Iterable

from torchcask.errors import ForbiddenError, UsageError
from torchcask.schema.program import Operator
from torchcask.schema.signatures import parse_signature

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

_TEXT = r"\b(str|Any|PyObject|t\d?)\b"  # the types that a string can be passed as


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

    def _is_named(self, operator: Operator) -> bool:
        namespace, _, rest = operator.name.partition("::")
        spellings = {operator.name, namespace, f"{namespace}::{rest.partition('.')[0]}"}
        return not self.allow.isdisjoint(spellings)

    def check_name(self, operator: Operator) -> None:
        """The check on torch's own operators, which needs nothing to be imported."""
        if operator.namespace in TORCH_NAMESPACES and not is_listed(operator.name):
            self._refuse(operator, "is not among those known to touch only their tensors")

    def check_schema(self, running: Operator) -> None:
        """The check on other packages' operators, by the schema that they have in this process."""
        if running.namespace not in TORCH_NAMESPACES and running.schema:
            signature = parse_signature(running.schema)
            if signature.variadic or any(re.search(_TEXT, p.type) for p in signature.parameters):
                self._refuse(running, "takes a string, which could be a path or a command")

    def _refuse(self, operator: Operator, reason: str) -> None:
        if not self._is_named(operator):
            raise ForbiddenError(
                f"{operator.name} {reason}. If you trust the file, pass allow=[{operator.name!r}]."
            )
