"""A small network that scores one document."""

import math
from dataclasses import fields
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..task import Predict
from .scaling import AsinhScaling, QuantileScaling, Scaling

_ROWS_AT_ONCE = 4096
_LEAST_DENSITY = 1 / 32  # below this, a sparse product is the faster one


class Scorer(nn.Module):
    """One hidden layer on scaled features. Its state dict holds the scaling too."""

    baseline: Tensor

    def __init__(self, scaling: Scaling, hidden: int = 64) -> None:
        super().__init__()
        self.scaling = scaling
        for field in fields(scaling):
            self.register_buffer(field.name, torch.tensor(getattr(scaling, field.name)))
        self.register_buffer("baseline", torch.tensor(scaling.baseline).float(), persistent=False)
        self.hidden, self.output = nn.Linear(len(scaling.columns), hidden), nn.Linear(hidden, 1)
        self.dropout = nn.Dropout(0.5)

    @classmethod
    def from_state(cls, state: dict[str, Tensor]) -> "Scorer":
        kind = QuantileScaling if "knots" in state else AsinhScaling
        scorer = cls(kind(*(state[field.name].numpy() for field in fields(kind))), len(state["hidden.bias"]))
        scorer.load_state_dict(state)
        return scorer.eval()

    def forward(self, offsets: Tensor) -> Tensor:
        """Score the scaling's `offsets` (..., features), dense or sparse."""
        weights = self.hidden.weight.T
        hidden = _sparse_product(offsets, weights) if offsets.is_sparse else offsets @ weights
        return self.output(self.dropout((hidden + self.hidden(self.baseline)).tanh())).squeeze(-1)


def _sparse_product(offsets: Tensor, weights: Tensor) -> Tensor:
    offsets, shape = offsets.coalesce(), offsets.shape[:-1]
    *axes, columns = offsets.indices()
    rows = sum((axis * math.prod(shape[i + 1 :]) for i, axis in enumerate(axes)), torch.zeros_like(columns))
    starts = torch.searchsorted(rows, torch.arange(math.prod(shape), device=rows.device))
    used, places = columns.unique(return_inverse=True)  # so that only their weights are copied
    sums = nn.functional.embedding_bag(
        places, weights[used], starts, mode="sum", per_sample_weights=offsets.values()
    )
    return sums.view(*shape, -1)


def scorer_input(offsets: Any, mask: np.ndarray) -> Tensor:
    """The rows of a CSR matrix at the true places of `mask`, and zeros elsewhere. Sparse if that pays."""
    shape = (*mask.shape, offsets.shape[1])
    if offsets.nnz >= _LEAST_DENSITY * math.prod(shape):
        dense = np.zeros(shape, np.float32)
        dense[mask] = offsets.toarray()
        return torch.from_numpy(dense)
    entries = offsets.tocoo()
    indices = np.stack([*(axis[entries.row] for axis in mask.nonzero()), entries.col])
    return torch.sparse_coo_tensor(
        torch.from_numpy(indices), torch.from_numpy(entries.data), shape, check_invariants=False
    )


def score(predict: Predict, offsets: Any) -> np.ndarray:
    blocks = (offsets[at : at + _ROWS_AT_ONCE] for at in range(0, offsets.shape[0], _ROWS_AT_ONCE))
    with torch.no_grad():
        return torch.cat([predict(scorer_input(x, np.ones(x.shape[0], bool))) for x in blocks]).numpy()
