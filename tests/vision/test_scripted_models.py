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
from tests.support.small import export, loaded, script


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
    "center_crop": lambda: torchvision.transforms.CenterCrop(32),
}
DETECTORS = {
    "faster_rcnn": with_backbone("fasterrcnn_mobilenet_v3_large_fpn", **SMALL),
    "ssdlite": with_backbone("ssdlite320_mobilenet_v3_large"),
}


@pytest.mark.filterwarnings("ignore:.*always returns:UserWarning")
@pytest.mark.parametrize("name", MODELS | DETECTORS)
@torch.no_grad()
def test_a_scripted_model_converts_and_gives_the_same_results(name, tmp_path):
    jit_save(script((MODELS | DETECTORS)[name]().eval()), tmp_path / "m.pt")
    torchcask.convert(tmp_path / "m.pt", tmp_path / "m.cask")
    ours, theirs = torchcask.load(tmp_path / "m.cask"), jit_load(tmp_path / "m.pt")
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    x = torch.rand(2, 3, 96, 96)
    got, want = (tree_leaves(m(list(x) if name in DETECTORS else x)) for m in (ours, theirs))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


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
