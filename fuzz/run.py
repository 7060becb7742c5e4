"""Fuzzes one parser with atheris.

python -m fuzz.run TARGET SECONDS
"""

import importlib
import pkgutil
import random
import sys
from pathlib import Path

import atheris
import torch  # noqa: F401  before instrumenting, which would slow its import


def main(name, seconds):
    with atheris.instrument_imports(include=["torchcask"]):
        import torchcask

        for module in pkgutil.walk_packages(torchcask.__path__, "torchcask."):
            if module.name != "torchcask.__main__":
                importlib.import_module(module.name)
    from fuzz.mutations import mutate
    from fuzz.targets import TARGETS

    def mutator(data, most, seed):
        chance = random.Random(seed)
        return mutate(data, chance)[:most] if chance.random() < 0.8 else atheris.Mutate(data, most)

    target, seeds = TARGETS[name]
    corpus = Path("build/fuzz", name)
    corpus.mkdir(parents=True, exist_ok=True)
    for at, seed in enumerate(seeds()):
        (corpus / f"seed-{at}").write_bytes(seed)
    flags = {
        "max_total_time": seconds,
        "max_len": 200_000,
        "timeout": 20,
        "rss_limit_mb": 4096,
        "artifact_prefix": f"{corpus}-",
    }
    arguments = [sys.argv[0], str(corpus), *(f"-{flag}={value}" for flag, value in flags.items())]
    atheris.Setup(arguments, lambda data: target(data), custom_mutator=mutator)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
