"""newton-losses rank"""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..ranking.losses import LOSSES
from ..task import Training
from . import options

Loss: Any = options.choices(LOSSES)


def rank(
    data: Annotated[
        Path, typer.Option(help="An SVMlight or LETOR file, with qid: or a .query file.", dir_okay=False)
    ],
    test: Annotated[
        Path | None, typer.Option(help="A file to test on.", show_default="a fifth of --data", dir_okay=False)
    ] = None,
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
    k: Annotated[int, typer.Option("--k", help="Report NDCG@k.", min=1)] = 5,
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
    from ..comparison import compare, console
    from ..ranking.data import read_documents
    from ..ranking.rank_task import RankTask
    from ..ranking.scorer import save_scorer

    if model is not None:
        if test is not None:
            raise typer.BadParameter("with --model, give the file to score as --data", param_hint="--test")
        _score(model, data, k, out)
        return
    task = RankTask(
        read_documents(data),
        None if test is None else read_documents(test),
        loss=loss.name,
        method=method.replace("-", "_"),
        temperature=temperature,
        k=k,
        batch=batch,
        seed=seed,
    )
    base = Training(steps, learning_rate, seed=seed, device=device)
    results = compare(task, options.trainings(base, curvature, damping, ("none", "fisher")), out)
    if trained := [(run, scorer) for run, scorer in results if run.history]:
        run, scorer = max(trained, key=lambda pair: max(row[f"NDCG@{k}"] for row in pair[0].history))
        save_scorer(out / "model.pt", scorer)
        console.print(
            f"Model:   {out / 'model.pt'} (curvature {run.label}, which validated best)", soft_wrap=True
        )


def _score(model: Path, data: Path, k: int, out: Path) -> None:
    import numpy as np

    from ..comparison import console
    from ..ranking.data import read_documents
    from ..ranking.rank_task import mean_ndcg
    from ..ranking.scorer import load_scorer, score, select
    from ..storage import atomic_write

    scorer, documents = load_scorer(model), read_documents(data)
    scores, path = (
        score(scorer, select(documents.features, scorer.columns.numpy())),
        out / f"{data.name}.scores",
    )
    with atomic_write(path) as file:
        np.savetxt(file, scores, "%.9g")
    console.print(f"Scores: {path}, one line for each of the {len(scores)} rows", soft_wrap=True)
    if documents.query_ids is not None and documents.labels.min() >= 0 and (queries := documents.queries()):
        value = mean_ndcg(scores, documents.labels, queries, k)
        console.print(f"NDCG@{k}: {value:.4f} over the {len(queries)} queries whose labels differ")
