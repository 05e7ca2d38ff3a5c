"""newton-losses demo"""

from dataclasses import replace
from pathlib import Path

from ..task import Training
from . import options
from .inverse import inverse


def demo(steps: options.Steps = 1200, seed: options.Seed = 0, out: options.Out = Path("runs/demo")) -> None:
    """Show a sorting loss that fails alone, and a differential equation on which curvature pays."""
    from ..comparison import compare_rows, console
    from ..digits.sort_task import SortTask

    published, stable = (SortTask(distribution="logistic", n=10, loss=loss) for loss in ("naive", "stable"))
    training = Training(steps, 3e-3, keep="last", seed=seed)
    rows = {
        "published loss": (published, training),
        "published + Fisher": (published, replace(training, curvature="fisher")),
        "published + Hessian": (published, replace(training, curvature="hessian")),
        "our stable loss": (stable, training),
    }
    console.print("1. Gradient spikes wreck the published sorting loss. The wrapper removes them.")
    compare_rows("Ranking ten handwritten numbers through a logistic sorting network", rows, out / "sort")
    console.print("\n2. A differential equation's residual is ill-conditioned. The Hessian corrects that.")
    inverse(steps=steps, seed=seed, out=out / "inverse")
