"""Wrap a loss built on diffsort itself, and compare training with and without the Newton step."""

import torch
from diffsort import DiffSortNet
from torch import nn

from newton_losses import NewtonLoss

N = 5
sorter = DiffSortNet("odd_even", N, steepness=10, distribution="logistic")


def ranking_loss(scores: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    _, soft = sorter(scores)  # diffsort's matrix is [item, rank]
    truth = nn.functional.one_hot(values.argsort().argsort(), N).float()
    return nn.functional.binary_cross_entropy(soft.masked_fill(soft > 1, 1), truth)  # rounding can exceed 1


def make_lists(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    features = torch.randn(count, N, 4)
    return features, features[..., 0] + features[..., 1] * features[..., 2]


def train(criterion, steps: int = 400) -> float:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 1), nn.Flatten())
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(steps):
        features, values = make_lists(32)
        optimizer.zero_grad()
        criterion(model(features), values).backward()
        optimizer.step()
    features, values = make_lists(2000)
    return (model(features).argsort() == values.argsort()).all(1).float().mean().item()


if __name__ == "__main__":
    print(f"plain    {train(ranking_loss):.1%} of lists in the right order")
    for curvature in ("fisher", "hessian"):
        print(f"{curvature:8} {train(NewtonLoss(ranking_loss, curvature)):.1%}")
