"""The peers of sorting: diffsort's networks, and published formulas in plain torch at temperature 0.1."""

import torch
from diffsort import DiffSortNet
from torch import Tensor
from torch.nn.functional import pad

from .sorting_input import Function

_STEEPNESS = 10


def diffsort_network(method: str, n: int, distribution: str = "cauchy") -> DiffSortNet:
    return DiffSortNet(method, n, distribution=distribution, device=torch.empty(0).device)


def _soft_sort_rows(ordered: Tensor, x: Tensor) -> Tensor:
    return ((ordered[:, :, None] - x[:, None]).abs() * -_STEEPNESS).softmax(2)


def peer_matrix(method: str, n: int, distribution: str = "cauchy") -> tuple[str, Function]:
    if method in ("odd_even", "bitonic"):
        network = diffsort_network(method, n, distribution)
        return "diffsort", lambda x: network(x)[1].mT
    if method == "soft_sort":
        return "torch formula", lambda x: _soft_sort_rows(x.sort()[0], x)
    slopes = torch.arange(1 - n, n, 2)[:, None]
    return "torch formula", lambda x: (
        (slopes * x[:, None] - (x[:, None] - x[:, :, None]).abs().sum(1, keepdim=True)) * _STEEPNESS
    ).softmax(2)


def soft_sort_top(x: Tensor, k: int) -> Tensor:
    """Memberships of the top k, from those rows of SoftSort alone (Prillo and Eisenschlos, 2020)."""
    return _soft_sort_rows(x.topk(k)[0], x).sum(1)


def lapsum_threshold(x: Tensor, k: int) -> Tensor:
    """The score (B, 1) that is half a member of the top k (Struski et al., 2025). Only 2k + 1 are sorted."""
    with torch.no_grad():
        u, best = x * _STEEPNESS, min(2 * k + 1, x.shape[1])
        falling, items = u.topk(best)
        rising, rest = falling.flip(1), u.scatter(1, items, -torch.inf).logsumexp(1, True)
        lower = torch.cat([rest, rising], 1).logcumsumexp(1)
        upper = pad((-falling).logcumsumexp(1).flip(1), (0, 1), value=-torch.inf)
        balance = ((lower[:, 1:] - rising).exp() - (upper[:, 1:] + rising).exp()) / 2
        gap = (torch.arange(best - 1, -1, -1, device=x.device) + balance > k).sum(1, True)
        lower, upper, excess = lower.gather(1, gap), upper.gather(1, gap), gap + (k - best)
        root = (excess.abs() + (excess.square() + (lower + upper).exp()).sqrt()).log()
        found = torch.where(
            excess == 0, (lower - upper) / 2, torch.where(excess > 0, lower - root, root - upper)
        )
        shares = u.sub_(found).abs_().neg_().softmax(1)
    mean = (shares * x).sum(1, True)  # it has the threshold's gradient
    return found / _STEEPNESS + (mean - mean.detach())


def laplace_membership(scores: Tensor, threshold: Tensor) -> Tensor:
    margins = (scores - threshold) * _STEEPNESS
    tails = (-margins.abs()).exp() / 2
    return torch.where(margins > 0, 1 - tails, tails)


def sigmoid_places(chosen: Tensor, x: Tensor) -> Tensor:
    """The places, from 1, of only the `chosen` scores (B, m) among `x` (Qin et al., 2010)."""
    return ((x * _STEEPNESS)[:, None] - (chosen * _STEEPNESS)[:, :, None]).sigmoid().sum(2) + 0.5
