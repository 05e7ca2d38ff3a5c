"""Turns the options that every operator and loss shares into a method.

A method works on lists x (B, n) whose first `count` (B, 1) entries are real and finite. The other entries
are zero, and what it returns for them is ignored. Where they apply, it offers

- `matrix`: P, as (B, rank, item), and `sort`: Px;
- `spread`: each item's mean, over its soft ranks, of rising weights (B, rank);
- `spread_hessian`: by sorted position, the Hessians of a loss whose derivatives by those shares are `slopes`
  (B, n) and `bends` (B,) times the identity; and the item at each position;
- `log_mass`: the log of each rank's mass on each group of items, as (B, group, rank).
"""

import torch
from torch import Tensor

from .._arguments import check_choice, check_positive
from .._dispatch import is_concrete
from ._distributions import DISTRIBUTIONS
from ._networks import Network
from ._projection import Projection
from ._softmax import GROWTH, Softmax
from ._wiring import NETWORKS

Method = Network | Softmax | Projection
Temperature = float | Tensor | None

MATRIX_METHODS = (*NETWORKS, *GROWTH)
METHODS = (*MATRIX_METHODS, "projection")
DEFAULT_TEMPERATURE = 0.1


def choose_method(name: str, temperature: Temperature, distribution: str) -> Method:
    """Check the options. For a tensor the method gets temperature 1, and `stretch` does the rest."""
    check_choice("method", name, METHODS)
    check_choice("distribution", distribution, DISTRIBUTIONS)
    if isinstance(temperature, Tensor):
        if temperature.numel() != 1:
            raise ValueError(f"temperature must hold one number; got shape {tuple(temperature.shape)}")
        if is_concrete(temperature):
            check_positive("temperature", temperature.item())
        temperature = 1.0
    elif temperature is None:
        temperature = DEFAULT_TEMPERATURE
    check_positive("temperature", temperature)
    if name in NETWORKS:
        return Network(name, float(temperature), distribution)
    return (Softmax if name in GROWTH else Projection)(name, float(temperature))


def require_matrix(method: str, needed_by: str, instead: str) -> None:
    if method == "projection":
        raise ValueError(
            f"{needed_by} needs a permutation matrix, which 'projection' does not have; "
            f"use {instead}, or one of {', '.join(map(repr, MATRIX_METHODS))}"
        )


def stretch(method: Method, temperature: Tensor, like: Tensor) -> Tensor:
    """The factor on the scores that has the effect of this temperature; NaN if that is negative."""
    power = 4 / 3 if isinstance(method, Network) and method.distribution == "logistic_phi" else 1
    return torch.exp(-power * temperature.to(like).log())
