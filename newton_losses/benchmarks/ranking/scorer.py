"""A small network that scores one document, and its file."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from ..storage import load_checkpoint, save_checkpoint
from ..task import Predict

_ROWS_AT_ONCE = 4096


class Scorer(nn.Module):
    """Compresses and standardises the features that training saw, then applies one hidden layer.

    Attributes:
        columns: The files' numbers for those features, in rising order.
    """

    columns: Tensor
    mean: Tensor
    deviation: Tensor

    def __init__(self, columns: Tensor, mean: Tensor, deviation: Tensor, hidden: int = 64) -> None:
        super().__init__()
        for name, buffer in {"columns": columns, "mean": mean, "deviation": deviation}.items():
            self.register_buffer(name, buffer.clone())
        self.hidden, self.output = nn.Linear(len(columns), hidden), nn.Linear(hidden, 1)
        self.dropout = nn.Dropout(0.5)

    def forward(self, features: Tensor) -> Tensor:
        standard = ((features.asinh() - self.mean) / self.deviation).clamp(-5, 5)
        return self.output(self.dropout(self.hidden(standard).tanh())).squeeze(-1)


def select(features: Any, columns: np.ndarray) -> Any:
    """These columns of a sparse matrix. It may lack some of them, and its others are dropped."""
    entries = features.tocoo()
    places = columns.searchsorted(entries.col).clip(max=len(columns) - 1)
    known = columns[places] == entries.col
    shape = (features.shape[0], len(columns))
    return sparse.csr_array((entries.data[known], (entries.row[known], places[known])), shape=shape)


def score(predict: Predict, selected: Any) -> np.ndarray:
    starts = range(0, selected.shape[0], _ROWS_AT_ONCE)
    with torch.no_grad():
        parts = [predict(torch.from_numpy(selected[at : at + _ROWS_AT_ONCE].toarray())) for at in starts]
    return torch.cat(parts).numpy()


def save_scorer(path: Path, scorer: nn.Module) -> None:
    save_checkpoint(path, {"scorer": scorer.state_dict()})


def load_scorer(path: Path) -> Scorer:
    state = load_checkpoint(path).get("scorer")
    if state is None:
        raise ValueError(f"{path} is not a model that `newton-losses rank` saved")
    scorer = Scorer(state["columns"], state["mean"], state["deviation"], len(state["hidden.bias"]))
    scorer.load_state_dict(state)
    return scorer.eval()
