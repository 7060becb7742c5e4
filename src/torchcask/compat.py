"""Every difference between the torch versions that we support, and nothing else."""

import contextlib
import threading
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from torch.utils._pytree import TreeSpec

TORCH_VERSION = str(torch.__version__)
_HAS_NAMED_TENSORS = hasattr(torch.Tensor, "has_names")  # Later versions have none.


def children_of(spec: "TreeSpec") -> list["TreeSpec"]:
    return list(spec.children() if hasattr(spec, "children") else spec.children_specs)


def symbol_hints(shape_env: Any) -> dict[Any, Any]:
    """The sizes that a program was traced with, by symbol."""
    newer = hasattr(shape_env, "backed_var_to_val")
    return shape_env.backed_var_to_val if newer else shape_env.var_to_val  # type: ignore[no-any-return]


def size_like(shape_env: Any) -> set[Any]:
    """The symbols from data that are known to be sizes. Later versions do not keep them apart."""
    return getattr(shape_env, "size_like", set())


def skip_unbacked_names(shape_env: Any, counter: str, count: int) -> None:
    """Makes a ShapeEnv number its next symbols from `count` on."""
    if isinstance(getattr(shape_env, counter), int):
        setattr(shape_env, counter, count)
    else:
        import itertools

        setattr(shape_env, counter, itertools.count(count))


def source_name(source: Any) -> str:
    """The text by which guards refer to one of dynamo's sources."""
    return str(source.name() if callable(source.name) else source.name)


def guards_may_be_a_node() -> bool:
    """Not for callers whose passes, as torch knows, cannot take a module in the graph."""
    import traceback

    from torch.export import _unlift

    if hasattr(_unlift, "_ok_to_generate_guards_fn"):
        return bool(_unlift._ok_to_generate_guards_fn())
    return not any("executorch" in f.f_code.co_filename for f, _ in traceback.walk_stack(None))


def has_dimension_names(tensor: Any) -> bool:
    return _HAS_NAMED_TENSORS and bool(tensor.has_names())


def export_session() -> Any:
    """A context without which later versions do not look at `export_flags`."""
    return getattr(torch.compiler, "_session_flags", contextlib.nullcontext)()


def export_flags(is_set: bool) -> dict[str, object]:
    """The attributes of `torch.compiler` that give `is_compiling` and `is_exporting` this value."""
    compiler: Any = torch.compiler
    if not hasattr(compiler, "_session_flags"):
        return {"_is_compiling_flag": is_set, "_is_exporting_flag": is_set}
    keys = (compiler._IS_COMPILING, compiler._IS_EXPORTING)
    thread = threading.get_ident()

    def is_key_set(key: str) -> bool:
        is_ours = key in keys and threading.get_ident() == thread
        return is_set if is_ours else torch._C._is_key_in_tls(key)

    return {"_IS_KEY_IN_TLS": is_key_set}


def is_torchscript(program: object) -> bool:
    """Whether it is a `ScriptModule` or a `ScriptFunction`. A later torch may have neither."""
    names = ((cls.__module__.partition(".")[0], cls.__name__) for cls in type(program).__mro__)
    return not {("torch", "ScriptModule"), ("torch", "ScriptFunction")}.isdisjoint(names)
