"""The top eigenvalues of a loss's Hessian."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..linalg._krylov import Product, lanczos

_BASIS_SIZE = 30
_RESTARTS = 50


def sharpness(
    loss_closure: Callable[[], Tensor], parameters: Iterable[Tensor], k: int = 1, *, tolerance: float = 1e-3
) -> Tensor:
    """The Hessian's k largest eigenvalues. Descent is locally stable while the first is below 2/lr.

    Restarted Lanczos iterations on Hessian-vector products find one eigenvalue after another, so repeated
    ones are counted. They hold up to 30 vectors of the parameters' size, on the parameters' device.

    Args:
        loss_closure: Returns the scalar loss, without calling `backward`. It is called once, so dropout and
            the batch are the same in every product. No `.grad` changes.
        parameters: The tensors to differentiate by. Those that need no gradient are skipped.
        k: How many eigenvalues to find.
        tolerance: The residual ‖Hv − λv‖ to reach, relative to |λ|. It bounds the relative error in λ.

    Returns:
        The eigenvalues, (k,), largest first.

    Examples:
        >>> w = torch.ones(3, requires_grad=True)
        >>> sharpness(lambda: (torch.tensor([1.0, -9.0, 2.0]) * w**2).sum(), [w], k=2)
        tensor([4.0000, 2.0000])
    """
    inputs = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    inputs = list(dict.fromkeys(p for p in inputs if p.requires_grad))
    size = sum(p.numel() for p in inputs)
    if not isinstance(k, int) or not 1 <= k <= size:
        raise ValueError(f"k must be an integer from 1 to the {size} values that need a gradient; got {k!r}")
    if not 0 < tolerance < 1:
        raise ValueError(f"tolerance must lie between 0 and 1; got {tolerance!r}")
    gradient = _gradient(loss_closure, inputs)
    dtype = torch.promote_types(gradient.dtype, torch.float32)
    values, found = gradient.new_zeros(k, dtype=dtype), gradient.new_zeros(k, size, dtype=dtype)
    if not gradient.requires_grad:
        return values
    generator = torch.Generator().manual_seed(0)
    floor = 0.0

    def product(rows: Tensor) -> Tensor:
        """The Hessian, with each eigenvalue already found moved down to `floor`."""
        parts = torch.autograd.grad(gradient, inputs, rows[0], retain_graph=True, materialize_grads=True)
        image = _flat(parts).to(dtype).unsqueeze(0)
        if not image.norm().isfinite():
            raise ValueError("the Hessian is not finite at these parameters")
        return (
            image + ((rows @ found[:count].T) * (floor - values[:count])) @ found[:count] if count else image
        )

    for count in range(k):
        start = torch.randn(1, size, generator=generator, dtype=dtype, device="cpu").to(gradient.device)
        ritz_values, found[count] = _top_pair(product, start, tolerance)
        values[count] = ritz_values[-1]
        floor = min(floor, float(2 * ritz_values[0] - ritz_values[-1].abs()))
    return values.sort(descending=True).values


def _flat(parts: Iterable[Tensor]) -> Tensor:
    return torch.cat([part.reshape(-1) for part in parts])


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """`cudnn.flags` would also read the TF32 flag, which raises once an `fp32_precision` has been set."""
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


def _gradient(loss_closure: Callable[[], Tensor], inputs: list[Tensor]) -> Tensor:
    # Fused attention and cuDNN's recurrent layers have no second derivative.
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), _without_cudnn():
        loss = loss_closure()
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise ValueError("loss_closure must return a scalar tensor that depends on the parameters")
        if not loss.isfinite():
            raise ValueError(f"the loss is not finite: {loss.item()}")
        return _flat(torch.autograd.grad(loss, inputs, create_graph=True, materialize_grads=True))


def _top_pair(product: Product, start: Tensor, tolerance: float) -> tuple[Tensor, Tensor]:
    """The Ritz values of the last pass, ascending, and the converged vector of the largest."""
    done = False

    def converged(tridiagonal: Tensor) -> bool:
        """Judges the previous step, the last whose residual the matrix holds."""
        nonlocal done
        if tridiagonal.shape[-1] > 5:  # fewer steps can settle inside a dense cluster below the top
            values, vectors = torch.linalg.eigh(tridiagonal[0, :-1, :-1])
            noise = 10 * torch.finfo(values.dtype).eps * values.abs().max()
            done = bool(
                (tridiagonal[0, -1, -2] * vectors[-1, -1]).abs() <= tolerance * values[-1].abs() + noise
            )
        return done

    for _ in range(_RESTARTS):
        basis, tridiagonal = lanczos(product, start, _BASIS_SIZE, converged)
        values, vectors = torch.linalg.eigh(tridiagonal[0])
        start = vectors[:, -1:].T @ basis[0]
        if done or len(values) < _BASIS_SIZE:
            return values, start[0]
        del basis
    raise RuntimeError(f"the top eigenvalue, near {values[-1]:.6g}, did not converge; raise the tolerance")
