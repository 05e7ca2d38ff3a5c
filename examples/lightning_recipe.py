"""A Newton loss in a LightningModule: checkpoints, precision and logging all work as usual."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from newton_algorithms import RankingLoss
from newton_losses import NewtonLoss


class Ranker(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.scorer = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1), nn.Flatten())
        self.criterion = self.make_criterion()

    def make_criterion(self, process_group=None) -> NewtonLoss:
        return NewtonLoss(RankingLoss("neural_sort"), "hessian", process_group=process_group)

    def setup(self, stage: str) -> None:
        # The process group exists only once the trainer has started.
        if self.trainer.world_size > 1:
            state = self.criterion.state_dict()
            self.criterion = self.make_criterion(torch.distributed.group.WORLD)
            self.criterion.load_state_dict(state)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        features, labels = batch
        loss = self.criterion(self.scorer(features), labels)
        self.log("loss", loss)
        return loss

    def on_after_backward(self) -> None:
        if self.criterion.last_step is not None:
            self.log_dict(self.criterion.last_step.as_dict())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.01)


def make_loader() -> DataLoader:
    features = torch.randn(640, 5, 4, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(features, features[..., 0] - features[..., 1].abs()), batch_size=32)


if __name__ == "__main__":
    trainer = lightning.Trainer(
        max_epochs=5, precision="bf16-mixed", logger=False, enable_checkpointing=False
    )
    trainer.fit(Ranker(), make_loader())
    print({name: round(value.item(), 4) for name, value in trainer.callback_metrics.items()})
