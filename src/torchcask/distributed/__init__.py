"""The storage writer and reader for `torch.distributed.checkpoint`."""

from torchcask.distributed.reader import Reader
from torchcask.distributed.writer import Writer

__all__ = ["Reader", "Writer"]
