"""Operators from `torch.library`, and those that need a handler."""

import io
import types

import pytest
import torch
from torch._export.verifier import SpecViolationError

import torchcask
from tests.support.processes import python
from tests.support.small import both, export, mlp, reloaded, saved
from torchcask.operators.handlers import HANDLERS

X = torch.arange(4.0)


@torch.library.custom_op("test_custom::scale", mutates_args=())
def scale(x: torch.Tensor, gain: float) -> torch.Tensor:
    return x * gain


scale.register_fake(lambda x, gain: torch.empty_like(x))


def test_a_missing_operator_is_named_before_any_weight_is_read(path):
    ep = export(lambda self, x: scale(x * self.w, 2.0), X, w=torch.nn.Parameter(X))
    assert [module(X).tolist() for module in both(ep, allow="test_custom")] == [[0, 2, 8, 18]] * 2
    damaged = bytearray(saved(ep))
    damaged[64] ^= 1
    path.write_bytes(damaged)
    code = """
        import torchcask
        for load in torchcask.load, torchcask.load_exported:
            try:
                load(sys.argv[1])
            except torchcask.UnknownOperatorError as error:
                print(error)
    """
    assert python(code, path).count("node 'scale': it calls test_custom::scale, which is not") == 2


def test_torchs_own_late_operators_need_no_import(path):
    import torch.ao.quantization.fx._decomposed

    op = torch.ops.quantized_decomposed.quantize_per_tensor.default
    torchcask.save(export(lambda self, x: op(x, 0.5, 0, 0, 255, torch.uint8), X), path)
    code = "import torch, torchcask; print(torchcask.load(sys.argv[1])(torch.arange(4.0)).tolist())"
    assert python(code, path) == "[0, 2, 4, 6]"


class Kernel:
    def __init__(self, name):
        self.__name__ = name

    def __call__(self, x):
        return getattr(x, self.__name__)()


KERNELS = {"sin": Kernel("sin")}


def handler(**changes):
    members = {
        "namespace": "kernels",
        "op_type": Kernel,
        "to_name": lambda op: op.__name__,
        "from_name": KERNELS.__getitem__,
        "schema": lambda op: f"kernels::{op.__name__}(Tensor x) -> Tensor",
    }
    return types.SimpleNamespace(**members | changes)


@pytest.fixture(autouse=True)
def no_handlers():
    yield
    HANDLERS.clear()


def calling(op):
    ep = export(lambda self, x: x.neg(), X)
    next(node for node in ep.graph.nodes if node.name == "neg").target = op
    return ep


def test_a_handler_names_an_operator_of_any_type():
    ep = calling(KERNELS["sin"])
    with pytest.raises(torchcask.UnsupportedError, match=r"node 'neg'.*register_op_handler"):
        saved(ep)
    torchcask.register_op_handler(handler())
    data = saved(ep)
    back = torchcask.load_exported(io.BytesIO(data))
    back.validate()
    assert saved(back) == data
    assert torch.equal(torchcask.load(io.BytesIO(data))(X), X.sin())
    assert torch.equal(torch.fx.Interpreter(back.graph_module).run(X)[0], X.sin())
    assert torch.equal(back.module()(X), X.sin())
    with pytest.raises(torchcask.UnknownOperatorError, match="kernels::cos"):
        reloaded(calling(Kernel("cos")))
    HANDLERS.clear()
    with pytest.raises(torchcask.UnknownOperatorError, match="register a handler for 'kernels'"):
        torchcask.load(io.BytesIO(data))


def test_both_verifiers_refuse_other_types_and_wrong_arguments():
    torchcask.register_op_handler(
        handler(schema=lambda op: "kernels::f(Tensor x, int n) -> Tensor")
    )
    with pytest.raises(torchcask.InvalidError, match="no argument 'n'"):
        saved(calling(KERNELS["sin"]))
    back = reloaded(mlp())
    next(node for node in back.graph.nodes if node.name == "relu").target = lambda x: x
    with pytest.raises(SpecViolationError):
        back.validate()
    assert (
        torch._export.verifier.load_verifier("TRAINING")
        is torch._export.verifier.TrainingIRVerifier
    )


@pytest.mark.parametrize(
    "changes",
    [
        {"op_type": int},
        {"namespace": "other"},
        {"namespace": "aten", "op_type": int},
        {"namespace": "a", "op_type": object},
    ],
)
def test_a_clash_between_handlers_is_an_error(changes):
    torchcask.register_op_handler(handler())
    with pytest.raises(torchcask.UsageError):
        torchcask.register_op_handler(handler(**changes))
