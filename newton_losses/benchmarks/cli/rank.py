"""newton-losses rank"""

from pathlib import Path
from typing import Annotated, Any

import typer
from torch import nn

from ..ranking.losses import LOSSES
from ..task import Run, Training
from . import options

Loss: Any = options.choices(LOSSES)


def _held_out_file(purpose: str) -> Any:
    return typer.Option(help=f"A file to {purpose} on.", show_default="a fifth of --data", dir_okay=False)


def rank(
    data: Annotated[
        Path,
        typer.Option(help="An SVMlight or LETOR file, with qid: or a .query or .group file.", dir_okay=False),
    ],
    validation: Annotated[Path | None, _held_out_file("validate")] = None,
    test: Annotated[Path | None, _held_out_file("test")] = None,
    model: Annotated[
        Path | None,
        typer.Option(help="Score --data with this saved model, and do not train.", dir_okay=False),
    ] = None,
    loss: Annotated[
        Loss,
        typer.Option(help="softmax is the plain listwise one."),
    ] = "ndcg",
    method: Annotated[str, typer.Option(help="A sorting method, such as bitonic.")] = "neural_sort",
    temperature: Annotated[float, typer.Option(help="Softness.", callback=options.positive)] = 1.0,
    k: Annotated[
        list[int] | None,
        typer.Option(
            "--k",
            help="Report NDCG@k; repeat it for several. The first is the ndcg loss's, and picks the model.",
            show_default="5",
            min=1,
        ),
    ] = None,
    curvature: options.Curvatures = None,
    damping: options.Damping = "auto",
    steps: options.Steps = 300,
    batch: options.Batch = 32,
    learning_rate: options.LearningRate = 1e-3,
    seed: options.Seed = 0,
    device: options.Device = "cpu",
    out: options.Out = Path("runs/rank"),
) -> None:
    """Train a scorer on your own queries and save it, or score a file with one."""
    from ..comparison import compare_rows, console
    from ..ranking.data import read_documents
    from ..ranking.format_1 import as_begun
    from ..ranking.model_file import save_scorer
    from ..ranking.rank_task import RankTask
    from ..study.runner import validation_merit

    cutoffs = list(dict.fromkeys(k or [5]))
    if model is not None:
        for name, path in {"--validation": validation, "--test": test}.items():
            if path is not None:
                raise typer.BadParameter("with --model, give the file to score as --data", param_hint=name)
        _score(model, data, cutoffs, out)
        return
    task = RankTask(
        read_documents(data),
        None if test is None else read_documents(test),
        None if validation is None else read_documents(validation),
        loss=loss.name,
        method=method.replace("-", "_"),
        temperature=temperature,
        cutoffs=cutoffs,
        batch=batch,
        seed=seed,
    )

    def save_best(results: list[tuple[Run, nn.Module]]) -> None:
        run, scorer = max(results, key=lambda result: validation_merit(result[0]))
        if not run.history:
            raise ValueError("every run diverged before its first validation, so no model was saved")
        console.print(f"Model:   {save_scorer(out, scorer, run)}", soft_wrap=True)

    base = Training(steps, learning_rate, seed=seed, device=device)
    trainings = options.trainings(base, curvature, damping, ("none", "fisher"))
    task = as_begun(task, trainings, out)
    compare_rows(task.title, {x.label: (task, x) for x in trainings}, out, save_best)


def _score(model: Path, data: Path, cutoffs: list[int], out: Path) -> None:
    import numpy as np

    from ..comparison import console
    from ..ranking.data import read_documents
    from ..ranking.model_file import load_scorer
    from ..ranking.numbering import check_numbering
    from ..ranking.rank_task import mean_ndcg
    from ..ranking.scorer import score
    from ..storage import atomic_write

    scorer, documents = load_scorer(model), read_documents(data)
    check_numbering(documents, scorer.scaling)
    scores, path = score(scorer, scorer.scaling.offsets(documents)), out / f"{data.name}.scores"
    with atomic_write(path) as file:
        np.savetxt(file, scores, "%.9g")
    console.print(f"Scores: {path}, one line for each of the {len(scores)} rows", soft_wrap=True)
    if unknown := len(np.setdiff1d(documents.numbers, scorer.scaling.known_numbers)):
        console.print(
            f"Ignored: {unknown} of its {len(documents.numbers)} features, which training never saw"
        )
    if documents.query_ids is not None and documents.labels.min() >= 0 and (queries := documents.queries()):
        for k in cutoffs:
            value = mean_ndcg(scores, documents.labels, queries, k)
            console.print(f"NDCG@{k}: {value:.4f} over the {len(queries)} queries whose labels differ")
