"""Test NDCG@5 over seeds, for each loss and for LightGBM's LambdaRank on the same splits.

Run `python -m newton_losses.benchmarks.ranking.versus TRAIN TEST`, with lightgbm installed.
"""

import statistics
from pathlib import Path
from typing import Any

import numpy as np
import typer
from scipy import sparse

from ..task import Training
from ..training import train
from .data import read_documents
from .rank_task import RankTask, mean_ndcg
from .scaling import select

_ROWS = [
    ("ndcg", "none"),
    ("ndcg", "fisher"),
    ("ranking", "none"),
    ("ranking", "hessian"),
    ("softmax", "none"),
]


def lambdarank(task: RankTask, seed: int) -> float:
    """With leaves sized for a small data set, and the number of trees that validates best."""
    import lightgbm

    columns = task.splits["train"][0].numbers

    def dataset(split: str, reference: Any = None) -> Any:
        documents, queries = task.splits[split]
        rows, sizes = np.concatenate(queries), list(map(len, queries))
        features = sparse.csr_matrix(select(documents.features[rows], columns))
        return lightgbm.Dataset(features, documents.labels[rows], reference, group=sizes)

    settings = {"objective": "lambdarank", "eval_at": [5], "seed": seed, "verbose": -1, "num_threads": 1}
    settings |= {
        "min_data_in_leaf": 50,
        "min_sum_hessian_in_leaf": 5,
        "bagging_fraction": 0.9,
        "bagging_freq": 1,
    }
    training, stop = dataset("train"), lightgbm.early_stopping(100, verbose=False)
    booster = lightgbm.train(settings, training, 300, [dataset("validation", training)], callbacks=[stop])
    documents, queries = task.splits["test"]
    return mean_ndcg(
        booster.predict(sparse.csr_matrix(select(documents.features, columns))), documents.labels, queries, 5
    )


def main(data: Path, test: Path, seeds: int = 10) -> None:
    files = read_documents(data), read_documents(test)

    def report(name: str, values: list[float]) -> None:
        print(f"{name:34} {statistics.mean(values):.3f} ± {statistics.stdev(values):.3f}", flush=True)

    report("LightGBM LambdaRank", [lambdarank(RankTask(*files, seed=seed), seed) for seed in range(seeds)])
    for loss, curvature in _ROWS:
        runs = [
            train(RankTask(*files, loss=loss, seed=seed), Training(300, 1e-3, curvature, seed=seed))[0]
            for seed in range(seeds)
        ]
        report(f"--loss {loss} --curvature {curvature}", [run.test["NDCG@5"] for run in runs])


if __name__ == "__main__":
    typer.run(main)
