"""The checkpoint plugin, with a real Trainer."""

import importlib

import pytest
import torch
from torch import nn

import torchcask
from tests.support.states import exactly

pytestmark = [pytest.mark.tools, pytest.mark.filterwarnings("ignore::UserWarning:.*lightning")]


def fit(package, folder, epochs, plugin, seed=0, resume=None):
    lightning = importlib.import_module(package)

    class Regression(lightning.LightningModule):
        def __init__(self, width, rate):
            super().__init__()
            self.save_hyperparameters()
            self.net = nn.Sequential(
                nn.Linear(3, width), nn.BatchNorm1d(width), nn.Linear(width, 1)
            )

        def training_step(self, x, _):
            loss = (self.net(x) - x.sum(1, keepdim=True)).square().mean()
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), self.hparams.rate)
            return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])]

    torch.manual_seed(seed)
    model = Regression(width=8, rate=0.01)
    data = torch.randn(12, 3, generator=torch.Generator().manual_seed(0))
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        plugins=[plugin] if plugin else [],
        callbacks=[
            lightning.callbacks.ModelCheckpoint(folder, save_last=True),
            lightning.callbacks.EarlyStopping("loss", patience=9),
            lightning.callbacks.Timer(),
        ],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, torch.utils.data.DataLoader(data, batch_size=4), ckpt_path=resume)
    scheduler = trainer.lr_scheduler_configs[0].scheduler
    parts = (model, trainer.optimizers[0], scheduler)
    return exactly([trainer.global_step, *(part.state_dict() for part in parts)])


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.parametrize("first", ["ours", "lightning's own"])
def test_a_run_resumes_bit_for_bit(package, first, tmp_path):
    plugin = torchcask.lightning.CheckpointIO()
    unbroken = fit(package, tmp_path / "unbroken", 4, None)
    fit(package, tmp_path / "run", 2, None if first == "lightning's own" else plugin)
    resumed = fit(package, tmp_path / "run", 4, plugin, seed=1, resume=tmp_path / "run/last.ckpt")
    assert resumed == unbroken
    files = sorted((tmp_path / "run").iterdir())
    assert [file.name for file in files if "epoch=3" in file.name or "epoch=2" in file.name] == [
        "epoch=3-step=12.ckpt"
    ]
    saved = torchcask.load_state(tmp_path / "run/epoch=3-step=12.ckpt")
    assert saved["hyper_parameters"] == {"width": 8, "rate": 0.01}
    torchcask.convert(tmp_path / "run/epoch=3-step=12.ckpt", tmp_path / "back.ckpt")
    assert (
        fit(package, tmp_path / "back", 4, None, seed=1, resume=tmp_path / "back.ckpt") == unbroken
    )


def test_hydras_settings_become_plain_and_any_other_class_is_refused(tmp_path):
    from omegaconf import DictConfig

    plugin = torchcask.lightning.CheckpointIO()
    checkpoint = {"hyper_parameters": DictConfig({"a": [1]}), "hparams_type": DictConfig}
    with pytest.warns(torchcask.CaskWarning, match="is stored as"):
        plugin.save_checkpoint(checkpoint, tmp_path / "a.ckpt")
    assert plugin.load_checkpoint(tmp_path / "a.ckpt")["hyper_parameters"] == {"a": [1]}
    with pytest.raises(torchcask.UnsupportedError, match="callbacks"):
        plugin.save_checkpoint({"callbacks": DictConfig({})}, tmp_path / "a.ckpt")
    torch.save(checkpoint, tmp_path / "theirs.ckpt")
    with pytest.raises(torchcask.ForbiddenError, match="torchcask convert"):
        plugin.load_checkpoint(tmp_path / "theirs.ckpt")


def test_fabric(tmp_path):
    from lightning.fabric import Fabric

    fabric = Fabric(accelerator="cpu", plugins=[torchcask.lightning.CheckpointIO()])
    model = nn.Linear(2, 2)
    fabric.save(tmp_path / "a/b.ckpt", {"model": model, "step": 3})
    fabric.load(tmp_path / "a/b.ckpt", state := {"model": nn.Linear(2, 2), "step": 0})
    assert state["step"] == 3 and torch.equal(state["model"].weight, model.weight)
