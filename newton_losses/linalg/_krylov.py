"""Lanczos's method, for symmetric matrices known only by their products."""

from collections.abc import Callable

import torch
from torch import Tensor

from ._solve import Expansion
from ._torch_eigh import torch_eigh

Product = Callable[[Tensor], Tensor]

_BREAKDOWN = 1e-6


def lanczos(
    matvec: Product, start: Tensor, steps: int, converged: Callable[[Tensor], bool] | None = None
) -> tuple[Tensor, Tensor]:
    """Build an orthonormal Krylov basis from each row of `start`, with full reorthogonalisation.

    Args:
        matvec: Multiplies each row of an (r, m) tensor by the matrix.
        start: (r, m).
        steps: The most products to take.
        converged: Sees the tridiagonal matrices after each product, and may end the iteration.

    Returns:
        The bases, (r, k, m), and the matrix in each, (r, k, k), with k ≤ steps. A row whose Krylov space
            has ended is padded with zeros.
    """
    count, size = start.shape
    steps = min(steps, size)
    basis = start.new_empty(count, steps, size)
    tridiagonal = start.new_zeros(count, steps, steps)
    vector = _unit(start, start.norm(dim=1))
    for k in range(1, steps + 1):
        basis[:, k - 1] = vector
        image = matvec(vector)
        tridiagonal[:, k - 1, k - 1] = (image * vector).sum(1)
        if k == steps or (converged is not None and converged(tridiagonal[:, :k, :k])):
            break
        residual, known = image.unsqueeze(1), basis[:, :k]
        for _ in range(2):  # one pass leaves rounding error along the basis
            residual = residual - (residual @ known.mT) @ known
        length = residual.norm(dim=(1, 2))
        length = length * (length > _BREAKDOWN * image.norm(dim=1))
        if not length.any():
            break
        tridiagonal[:, k - 1, k] = tridiagonal[:, k, k - 1] = length
        vector = _unit(residual.squeeze(1), length)
    return basis[:, :k], tridiagonal[:, :k, :k]


def _unit(rows: Tensor, lengths: Tensor) -> Tensor:
    return rows * torch.where(lengths > 0, 1 / lengths, 0).unsqueeze(1)


def expand_by_products(
    matvec: Product, rows: Tensor, gains: Callable[[Tensor], Tensor], *, steps: int, tolerance: float
) -> Expansion:
    """Expand each row in its own Ritz vectors, until f(C) b moves by less than `tolerance` in a step.

    `gains` is f. Where it is positive, so is bᵀf(C)b after any number of steps.
    """
    previous = rows.new_zeros(len(rows), 0)

    def converged(tridiagonal: Tensor) -> bool:
        nonlocal previous
        values, vectors = torch_eigh(tridiagonal)
        solution = (vectors @ (gains(values) * vectors[:, 0]).unsqueeze(2)).squeeze(2)
        change = solution - torch.nn.functional.pad(previous, (0, 1))
        previous = solution
        return bool((change.norm(dim=1) <= tolerance * solution.norm(dim=1)).all())

    basis, tridiagonal = lanczos(matvec, rows, steps, converged)
    values, vectors = torch_eigh(tridiagonal)
    return Expansion(values, rows.norm(dim=1, keepdim=True) * vectors[:, 0], vectors, basis)
