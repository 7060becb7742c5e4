"""The packages that register well-known namespaces of operators, for messages."""

_MODULES = {
    **{
        name: name
        for name in (
            "bitsandbytes", "flash_attn", "neuron", "torch_cluster", "torch_scatter",
            "torch_sparse", "torchao", "torchaudio", "torchtext", "torchvision", "vllm", "xformers",
        )
    },
    "fbgemm": "fbgemm_gpu",
    "image": "torchvision",
    "pyg": "pyg_lib",
    "tensorrt": "torch_tensorrt",
    "torchcodec_ns": "torchcodec",
}  # fmt: skip


def import_advice(namespace: str) -> str:
    """How to get an operator of this namespace registered."""
    if module := _MODULES.get(namespace):
        return f"Run `import {module}` first (with the command, --import {module})."
    return (
        "Import the package that defines it first (with the command, --import MODULE), or register "
        f"a handler for {namespace[:200]!r}."
    )
