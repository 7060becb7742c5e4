"""Scripted public models through `convert` and a load, against torch's own loader."""

import pytest
import timm
import torch
import torchvision
from torch.jit._serialization import load as jit_load
from torch.jit._serialization import save as jit_save
from torch.utils._pytree import tree_leaves

import torchcask
from tests.support.processes import command
from tests.support.small import differences_between, export, loaded, saved, script


def classifier(name, **settings):
    return lambda: torchvision.models.get_model(name, num_classes=7, **settings)


def with_backbone(name, **settings):
    return classifier(name, weights_backbone=None, **settings)


SMALL = {"min_size": 96, "max_size": 96}
MODELS = {
    "resnet18": classifier("resnet18"),
    "mobilenet_v3": classifier("mobilenet_v3_small"),
    "googlenet": classifier("googlenet", init_weights=True),
    "efficientnet": classifier("efficientnet_b0"),
    "swin": classifier("swin_t"),
    "ghostnet": lambda: timm.create_model("ghostnet_050", num_classes=7),
    "regnet": lambda: timm.create_model("regnety_002", num_classes=7),
    "lraspp": with_backbone("lraspp_mobilenet_v3_large"),
}
DETECTORS = {
    "faster_rcnn": with_backbone("fasterrcnn_mobilenet_v3_large_fpn", **SMALL),
    "ssdlite": with_backbone("ssdlite320_mobilenet_v3_large"),
}


def quantized_mobilenet():
    model = torchvision.models.get_model("quantized_mobilenet_v2", num_classes=7).eval()
    model.fuse_model()
    model.qconfig = torch.ao.quantization.get_default_qconfig("x86")
    torch.ao.quantization.prepare(model, inplace=True)(torch.rand(2, 3, 64, 64))
    return torch.ao.quantization.convert(model)


OTHERS = {
    "center_crop": lambda: torchvision.transforms.CenterCrop(32),
    "quantized": quantized_mobilenet,
}


@pytest.mark.filterwarnings("ignore:.*always returns:UserWarning")
@pytest.mark.parametrize("name", MODELS | DETECTORS | OTHERS)
@torch.no_grad()
def test_a_scripted_model_converts_and_gives_the_same_results(name, tmp_path):
    jit_save(script((MODELS | DETECTORS | OTHERS)[name]().eval()), tmp_path / "m.pt")
    torchcask.convert(tmp_path / "m.pt", tmp_path / "m.cask")
    theirs = jit_load(tmp_path / "m.pt")
    x = torch.rand(2, 3, 96, 96)
    inputs = list(x) if name in DETECTORS else x
    want = tree_leaves(theirs(inputs))
    for jit in (True, False):
        ours = torchcask.load(tmp_path / "m.cask", jit=jit)
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
        # This comes before the call, in which a detector sets an attribute.
        assert not differences_between((tmp_path / "m.cask").read_bytes(), saved(ours))
        torch.testing.assert_close(tree_leaves(ours(inputs)), want, rtol=0, atol=0)
    if name in MODELS:
        exported = torch.export.export(ours, (x,)).module()
        torch.testing.assert_close(tree_leaves(exported(x)), want)


class Suppress(torch.nn.Module):
    def forward(self, boxes, scores):
        return torch.ops.torchvision.nms(boxes, scores, 0.5)


def test_torchvisions_operators_need_its_import_and_no_allow(tmp_path):
    inputs = torch.tensor([[0.0, 0, 2, 2], [0, 0, 2, 2.1], [5, 5, 6, 6]]), torch.rand(3)
    for program in (script(Suppress()), export(Suppress.forward, *inputs)):
        assert torch.equal(loaded(program)(*inputs), Suppress()(*inputs))
    jit_save(script(Suppress()), tmp_path / "m.pt")
    line = "convert", tmp_path / "m.pt", tmp_path / "m.cask"
    assert "--import torchvision" in command(*line, barred=()).stderr
    assert command(*line, "--import", "torchvision", barred=()).returncode == 0
