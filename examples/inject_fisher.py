"""Add InjectFisher to the model when the loss is out of reach. Here one record in 3,000 is corrupt."""

import torch
from torch import nn

from newton_losses import InjectFisher


def train(last_layer: nn.Module, steps: int = 600) -> float:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2), last_layer)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(steps):
        x = torch.randn(32, 2)
        target = torch.where(torch.rand(32, 1) < 1 / 3000, 1e9, x.sin())
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), target).backward()
        optimizer.step()
    x = torch.randn(2000, 2)
    return nn.functional.mse_loss(model(x), x.sin()).item()


if __name__ == "__main__":
    print(f"error, plain:        {train(nn.Identity()):.4f}")
    print(f"error, InjectFisher: {train(InjectFisher()):.4f}")
