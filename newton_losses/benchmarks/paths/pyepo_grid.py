"""The shortest-path benchmark of Elmachtoub and Grigas (2022), in the form that PyEPO made standard."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from newton_algorithms import Graph

FEATURES, BATCH, EPOCHS, LEARNING_RATE = 5, 32, 10, 0.01


def one_way_grid(side: int) -> Graph:
    """Arcs lead right and down, in PyEPO's order."""
    edges = []
    for row in range(0, side * side, side):
        edges += [(v, v + 1) for v in range(row, row + side - 1)]
        edges += [(v, v + side) for v in range(row, row + side) if v + side < side * side]
    return Graph(edges, 0, side * side - 1, directed=True)


def features_and_costs(count: int, arcs: int, seed: int, degree: int = 6) -> tuple[Tensor, Tensor]:
    """Costs are a polynomial of normal features, times noise that is uniform on [0.5, 1.5]."""
    generator = torch.Generator().manual_seed(seed)
    mixing = torch.randint(2, (FEATURES, arcs), generator=generator).float()
    features = torch.randn(count, FEATURES, generator=generator)
    costs = ((features @ mixing / math.sqrt(FEATURES) + 3) ** degree + 1) / 3.5**degree
    return features, costs * (0.5 + torch.rand(count, arcs, generator=generator))


def fit_linear(
    loss: Callable[..., Tensor], features: Tensor, labels: Sequence[Tensor], seed: int, epochs: int = EPOCHS
) -> nn.Module:
    """Train a linear model on `loss(predicted_costs, *labels)`. The first label is shaped like costs."""
    torch.manual_seed(seed)
    model = nn.Linear(FEATURES, labels[0].shape[1], device=features.device)
    order = torch.Generator().manual_seed(seed)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
    for _ in range(epochs):
        shuffled = torch.randperm(len(features), generator=order)
        for x, *own in zip(*(data[shuffled].split(BATCH) for data in (features, *labels)), strict=True):
            optimizer.zero_grad()
            loss(model(x), *own).backward()
            optimizer.step()
    return model
