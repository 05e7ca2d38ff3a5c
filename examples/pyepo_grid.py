"""Predict, then optimise, on PyEPO's grid.

A linear model predicts the costs of 40 arcs from five features, though the true costs are not linear in them.
Training for the decision gives cheaper paths than training for the costs. If pyepo is installed, its own
losses train the same model on the same data.
"""

import argparse
from functools import partial
from importlib.util import find_spec

import torch

from newton_algorithms import FenchelYoungLoss, SPOPlusLoss, regret, shortest_path
from newton_losses.benchmarks.paths.pyepo_grid import features_and_costs, fit_linear, one_way_grid

SAMPLES = 1000

grid = one_way_grid(5)
solver = partial(shortest_path, graph=grid)


def regrets(seed: int, with_pyepo: bool) -> dict[str, float]:
    features, costs = features_and_costs(2 * SAMPLES, len(grid.edges), seed)
    (features, new_features), (costs, new_costs) = features.split(SAMPLES), costs.split(SAMPLES)
    paths = solver(costs)
    losses = {
        "least squares": (torch.nn.MSELoss(), [costs]),
        "SPO+": (SPOPlusLoss(solver), [costs]),
        "Fenchel-Young": (FenchelYoungLoss(solver), [paths]),  # it never sees a cost
    }
    if with_pyepo:
        from pyepo.func import SPOPlus, perturbedFenchelYoung

        from newton_losses.benchmarks.paths.pyepo_peer import CompiledGridModel

        peer, optima = CompiledGridModel(grid), (costs * paths).sum(1, keepdim=True)
        losses["PyEPO's SPO+"] = SPOPlus(peer), [costs, paths, optima]
        losses["PyEPO's Fenchel-Young"] = perturbedFenchelYoung(peer), [paths]
    models = {name: fit_linear(loss, features, labels, seed) for name, (loss, labels) in losses.items()}
    return {
        name: regret(solver, model(new_features), new_costs, relative=True).item()
        for name, model in models.items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--without-pyepo", action="store_true")
    arguments = parser.parse_args()
    with_pyepo = not arguments.without_pyepo and find_spec("pyepo") is not None
    runs = [regrets(seed, with_pyepo) for seed in range(arguments.seeds)]
    for name in runs[0]:
        print(f"{name:22} regret {sum(run[name] for run in runs) / len(runs):.2%}")
