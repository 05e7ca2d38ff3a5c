"""Deep matrix factorisation beyond the edge of stability, and how a Newton loss moves that edge.

Needs matplotlib: pip install "newton-losses[plot]".
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from newton_losses import NewtonLoss
from newton_losses.diagnostics import balancing_gap, deep_linear_spectrum, sharpness, two_step_orbit

SIGMA = torch.tensor([10, 9.5, 9, 0, 0], dtype=torch.float64)
DEPTH = 3
EDGES = 2 / deep_linear_spectrum(SIGMA[:3], DEPTH).diagonal()

Loss = Callable[[Tensor], Tensor]


def product(layers: Tensor) -> Tensor:
    return layers[2] @ layers[1] @ layers[0]


def squared_error(y: Tensor, target: Tensor, weights: Tensor | float = 1.0) -> Tensor:
    return (weights * (y - target) ** 2).sum() / 2


def step(layers: Tensor, loss: Loss, lr: Tensor | float) -> Tensor:
    layers = layers.detach().requires_grad_()
    return layers.detach() - lr * torch.autograd.grad(loss(product(layers)), layers)[0]


def descend(scales: list[float], lrs: Tensor, steps: int) -> Tensor:
    """Every iterate from layers scale·I, for all learning rates at once: (steps, layer, lr, 5, 5)."""
    layers = SIGMA.new_tensor(scales).view(-1, 1, 1, 1) * torch.eye(5).repeat(len(lrs), 1, 1)
    loss = partial(squared_error, target=SIGMA.diag())
    return torch.stack([layers := step(layers, loss, lrs.view(-1, 1, 1)) for _ in range(steps)])


def draw_bifurcation(axes: Axes, steps: int) -> None:
    lrs = torch.linspace(0.029, 0.0415, 100, dtype=torch.float64)
    tail = descend([0.01] * DEPTH, lrs, steps)[-16:, 0].diagonal(dim1=-2, dim2=-1)
    for mode, sigma in enumerate(SIGMA[:3].tolist()):
        dots = tail[..., mode]
        axes.scatter(lrs.expand_as(dots), dots, s=7, color=f"C{mode}", label=f"descent, σ = {sigma:g}")
        orbits = torch.tensor([two_step_orbit(sigma, DEPTH, lr) for lr in lrs.tolist()])
        attracts = orbits[:, 2] > 0
        lines = axes.plot(lrs[attracts], orbits[attracts, :2], color="black", linewidth=0.7)
        axes.axvline(EDGES[mode].item(), color=f"C{mode}", linestyle=":", linewidth=1)
    lines[0].set_label("predicted orbit")
    axes.set(xlabel="learning rate (dotted: each mode's edge)", ylabel="a layer's singular values")
    axes.legend(loc="lower left")


def draw_gap(axes: Axes, steps: int) -> None:
    lrs = torch.tensor([0.025, 0.030, 0.0315, 0.034], dtype=torch.float64)
    top_mode = descend([0.3, 0.3, 0.0], lrs, steps)[..., :1, :1]
    gaps = balancing_gap(top_mode.unbind(1)).clamp_min(1e-15)
    axes.semilogy(gaps, label=[f"lr = {lr / EDGES[0]:.2f} × edge" for lr in lrs])
    axes.set(xlabel="step", ylabel="balancing gap of the top mode")
    axes.legend(loc="center right")


def steps_to_return(minimum: Tensor, loss: Loss, lr: float, limit: int) -> str:
    noise = torch.randn(minimum.shape, generator=torch.Generator().manual_seed(0))
    layers = minimum.detach() + 1e-3 * noise
    for count in range(1, limit + 1):
        layers = step(layers, loss, lr)
        if (error := (product(layers) - product(minimum)).norm()) < 1e-8:
            return str(count)
        if error > 100:
            return "diverges"
    return f"over {limit}"


def compare_with_newton(steps: int) -> None:
    """Weigh the columns' errors from 1 to `stiffness`, and descend from beside the balanced minimum."""
    target = SIGMA[:3].diag()
    minimum = (target ** (1 / DEPTH)).repeat(DEPTH, 1, 1).requires_grad_()
    print("| stiffness | loss | sharpness S | steps at lr = 1.9/S | steps at lr = 2.1/S |")
    print("| --- " * 5 + "|")
    for stiffness in (1, 10, 100):
        weights = stiffness ** SIGMA.new_tensor([0, 0.5, 1])
        plain = partial(squared_error, target=target, weights=weights)
        newton = NewtonLoss(plain, "hessian", damping=1e-3, reduction="sum")
        # A Newton loss descends on the squared distance to its target z*, which it holds fixed.
        surrogate = partial(squared_error, target=newton.target(product(minimum)))
        for name, loss, met in [("plain", plain, plain), ("Newton", newton, surrogate)]:
            top = sharpness(lambda met=met: met(product(minimum)), [minimum]).item()
            counts = [steps_to_return(minimum, loss, factor / top, steps) for factor in (1.9, 2.1)]
            print(f"| {stiffness} | {name} | {top:.1f} | {counts[0]} | {counts[1]} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--out", type=Path, default=Path("runs/edge_of_stability.png"))
    options = parser.parse_args()
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    draw_bifurcation(left, options.steps)
    draw_gap(right, options.steps)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.out, dpi=110)
    compare_with_newton(options.steps)
    print(f"\nWrote {options.out}")


if __name__ == "__main__":
    main()
