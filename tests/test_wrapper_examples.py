import runpy
from pathlib import Path

import lightning
import pytest
import torch

from newton_losses import InjectFisher, NewtonLoss


def example(name):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))


def test_wrapping_diffsort():
    script = example("wrap_diffsort")
    assert script["train"](NewtonLoss(script["ranking_loss"], "hessian"), steps=80) > 0.3  # chance is 1/120


def test_wrapping_your_own_loss():
    script = example("own_loss")
    assert script["train"](NewtonLoss(script["stiff_loss"], "hessian")) < 0.005


def test_the_layer_survives_corrupt_records():
    train = example("inject_fisher")["train"]
    assert train(InjectFisher()) < 0.01 < 1 < train(torch.nn.Identity())


@pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::FutureWarning"
)  # Lightning's advice and torch's to it
def test_the_lightning_recipe_learns_and_resumes(tmp_path):
    script = example("lightning_recipe")

    def fit(epochs, checkpoint=None):
        torch.manual_seed(0)
        options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(max_epochs=epochs, accelerator="cpu", precision="bf16-mixed", **options)
        trainer.fit(script["Ranker"](), script["make_loader"](), ckpt_path=checkpoint)
        return trainer

    first = fit(1)
    first.save_checkpoint(tmp_path / "first.ckpt")
    resumed, whole = fit(3, tmp_path / "first.ckpt"), fit(3)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    assert whole.callback_metrics["loss"] < first.callback_metrics["loss"]
    assert whole.callback_metrics["angle"] < 1  # a list's items are exchangeable
