"""Differentiable sorting, ranking, top-k and quantiles."""

import torch
from torch import Tensor

from newton_losses._core.arguments import check_count, check_real, is_number, promote
from newton_losses._core.torch_private import is_concrete

from ._methods import Temperature, require_matrix, resolve_names
from ._operation import Choice, Operation
from ._padding import check_mask
from ._rank_weights import AmongTop, own_rank


def _choice(method: str | None, temperature: Temperature, distribution: str | None) -> Choice:
    method, distribution = resolve_names(method, distribution)
    return method, temperature, distribution


def _along(operation: Operation, x: Tensor, negate: bool, mask: Tensor | None, dim: int) -> Tensor:
    """Apply an operation to the lists along `dim`, which a result of the input's shape keeps in place."""
    x, dtype = promote("x", x)
    if not -x.ndim <= dim < x.ndim:
        raise IndexError(f"dim {dim} is out of range for x of shape {tuple(x.shape)}")
    mask, square, last = check_mask(mask, x), operation.name == "matrix", dim in (-1, x.ndim - 1)
    if not last:
        x, mask = x.movedim(dim, -1), None if mask is None else mask.movedim(dim, -1)
    shape = (*x.shape, x.shape[-1]) if square else x.shape
    if x.numel() == 0:
        result = (x.unsqueeze(-1) if square else x).expand(shape).clone()
    else:
        if x.ndim != 2:
            x, mask = x.reshape(-1, shape[-1]), None if mask is None else mask.reshape(-1, shape[-1])
        result = operation.apply(-x if negate else x, mask)
        result = result if result.shape == shape else result.reshape(shape)
    result = result if last or square else result.movedim(-1, dim)
    return result if result.dtype == dtype else result.to(dtype)


def soft_permutation(
    x: Tensor,
    method: str | None = None,
    *,
    temperature: Temperature = None,
    distribution: str | None = None,
    descending: bool = False,
    mask: Tensor | None = None,
    dim: int = -1,
) -> Tensor:
    """The relaxed permutation matrix `P[..., rank, item]`, so that `P @ x` sorts.

    Each row sums to 1, and for `"laplace"` and the networks each column does too. An infinite score takes
    the rank at its end. A NaN makes its own list's result NaN.

    Args:
        x: Scores of any shape. Integers give the default floating dtype.
        method: `"laplace"` (the default; Struski et al., 2025), `"odd_even"` or `"bitonic"` (sorting
            networks; Petersen et al., 2021 and 2022), `"neural_sort"` (Grover et al., 2019) or `"soft_sort"`
            (Prillo and Eisenschlos, 2020). The other operators also take `"projection"` (Blondel et al.,
            2020), which has no matrix.
        temperature: The softness τ > 0, in the units of `x`: a number, or a tensor that may be learned. For
            `"laplace"` the default is a tenth of each list's spread, as its quartiles estimate it. For
            `"projection"` it is 2/n in `soft_rank` and 2 in `soft_topk`, and for the others 0.1.
        distribution: For the networks, the F with which a comparator keeps the part F((b − a)/τ): `"cauchy"`
            (the default), `"logistic"`, `"gaussian"`, `"reciprocal"`, `"optimal"` or `"logistic_phi"`. Naming
            one without a method chooses `"odd_even"`.
        descending: Whether the largest score comes first.
        mask: True for real items. They take the first ranks; the other rows and columns are zero.
        dim: The axis of the lists.

    Returns:
        A tensor of shape (..., n, n), where ... are the other axes of `x`.

    Examples:
        >>> import torch
        >>> keys, payload = torch.tensor([3.0, 1.0, 2.0]), torch.tensor([10.0, 20.0, 30.0])
        >>> (soft_permutation(keys, temperature=1e-3) @ payload).round()
        tensor([20., 30., 10.])
    """
    choice = _choice(method, temperature, distribution)
    require_matrix(choice[0], "soft_permutation", "soft_sort or soft_rank")
    return _along(Operation("matrix", choice), x, descending, mask, dim)


def soft_sort(
    x: Tensor,
    method: str | None = None,
    *,
    temperature: Temperature = None,
    distribution: str | None = None,
    descending: bool = False,
    mask: Tensor | None = None,
    dim: int = -1,
) -> Tensor:
    """The softly sorted values `P @ x`, shaped like `x`. With a mask, zeros follow the real items.

    The options are those of `soft_permutation`. `"projection"` gives the nearest mix of the permutations of
    `x` to (1, …, n)/τ. That is the exact sort by default, and as long as neighbours lie within 1/τ.

    Examples:
        >>> import torch
        >>> soft_sort(torch.tensor([3.0, 1.0, 2.0]), "neural_sort", temperature=0.01, descending=True)
        tensor([3., 2., 1.])
    """
    values = _along(Operation("sort", _choice(method, temperature, distribution)), x, descending, mask, dim)
    return 0 - values if descending else values


def soft_rank(
    x: Tensor,
    method: str | None = None,
    *,
    temperature: Temperature = None,
    distribution: str | None = None,
    descending: bool = False,
    mask: Tensor | None = None,
    dim: int = -1,
) -> Tensor:
    """Each item's soft rank `(1, …, n) @ P`, shaped like `x`. Padding gets 0.

    The options are those of `soft_permutation`. `"laplace"` gives ½ + Σⱼ F((xᵢ − xⱼ)/τ) instead, with F the
    Laplace distribution function. For NeuralSort and SoftSort each column of P is first scaled to sum to 1,
    which keeps ranks in the scores' order. `"projection"` gives the nearest mix of the permutations of
    (1, …, n) to x/τ.

    Examples:
        >>> import torch
        >>> soft_rank(torch.tensor([3.0, 1.0, 2.0]), temperature=1.0)
        tensor([2.7484, 1.2516, 2.0000])
        >>> soft_rank(torch.tensor([5.0, 0.0, 0.5]), "projection", temperature=1.0)
        tensor([3.0000, 1.2500, 1.7500])
    """
    operation = Operation("expectation", _choice(method, temperature, distribution), own_rank)
    return _along(operation, x, descending, mask, dim)


def soft_topk(
    x: Tensor,
    k: int,
    method: str | None = None,
    *,
    temperature: Temperature = None,
    distribution: str | None = None,
    descending: bool = False,
    mask: Tensor | None = None,
    dim: int = -1,
) -> Tensor:
    """Each item's membership of the `k` largest, shaped like `x`: the sum of P's rows for those ranks.

    Memberships lie in [0, 1] and sum to `k`, or to the list's length if that is less. NeuralSort's and
    SoftSort's columns are scaled as in `soft_rank`, so their sum is only near that. The options are those of
    `soft_permutation`; `descending` changes nothing, since the largest items are the same in either order.

    Examples:
        >>> import torch
        >>> soft_topk(torch.tensor([5.0, 4.0, 0.0, -1.0]), 2).round(decimals=1)
        tensor([1., 1., 0., 0.])
    """
    check_count("k", k, minimum=0)
    operation = Operation("expectation", _choice(method, temperature, distribution), AmongTop(k))
    return _along(operation, x, False, mask, dim)


def _levels(q: float | Tensor, like: Tensor) -> Tensor | float:
    """Check `soft_quantile`'s q. Off the CPU, looking would stall the device, so a bad one gives NaN."""
    if is_number(q):
        if not 0 <= q <= 1:
            raise ValueError(f"q must be from 0 to 1; got {q!r}")
        return float(q)
    check_real("q, unless a number,", q)
    levels = torch.as_tensor(q)
    if levels.ndim > 1:
        raise ValueError(f"q must be a number or have one axis; got shape {tuple(levels.shape)}")
    valid = (levels >= 0) & (levels <= 1)
    if levels.is_cpu and is_concrete(levels) and not valid.all():
        raise ValueError(f"q must be from 0 to 1; got {levels[~valid][0].item()!r}")
    return torch.where(valid, levels, torch.nan).to(like)


def _interpolate(values: Tensor, position: float, dim: int, keepdim: bool) -> Tensor:
    """At the same position in every list, which takes a tenth of the operations."""
    if (
        abs(position - round(position)) <= torch.finfo(values.dtype).eps * position
    ):  # a neighbour may be infinite
        return values.narrow(dim, round(position), 1) if keepdim else values.select(dim, round(position))
    low, share = divmod(position, 1)
    mix = values.new_tensor([1 - share, share])
    return (
        values.narrow(dim, int(low), 2) * (mix if dim == -1 else mix.view(2, *[1] * (~dim % values.ndim)))
    ).sum(dim, keepdim)


def soft_quantile(
    x: Tensor,
    q: float | Tensor,
    method: str | None = None,
    *,
    temperature: Temperature = None,
    distribution: str | None = None,
    mask: Tensor | None = None,
    dim: int = -1,
    keepdim: bool = False,
) -> Tensor:
    """The soft `q`-quantile of each list: `soft_sort`, interpolated linearly at position q·(n − 1).

    `q` is a number from 0 to 1, or a tensor of them, whose axis comes first as in `torch.quantile`. The axis
    `dim` is dropped unless `keepdim` is set. A list that is all padding gives 0. The other options are those
    of `soft_permutation`.

    Examples:
        >>> import torch
        >>> soft_quantile(torch.tensor([40.0, 10.0, 30.0, 20.0]), torch.tensor([0.5, 1.0])).round()
        tensor([25., 40.])
    """
    x, dtype = promote("x", x)
    levels = _levels(q, x)
    values = soft_sort(x, method, temperature=temperature, distribution=distribution, mask=mask, dim=dim)
    if x.shape[dim] == 0:
        raise ValueError(f"a quantile needs at least one item; got shape {tuple(x.shape)} and dim {dim}")
    if isinstance(levels, float):
        if mask is None and x.is_cpu and is_concrete(x):
            return _interpolate(values, levels * (x.shape[dim] - 1), dim, keepdim).to(dtype)
        levels = x.new_full((), levels)
    values, real = values.movedim(dim, -1), check_mask(mask, x)
    last = x.shape[dim] - 1 if real is None else (real.sum(dim).unsqueeze(-1) - 1).clamp(min=0)
    positions = (levels.reshape(-1) * last).expand(*values.shape[:-1], -1)
    places = positions.detach().nan_to_num().clamp(max=last)
    low, high = (values.gather(-1, end.long().clamp(max=last)) for end in (places, places.ceil()))
    share = positions - places.floor()
    result = torch.where((share == 0) & low.isinf(), low, low * (1 - share) + high * share).movedim(-1, 0)
    result = result.unsqueeze(dim % x.ndim + 1) if keepdim else result
    return (result if levels.ndim else result[0]).to(dtype)
