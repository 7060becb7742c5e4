"""Each torch version writes the hard cases, and then reads those that the others wrote.

python -m tests.frozen.exchange write|read FOLDER
"""

import copy
import io
import logging
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch.utils import _pytree as pytree

import torchcask
from tests.cases import modules, more_scripts, programs, quantized_scripts, scripts
from tests.support.as_module import call, tensors

SCRIPTS = scripts.CASES | more_scripts.CASES | quantized_scripts.CASES


# How torch's own modules refuse a call that breaks a guard or a script's `assert`.
THEIR_REFUSALS = (AssertionError, RuntimeError, ValueError, torch.jit.Error)


def load(source):
    return torchcask.load(source, allow=programs.NAMESPACES)


def results(module, calls, refusals=(torchcask.InputError, RuntimeError, torch.jit.Error)):
    """The flat results of each call, or None where it is refused."""
    found = []
    for first, second in copy.deepcopy(calls):
        torch.manual_seed(0)
        try:
            result = (
                getattr(module, first)(*second)
                if isinstance(first, str)
                else module(*first, **second)
            )
        except refusals:
            found.append(None)
        else:
            leaves = pytree.tree_leaves(pytree.tree_map_only(float, torch.tensor, result))
            found.append([x.detach().to_dense() if torch.is_tensor(x) else repr(x) for x in leaves])
    return found


def pt2_of(program):
    """None where torch cannot read back what it writes."""
    try:
        torch.export.save(program, file := io.BytesIO())
        torch.export.load(io.BytesIO(file.getvalue()))
    except Exception:
        return None
    return file.getvalue()


def in_both_modes(model, examples):
    return [tensors(call(model.train(mode), examples[1])) for mode in (False, True)]


def write(folder):
    (folder / "models").mkdir(parents=True)
    for name, build in modules.CASES.items():
        model, examples = build()
        torchcask.save(model, folder / "models" / f"{name}.cask", example=examples[0])
        torchcask.save_state(in_both_modes(model, examples), folder / "models" / f"{name}.results")
    for name, build in (programs.CASES | SCRIPTS).items():
        program, calls = build()
        torchcask.save(program, folder / f"{name}.cask")
        if name not in SCRIPTS and (theirs := pt2_of(program)):
            (folder / f"{name}.pt2").write_bytes(theirs)
            torchcask.convert(io.BytesIO(theirs), folder / f"{name}.own", trust=True)
        module = program if name in SCRIPTS else program.module()
        torch.save(results(module, calls, THEIR_REFUSALS), folder / name)
    print(f"torch {folder.name} wrote {len(list(folder.glob('*.cask')))} programs")


def assert_alike(found, expected, where):
    for got, want in zip(found, expected, strict=True):
        assert (got is None) == (want is None), where
        for one, other in zip(got or (), want or (), strict=True):
            if torch.is_tensor(other) and other.element_size() > 1:
                torch.testing.assert_close(
                    one, other, equal_nan=True, msg=lambda m: f"{where}: {m}"
                )
            else:
                assert repr(one) == repr(other), where


def read(folder):
    for name, build in modules.CASES.items():
        path = folder / "models" / f"{name}.cask"
        expected = torchcask.load_state(path.with_suffix(".results"))
        assert_alike(in_both_modes(load(path), build()[1]), expected, path)
    converted = 0
    for name, build in (programs.CASES | SCRIPTS).items():
        _, calls = build()  # which also registers its operators and classes
        path, expected = folder / f"{name}.cask", torch.load(folder / name)
        if name == "stock_layers" and torch.__version__ < folder.name.partition("+")[0]:
            # Scripting `interpolate` takes in each of its modes, and later versions have more.
            with pytest.raises(torchcask.VersionError, match=r"_upsample.*does not have it"):
                torchcask.load(path)
            continue
        assert_alike(results(load(path), calls), expected, path)
        if name in SCRIPTS:
            assert_alike(results(torchcask.load(path, jit=False), calls), expected, path)
        else:
            program = torchcask.load_exported(path, allow=programs.NAMESPACES)
            assert_alike(results(program.module(), calls), expected, path)
        if (theirs := path.with_suffix(".pt2")).exists():
            torchcask.convert(theirs, file := io.BytesIO(), trust=True)
            own = results(load(path.with_suffix(".own")), calls)
            assert_alike(results(load(io.BytesIO(file.getvalue())), calls), own, theirs)
            converted += 1
    assert converted > 40
    print(f"torch {torch.__version__} read all of {folder.name}'s, and converted {converted} .pt2s")


def main(step, root):
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", torchcask.CaskWarning)
    logging.disable()
    own = Path(root, torch.__version__)
    if step == "write":
        return write(own)
    others = [folder for folder in sorted(own.parent.iterdir()) if folder != own]
    assert others
    for folder in others:
        read(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
