"""The packages that register well-known namespaces of operators, for use in error messages."""

_NAMED_AFTER_THEIR_MODULE = (
    "bitsandbytes", "flash_attn", "neuron", "torch_cluster", "torch_scatter", "torch_sparse",
    "torchao", "torchaudio", "torchtext", "torchvision", "vllm", "xformers",
)  # fmt: skip
_MODULE_BY_NAMESPACE = {
    **{name: name for name in _NAMED_AFTER_THEIR_MODULE},
    "fbgemm": "fbgemm_gpu",
    "image": "torchvision",
    "pyg": "pyg_lib",
    "tensorrt": "torch_tensorrt",
    "torchcodec_ns": "torchcodec",
}


def import_advice(namespace: str) -> str:
    """A sentence that tells the user how to get this namespace's operators registered."""
    module = _MODULE_BY_NAMESPACE.get(namespace)
    if module:
        return f"Run `import {module}` first (with the command, --import {module})."
    return (
        "Import the package that defines it first (with the command, --import MODULE), or register "
        f"a handler for {namespace[:200]!r}."
    )
