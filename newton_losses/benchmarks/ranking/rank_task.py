"""Learning to rank: score each document alone, supervised by the graded relevance within its query."""

import math
import zlib
from collections.abc import Callable

import numpy as np
import torch
from sklearn.metrics import ndcg_score
from torch import Tensor, nn

from ..task import Predict
from .data import Documents
from .losses import LOSSES
from .scorer import Scorer, score, select

_HELD_OUT = 0.2
_LONGEST_LIST = 128  # a longer query is sampled afresh for each step


def mean_ndcg(scores: np.ndarray, labels: np.ndarray, queries: list[np.ndarray], k: int) -> float:
    """With gains 2^label − 1, and tied scores averaged over their orders."""
    gains = [np.exp2(labels[rows] - labels[rows].max()) - np.exp2(-labels[rows].max()) for rows in queries]
    return float(
        np.mean([ndcg_score([g], [scores[rows]], k=k) for g, rows in zip(gains, queries, strict=True)])
    )


class RankTask:
    """Holds out a fifth of the queries to validate, and without a test file another fifth to test.

    Attributes:
        splits: For each split, its documents and the rows of each of its queries.
    """

    def __init__(
        self,
        data: Documents,
        test: Documents | None = None,
        *,
        loss: str = "ndcg",
        method: str = "neural_sort",
        temperature: float = 1.0,
        k: int = 5,
        batch: int = 32,
        seed: int = 0,
    ) -> None:
        self._loss = LOSSES[loss](method, temperature=temperature)
        self._k, self._batch = k, batch
        queries = data.queries()
        queries = [queries[i] for i in np.random.default_rng(seed).permutation(len(queries))]
        held = math.ceil(_HELD_OUT * len(queries))
        self.splits = {
            "validation": (data, queries[:held]),
            "test": (data, queries[held : 2 * held]) if test is None else (test, test.queries()),
            "train": (data, queries[2 * held if test is None else held :]),
        }
        for name, (documents, chosen) in self.splits.items():
            if not chosen:
                raise ValueError(
                    f"{documents.path} has too few queries with differing labels for a {name} split"
                )
        seen = data.features[np.concatenate(self.splits["train"][1])]
        self._columns = np.unique(seen.indices[seen.data != 0]).astype(np.int64)
        if not len(self._columns):
            raise ValueError(f"{data.path} has no features")
        self._features = select(data.features, self._columns)
        compressed = select(seen, self._columns).astype(np.float64).arcsinh()
        mean = compressed.mean(0)
        deviation = np.sqrt((compressed.power(2).mean(0) - mean**2).clip(0))
        deviation = np.where(deviation > 1e-6 * abs(mean), deviation, np.inf)  # ignore a constant feature
        self._moments = [torch.from_numpy(x).float() for x in (mean, deviation)]
        self._width = min(_LONGEST_LIST, max(map(len, self.splits["train"][1])))
        self.title = f"Ranking {data.path.name}: {loss} loss" + ("" if loss == "softmax" else f" on {method}")
        self.settings = {
            "name": "rank",
            "checksums": [_checksum(documents) for documents in (data, test) if documents is not None],
            "loss": loss,
            "method": method,
            "temperature": temperature,
            "k": k,
            "batch": batch,
            "split": seed,
        }

    def build_model(self) -> nn.Module:
        mean, deviation = self._moments
        return Scorer(torch.from_numpy(self._columns), mean, deviation)

    def build_loss(self) -> Callable[..., Tensor]:
        return self._loss

    def sample(self, generator: torch.Generator) -> tuple[Tensor, ...]:
        documents, queries = self.splits["train"]
        random = np.random.default_rng(int(torch.randint(2**62, (), generator=generator)))
        lists = [
            random.permutation(queries[i])[: self._width] for i in random.choice(len(queries), self._batch)
        ]
        rows, mask = np.concatenate(lists), np.arange(self._width) < np.array([[len(x)] for x in lists])
        features, labels = (
            np.zeros((*mask.shape, len(self._columns)), np.float32),
            np.zeros(mask.shape, np.float32),
        )
        features[mask], labels[mask] = self._features[rows].toarray(), documents.labels[rows]
        return tuple(map(torch.from_numpy, (features, labels, mask)))

    def evaluate(self, predict: Predict, split: str) -> dict[str, float]:
        documents, queries = self.splits[split]
        rows, scores = np.concatenate(queries), np.zeros(len(documents.labels))
        scores[rows] = score(predict, select(documents.features[rows], self._columns))
        return {f"NDCG@{self._k}": mean_ndcg(scores, documents.labels, queries, self._k)}


def _checksum(documents: Documents) -> int:
    features = documents.features
    arrays = (features.data, features.indices, features.indptr, documents.labels, documents.query_ids)
    return zlib.crc32(np.array([zlib.crc32(np.ascontiguousarray(array).data) for array in arrays]).data)
