"""Learning to rank: score each document alone, supervised by the graded relevance within its query."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from sklearn.metrics import ndcg_score
from torch import Tensor, nn

from ..task import Predict
from .data import Documents, checksum
from .losses import LOSSES
from .numbering import check_numbering
from .scaling import QuantileScaling, Scaling
from .scorer import Scorer, score, scorer_input

_HELD_OUT = 0.2
_LONGEST_LIST = 128  # a longer query is sampled afresh for each step


def mean_ndcg(scores: np.ndarray, labels: np.ndarray, queries: list[np.ndarray], k: int) -> float:
    """With gains 2^label − 1, and tied scores averaged over their orders."""
    gains = [np.exp2(labels[rows] - labels[rows].max()) - np.exp2(-labels[rows].max()) for rows in queries]
    return float(
        np.mean([ndcg_score([g], [scores[rows]], k=k) for g, rows in zip(gains, queries, strict=True)])
    )


class RankTask:
    """Holds out a fifth of the queries for each of validation and test that has no file of its own.

    The first of the `cutoffs` is the NDCG loss's, and decides which weights are kept.

    Attributes:
        splits: For each split, its documents and the rows of each of its queries.
    """

    def __init__(
        self,
        data: Documents,
        test: Documents | None = None,
        validation: Documents | None = None,
        *,
        loss: str = "ndcg",
        method: str = "neural_sort",
        temperature: float = 1.0,
        cutoffs: Sequence[int] = (5,),
        batch: int = 32,
        seed: int = 0,
    ) -> None:
        self.loss = LOSSES[loss](method, temperature, cutoffs[0])
        self._cutoffs, self._batch = cutoffs, batch
        self.files = {"train": data, "validation": validation, "test": test}
        self.splits = _split(data, {"validation": validation, "test": test}, seed)
        self._width = min(_LONGEST_LIST, max(map(len, self.splits["train"][1])))
        self.use_scaling(QuantileScaling.fit(data, np.concatenate(self.splits["train"][1])))
        self.title = f"Ranking {data.path.name}: {loss} loss" + ("" if loss == "softmax" else f" on {method}")
        self.settings: dict[str, Any] = {
            "name": "rank",
            "checksums": {name: _checksum(file) for name, file in self.files.items() if file is not None},
            "loss": loss,
            "method": method,
            "temperature": temperature,
            "cutoffs": list(cutoffs),
            "batch": batch,
            "split": seed,
        }

    def use_scaling(self, scaling: Scaling) -> None:
        self._scaling = scaling
        self._offsets: dict[str, Any] = {}
        for name, file in self.files.items():
            if file is not None and name != "train":
                check_numbering(file, scaling)
            self._offsets[name] = self._offsets["train"] if file is None else scaling.offsets(file)

    def build_model(self) -> nn.Module:
        return Scorer(self._scaling)

    def build_loss(self) -> Callable[..., Tensor]:
        return self.loss

    def sample(self, generator: torch.Generator) -> tuple[Tensor, ...]:
        documents, queries = self.splits["train"]
        random = np.random.default_rng(int(torch.randint(2**62, (), generator=generator)))
        lists = [
            random.permutation(queries[i])[: self._width] for i in random.choice(len(queries), self._batch)
        ]
        rows, mask = np.concatenate(lists), np.arange(self._width) < np.array([[len(x)] for x in lists])
        labels = np.zeros(mask.shape, np.float32)
        labels[mask] = documents.labels[rows]
        offsets = scorer_input(self._offsets["train"][rows], mask)
        return offsets, torch.from_numpy(labels), torch.from_numpy(mask)

    def evaluate(self, predict: Predict, split: str) -> dict[str, float]:
        documents, queries = self.splits[split]
        rows, scores = np.concatenate(queries), np.zeros(len(documents.labels))
        scores[rows] = score(predict, self._offsets[split][rows])
        return {f"NDCG@{k}": mean_ndcg(scores, documents.labels, queries, k) for k in self._cutoffs}


def _split(
    data: Documents, files: dict[str, Documents | None], seed: int
) -> dict[str, tuple[Documents, list[np.ndarray]]]:
    queries = data.queries()
    queries = [queries[i] for i in np.random.default_rng(seed).permutation(len(queries))]
    held, splits = math.ceil(_HELD_OUT * len(queries)), {}
    for name, file in files.items():
        if file is None:
            splits[name], queries = (data, queries[:held]), queries[held:]
        else:
            splits[name] = file, file.queries()
    splits["train"] = data, queries
    for name, (documents, chosen) in splits.items():
        if not chosen:
            raise ValueError(f"{documents.path} has too few queries with differing labels for a {name} split")
    return splits


def _checksum(documents: Documents) -> int:
    features = documents.features
    return checksum(features.data, features.indices, features.indptr, documents.labels, documents.query_ids)
