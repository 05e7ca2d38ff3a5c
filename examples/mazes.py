"""Learn to cross mazes, each with its own goal, from demonstrated routes.

A small network prices each cell from a picture of the maze. Nothing tells it that walls are closed, or that a
move costs the same everywhere.

The file holds, for `train`, `validation` and `test`: `*_free` (mazes, height, width), True where a cell can
be entered, and `*_goal` (mazes, 2). The MP mazes as prepared for Neural A* (Yonetani et al., 2021) have that
content. Without a file, mazes are generated.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from newton_algorithms import Grid, RouteLoss, shortest_path

SIDE, BATCH = 32, 16


def generate(count: int) -> tuple[Tensor, Tensor]:
    """Walls across the whole maze, each with a few doors, and a goal in the open."""
    across, down = torch.rand(count, SIDE, 1) < 0.15, torch.rand(count, 1, SIDE) < 0.15
    free = ~(across | down) | (torch.rand(count, SIDE, SIDE) < 0.1)
    return free, random_cells(free, 1)[:, 0]


def random_cells(allowed: Tensor, count: int) -> Tensor:
    """(mazes, count, 2)."""
    cells = allowed.flatten(1).float().multinomial(count, replacement=True)
    return torch.stack(torch.unravel_index(cells, allowed.shape[1:]), -1)


def demonstrate(free: Tensor, goals: Tensor, count: int) -> TensorDataset:
    """Each maze with `count` starts from which its goal can be reached, and their shortest routes."""
    rooms = [ndimage.label(maze, np.ones((3, 3)))[0] for maze in free.numpy()]
    connected = np.stack(
        [room == room[tuple(goal)] for room, goal in zip(rooms, goals.tolist(), strict=True)]
    )
    mazes, starts, goals = free[:, None], random_cells(torch.from_numpy(connected), count), goals[:, None]
    routes = shortest_path(torch.where(mazes, 1.0, torch.inf), Grid(source=goals, target=starts))
    return TensorDataset(mazes, goals, starts, routes.bool())


def share_optimal(model: nn.Module, data: TensorDataset) -> float:
    """The share of predicted paths that cross no wall and are as short as can be."""
    mazes, goals, starts, routes = data.tensors
    with torch.no_grad():
        paths = shortest_path(model(mazes.float()), Grid(source=goals, target=starts)).bool()
    is_optimal = ~(paths & ~mazes).any((-2, -1)) & (paths.sum((-2, -1)) == routes.sum((-2, -1)))
    return is_optimal.float().mean().item()


def main(file: Path | None, epochs: int) -> None:
    torch.manual_seed(0)
    if file is None:
        splits = {"train": generate(800), "validation": generate(100), "test": generate(100)}
    else:
        with np.load(file) as stored:
            splits = {
                name: (
                    torch.tensor(stored[f"{name}_free"]).bool(),
                    torch.tensor(stored[f"{name}_goal"]).long(),
                )
                for name in ("train", "validation", "test")
            }
    data = {name: demonstrate(*split, count=8) for name, split in splits.items()}

    model = nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1, padding_mode="replicate"), nn.ReLU(), nn.Conv2d(8, 1, 1), nn.Softplus()
    )
    criterion, optimizer = RouteLoss(temperature=0.01), torch.optim.Adam(model.parameters(), 0.01)
    print(f"Optimal on validation mazes, before: {share_optimal(model, data['validation']):.1%}")
    for epoch in range(1, epochs + 1):
        for mazes, goals, starts, routes in DataLoader(data["train"], BATCH, shuffle=True):
            optimizer.zero_grad()
            # The routes of one maze share its costs, and by leaving from its goal they share one search.
            criterion(model(mazes.float()), routes, Grid(source=goals, target=starts)).backward()
            optimizer.step()
        print(f"Optimal on validation mazes, epoch {epoch}: {share_optimal(model, data['validation']):.1%}")
    print(f"Optimal on test mazes: {share_optimal(model, data['test']):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="a .npz file of mazes")
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()
    main(arguments.file, arguments.epochs)
