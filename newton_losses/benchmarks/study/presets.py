"""The studies that ship with the package, and grids of the user's own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..digits.classify_task import ClassifyTask
from ..digits.sort_task import SortTask
from ..paths.path_task import PathTask
from ..task import Training
from .grid import RECOMMENDED, Arm, Cell, Study

PAPER_DAMPINGS = (0.001, 0.01, 0.1, 1.0, 10.0, 100.0, 1000.0)
CLIPPING_NORMS = (0.01, 0.1, 1.0, 10.0)

RELAXATIONS = {
    "NeuralSort": {"method": "neural_sort"},
    "SoftSort": {"method": "soft_sort"},
    "logistic": {"method": "odd_even", "distribution": "logistic"},
    "Cauchy": {"method": "odd_even", "distribution": "cauchy"},
}
# The loss, temperature and curvature, chosen on validation seeds with the small model.
_RECOMMENDED = {
    "NeuralSort": ("robust", 0.1, "fisher"),
    "SoftSort": ("robust", 0.05, "fisher"),
    "logistic": ("robust", 0.02, "sample_fisher"),
    "Cauchy": ("stable", None, "sample_fisher"),
}
PATH_METHODS: dict[str, dict[str, Any]] = {
    **{
        f"{loop.title()} {loss.upper()}": {"method": "bellman_ford", "loop": loop, "loss": loss}
        for loop in ("for", "while")
        for loss in ("l1", "l2")
    },
    **{
        f"{label} {samples}": {"method": method, "samples": samples}
        for label, method in [
            ("smoothed loss", "smoothed_loss"),
            ("smoothed algorithm", "smoothed_algorithm"),
            ("Fenchel-Young", "fenchel_young"),
        ]
        for samples in (3, 10, 30)
    },
}


class Preset(NamedTuple):
    """For each kind of task, its options and how it is trained."""

    ranking: tuple[dict[str, Any], Training]
    paths: tuple[dict[str, Any], Training]
    seeds: int
    tune_paths: bool


PRESETS = {
    "small": Preset(
        ({"model": "small", "batch": 50}, Training(1500, 3e-3, evaluations=15)),
        ({"model": "small"}, Training(300, 1e-2, decay_at=(0.6, 0.8), evaluations=5)),
        seeds=5,
        tune_paths=False,
    ),
    "paper": Preset(
        ({"model": "cnn", "batch": 100}, Training(100_000, 1e-3, evaluations=100)),
        # 50 epochs of 10,000 maps, 70 at a time.
        ({"model": "resnet"}, Training(7143, 1e-3, decay_at=(0.6, 0.8), evaluations=50)),
        seeds=10,
        tune_paths=True,
    ),
}
_CONTROL = Training(1500, 3e-3)

_PLAIN = Arm("plain")
_PAPER = {"Fisher": {"curvature": "fisher"}, "Hessian": {"curvature": "hessian", "indefinite": "keep"}}
_OURS = {"Fisher": "fisher", "Hessian": "hessian", "sample Fisher": "sample_fisher"}


def _paper_arm(name: str, base: Arm) -> Arm:
    return Arm(f"paper {name}", base.task, _PAPER[name], "damping", PAPER_DAMPINGS, base.label)


def _our_arm(name: str, base: Arm) -> Arm:
    return Arm(f"{base.label} + {name}", base.task, {"curvature": _OURS[name]}, against=base.label)


def _ranking_arms(relaxation: str) -> list[Arm]:
    loss, temperature, curvature = _RECOMMENDED[relaxation]
    naive, stable = Arm("naive", {"loss": "naive"}), Arm("stable", against="naive")
    return [
        naive,
        Arm("naive + clipping", naive.task, {}, "clip", CLIPPING_NORMS, "naive"),
        *(_paper_arm(name, naive) for name in _PAPER),
        stable,
        *(_our_arm(name, stable) for name in _OURS),
        Arm("stable, recommended temperature", {"temperature": temperature}, against="stable"),
        Arm(
            RECOMMENDED,
            {"loss": loss, "temperature": temperature},
            {"curvature": curvature},
            against="stable",
        ),
    ]


def _path_arms(method: dict[str, Any], tuned: bool) -> list[Arm]:
    names = ["Fisher"] if method["method"] == "bellman_ford" else ["Fisher", "Hessian"]  # as published
    paper = [_paper_arm(name, _PLAIN) for name in names if tuned]
    return [_PLAIN, *paper, *(_our_arm(name, _PLAIN) for name in names)]


def preset_study(name: str, digits: str | None, maps: str | None) -> Study:
    preset = PRESETS[name]
    options, training = preset.ranking
    cells = [
        Cell(
            f"ranking-{n}",
            label,
            SortTask,
            {**options, **how, "data": digits, "n": n},
            training,
            _ranking_arms(label),
        )
        for n in (5, 10)
        for label, how in RELAXATIONS.items()
    ]
    options, training = preset.paths
    cells += [
        Cell(
            "paths",
            label,
            PathTask,
            {**options, **how, "data": maps},
            training,
            _path_arms(how, preset.tune_paths),
        )
        for label, how in PATH_METHODS.items()
    ]
    arms = [_PLAIN, *(_our_arm(name, _PLAIN) for name in _OURS)]
    cells.append(Cell("control", "classification", ClassifyTask, {"data": digits}, _CONTROL, arms))
    return Study(cells, range(preset.seeds))


def grid_arms(curvatures: Sequence[str], dampings: Sequence[float | str]) -> list[Arm]:
    """The plain loss, and against it each curvature at each damping."""
    grid = [Training(1, 1.0, name, damping) for name in curvatures if name != "none" for damping in dampings]
    arms = (Arm(t.label, {}, {"curvature": t.curvature, "damping": t.damping}, against="plain") for t in grid)
    return [_PLAIN, *arms]


def adjusted(
    study: Study, *, methods: Sequence[str], arms: Sequence[Arm] | None, steps: int | None, device: str
) -> Study:
    """The cells with these labels (or all), trained with other arms, for other lengths or elsewhere."""
    labels = {cell.label.lower(): cell.label for cell in study.cells}
    if unknown := [method for method in methods if method.lower() not in labels]:
        raise ValueError(f"no method is called {unknown[0]!r}; choose from {', '.join(labels.values())}")
    wanted = {method.lower() for method in methods} or labels
    cells = [
        replace(
            cell,
            arms=arms or cell.arms,
            training=replace(cell.training, steps=steps or cell.training.steps, device=device),
        )
        for cell in study.cells
        if cell.label.lower() in wanted
    ]
    return replace(study, cells=cells)
