"""Wrap your own loss. This one is ill-conditioned: it cares 10,000 times more about some errors."""

import torch
from torch import nn

from newton_losses import NewtonLoss

torch.manual_seed(0)
rotation = torch.linalg.qr(torch.randn(10, 10)).Q
truth = torch.randn(8, 10) / 3


def stiff_loss(y: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Any function of the output will do. It may return a loss per sample, or their mean."""
    return (((y - target) @ rotation).square() * torch.logspace(0, 4, 10)).sum(1).mean()


def train(criterion, steps: int = 1500) -> float:
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    for _ in range(steps):
        x = torch.randn(32, 8)
        optimizer.zero_grad()
        criterion(model(x), x @ truth).backward()
        optimizer.step()
        schedule.step()
    x = torch.randn(2000, 8)
    return nn.functional.mse_loss(model(x), x @ truth).item()


if __name__ == "__main__":
    criterion = NewtonLoss(stiff_loss, curvature="hessian")
    print(f"output error, plain:   {train(stiff_loss):.5f}")
    print(f"output error, hessian: {train(criterion):.5f}")
    print(criterion.last_step)
