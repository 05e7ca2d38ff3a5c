"""The studies that ship with the package."""

from dataclasses import replace

from ..digits.sort_task import SortTask
from ..task import Training
from .grid import Arm, Cell

PAPER_DAMPINGS = (0.001, 0.01, 0.1, 1.0, 10.0, 100.0, 1000.0)
CLIPPING_NORMS = (0.01, 0.1, 1.0, 10.0)

RELAXATIONS = {
    "NeuralSort": {"method": "neural_sort"},
    "SoftSort": {"method": "soft_sort"},
    "logistic": {"method": "odd_even", "distribution": "logistic"},
    "Cauchy": {"method": "odd_even", "distribution": "cauchy"},
}

_NAIVE = Arm("naive", {"loss": "naive"})
_TUNED = replace(_NAIVE, tuned="damping", candidates=PAPER_DAMPINGS, against="naive")
RANKING_ARMS = (
    _NAIVE,
    replace(_TUNED, label="naive + clipping", tuned="clip", candidates=CLIPPING_NORMS),
    replace(_TUNED, label="paper Fisher", training={"curvature": "fisher"}),
    replace(_TUNED, label="paper Hessian", training={"curvature": "hessian", "indefinite": "keep"}),
)


def ranking_cells(data: str | None, training: Training, model: str, batch: int) -> list[Cell]:
    shared = {"data": data, "model": model, "batch": batch}
    return [
        Cell(f"ranking-{n}", label, SortTask, {**shared, **relaxation, "n": n}, training, RANKING_ARMS)
        for n in (5, 10)
        for label, relaxation in RELAXATIONS.items()
    ]
