"""A Newton loss around scipy's linear_sum_assignment.

Workers and jobs have features, and a hidden bilinear form prices each pairing. We see only the best
assignments, and learn the form through the solver: with the plain loss, and with each curvature.
"""

import argparse

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from newton_algorithms import FenchelYoungLoss, numpy_solver
from newton_losses import NewtonLoss

PAIRS, FEATURES, BATCH = 6, 8, 32

assign = numpy_solver(linear_sum_assignment, dims=2)


def price(form: Tensor, workers: Tensor, jobs: Tensor) -> Tensor:
    return workers @ form @ jobs.mT


def train(curvature: str | None, steps: int) -> float:
    """The share of new problems whose whole assignment comes out right."""
    torch.manual_seed(0)
    hidden, form = torch.randn(FEATURES, FEATURES), torch.zeros(FEATURES, FEATURES, requires_grad=True)
    test = torch.randn(2, 1000, PAIRS, FEATURES)
    loss = FenchelYoungLoss(assign, sigma=0.1, samples=5)
    criterion = loss if curvature is None else NewtonLoss(loss, curvature)
    optimizer = torch.optim.Adam([form], 0.02)
    for _ in range(steps):
        problems = torch.randn(2, BATCH, PAIRS, FEATURES)
        optimizer.zero_grad()
        criterion(price(form, *problems), assign(price(hidden, *problems))).backward()
        optimizer.step()
    right = assign(price(form, *test)) == assign(price(hidden, *test))
    return right.flatten(1).all(1).float().mean().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    steps = parser.parse_args().steps
    for curvature in (None, "fisher", "hessian"):
        print(f"{curvature or 'plain':8} {train(curvature, steps):.1%} of assignments wholly right")
