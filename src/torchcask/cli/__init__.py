"""The `torchcask` command. Only `run`, and `convert` to or from other formats, import torch."""
