"""The studies that ship with the package, and grids of the user's own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..digits.classify_task import ClassifyTask
from ..digits.sort_task import SortTask
from ..inverse.inverse_task import InverseTask
from ..paths.path_task import PathTask
from ..task import Training
from .grid import Arm, Cell, Study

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
INVERSE_PROBLEMS: dict[str, dict[str, Any]] = {
    "Poisson 32": {"problem": "poisson"},
    "Darcy 32": {"problem": "darcy"},
    "Poisson 16×16": {"problem": "poisson", "dims": 2},
    "Darcy 16×16": {"problem": "darcy", "dims": 2},
    "Darcy 32×32": {"problem": "darcy", "dims": 2, "size": 32},
    "blur": {"problem": "deblur"},
    "blur, noise 0.01": {"problem": "deblur", "noise": 0.01},
    "blur, noise 0.05": {"problem": "deblur", "noise": 0.05},
}


class Preset(NamedTuple):
    """For each kind of task, its options and how it is trained.

    The `published` protocol keeps the paper's learning rates, runs the paper's method on paths too, and gives
    slow arms all the seeds.
    """

    ranking: tuple[dict[str, Any], Training]
    paths: tuple[dict[str, Any], Training]
    published: bool


PRESETS = {
    "small": Preset(
        ({"model": "small", "batch": 50}, Training(1500, 1e-2, anneal=True)),
        ({"model": "small"}, Training(300, 1e-2, anneal=True, evaluations=5)),
        published=False,
    ),
    "paper": Preset(
        ({"model": "cnn", "batch": 100}, Training(100_000, 1e-3, evaluations=100)),
        # 50 epochs of 10,000 maps, 70 at a time.
        ({"model": "resnet"}, Training(7143, 1e-3, decay_at=(0.6, 0.8), evaluations=50)),
        published=True,
    ),
}
_SEEDS = 10
_CLASSIFICATION = Training(1500, 1e-2, anneal=True)
_INVERSE = Training(1500, 1e-2, anneal=True, keep="last")

_PLAIN = Arm("plain")
_PAPER = {"Fisher": {"curvature": "fisher"}, "Hessian": {"curvature": "hessian", "indefinite": "keep"}}
_OURS = {"Fisher": "fisher", "Hessian": "hessian", "sample Fisher": "sample_fisher"}
_RANKING_CONTROLS = [
    Arm(label, {"loss": loss}, tuned="temperature", candidates=(0.01, 0.1, 1.0))
    for label, loss in {
        "RankNet": "ranknet",
        "ListMLE": "listmle",
        "pairwise Cauchy": "pairwise_cauchy",
    }.items()
]


def _paper_arm(name: str, base: Arm) -> Arm:
    return Arm(
        f"paper {name}",
        base.task,
        _PAPER[name],
        "damping",
        PAPER_DAMPINGS,
        base.label,
        most_seeds=base.most_seeds,
    )


def _our_arm(name: str, base: Arm) -> Arm:
    training = base.training | {"curvature": _OURS[name]}
    return replace(base, label=f"{base.label} + {name}", training=training, against=base.label)


def _ranking_arms(relaxation: str) -> list[Arm]:
    loss, temperature, curvature = _RECOMMENDED[relaxation]
    naive, stable = Arm("naive", {"loss": "naive"}, most_seeds=3), Arm("stable", against="naive")
    recommended = {"loss": loss, "temperature": temperature}
    return [
        naive,
        replace(naive, label="naive + clipping", tuned="clip", candidates=CLIPPING_NORMS, against="naive"),
        *(_paper_arm(name, naive) for name in _PAPER),
        replace(_our_arm("Fisher", naive), ours=True),
        stable,
        *(replace(_our_arm(name, stable), ours=True) for name in ("Fisher", "Hessian")),
        Arm("recommended", recommended, {"curvature": curvature}, against="stable", ours=True),
    ]


def _path_arms(method: dict[str, Any], published: bool) -> list[Arm]:
    names = ["Fisher"] if method["method"] == "bellman_ford" else ["Fisher", "Hessian"]  # as published
    paper = [_paper_arm(name, _PLAIN) for name in names if published]
    return [_PLAIN, *paper, *(_our_arm(name, _PLAIN) for name in names)]


def _inverse_arms() -> list[Arm]:
    soap = Arm("SOAP", training={"optimizer": "soap"}, against="plain", most_seeds=3)
    return [
        _PLAIN,
        _our_arm("Hessian", _PLAIN),
        Arm("true solutions", {"supervised": True}, against="plain + Hessian"),
        Arm("10× the steps", against="plain + Hessian", most_seeds=3, length=10),
        soap,
        _our_arm("Hessian", soap),
    ]


def preset_study(name: str, digits: str | None, maps: str | None) -> Study:
    preset, cells = PRESETS[name], []
    options, training = preset.ranking
    for n in (5, 10):
        task = options | {"data": digits, "n": n}
        cells += [
            Cell(f"ranking-{n}", label, SortTask, task | how, training, _ranking_arms(label))
            for label, how in RELAXATIONS.items()
        ]
        cells.append(Cell(f"ranking-{n}", "no sort", SortTask, task, training, _RANKING_CONTROLS))
    options, training = preset.paths
    cells += [
        Cell(
            "paths",
            label,
            PathTask,
            options | how | {"data": maps},
            training,
            _path_arms(how, preset.published),
        )
        for label, how in PATH_METHODS.items()
    ]
    arms = [_PLAIN, *(_our_arm(name, _PLAIN) for name in _OURS)]
    cells.append(Cell("control", "classification", ClassifyTask, {"data": digits}, _CLASSIFICATION, arms))
    cells += [
        Cell("inverse", label, InverseTask, how, _INVERSE, _inverse_arms())
        for label, how in INVERSE_PROBLEMS.items()
    ]
    if preset.published:
        cells = [replace(cell, arms=[replace(arm, most_seeds=None) for arm in cell.arms]) for cell in cells]
    return Study(cells, range(_SEEDS), tune_learning_rates=not preset.published)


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
