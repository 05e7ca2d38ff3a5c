"""ZCA whitening as a normalisation layer."""

from typing import Any

from torch import Tensor

from ..linalg import inv_sqrtm
from ..linalg._roots import check_root_options
from ._normalisation import LinearNormalisation

# Samples for each channel of a group, from which on a batch is whitened fully.
_ENOUGH_SAMPLES = 12


class ZCAWhitening(LinearNormalisation):
    """Decorrelates channels: y = weight ∘ (Σ + εI)^−½ (x − μ) + bias. A drop-in for `BatchNorm`.

    The input is (N, C) or (N, C, ...), and μ and Σ are taken over all axes but C. In `eval()` mode, running
    averages of μ and Σ replace them.

    Whitening by too few samples erases what tells them apart. So with n samples for a group of d channels,
    Σ's correlations are shrunk by `shrinkage`, in training and in evaluation alike.

    Args:
        channels: C.
        group_size: Whiten each run of this many channels separately; by default, all together.
        method: How to take the root; see `inv_sqrtm`. `"newton_schulz"` with `steps=5` is IterNorm.
        steps: See `inv_sqrtm`.
        backward: See `inv_sqrtm`.
        shrinkage: From 0, which whitens fully, to 1, which is `BatchNorm`. By default it rises from 0 at
            n = 12d to 1 at n = d; with `steps` it is 0, as published.
        eps: The ridge ε.
        momentum: The newest batch's weight in the running averages. None weights all batches alike.
        affine: Whether to learn `weight` and `bias`, one of each per channel.
        process_group: Take the statistics over this `torch.distributed` group.

    Examples:
        >>> import torch
        >>> y = ZCAWhitening(2)(torch.randn(500, 2) @ torch.tensor([[3.0, 2.0], [0.0, 1.0]]))
        >>> torch.allclose(y.T @ y / 500, torch.eye(2), atol=1e-3)
        True
    """

    def __init__(
        self,
        channels: int,
        *,
        group_size: int | None = None,
        method: str = "eigh",
        steps: int | None = None,
        backward: str = "exact",
        shrinkage: float | None = None,
        eps: float = 1e-4,
        momentum: float | None = 0.1,
        affine: bool = True,
        process_group: Any = None,
    ) -> None:
        super().__init__(
            channels, channels if group_size is None else group_size, eps, momentum, affine, process_group
        )
        check_root_options(method, steps, backward)
        self.method, self.steps, self.backward = method, steps, backward
        if shrinkage is not None and not 0 <= shrinkage <= 1:
            raise ValueError(f"shrinkage must be None or lie between 0 and 1; got {shrinkage!r}")
        self.shrinkage = 0.0 if shrinkage is None and steps is not None else shrinkage

    def whitening_matrix(self, covariance: Tensor) -> Tensor:
        """(Σ + εI)^−½ for each group's covariance, (groups, d, d). Override it to whiten in another way."""
        return inv_sqrtm(
            covariance, method=self.method, steps=self.steps, ridge=self.eps, backward=self.backward
        )

    def _shortfall(self, batch_size: Any) -> Any:
        """The default shrinkage, before it is held between 0 and 1."""
        return (_ENOUGH_SAMPLES - batch_size / self.group_size) / (_ENOUGH_SAMPLES - 1)

    def _kernel_options(self, batch_size: int) -> tuple[float, float, float] | None:
        is_plain = type(self) is ZCAWhitening and "whitening_matrix" not in vars(self)
        if not is_plain or self.method != "eigh" or self.backward != "exact":
            return None
        shrinkage = self._shortfall(batch_size) if self.shrinkage is None else self.shrinkage
        return float(self.eps), 1.0 - min(max(shrinkage, 0), 1), 0.0

    def _map(self, covariance: Tensor, batch_size: Tensor) -> Tensor:
        shrinkage: float | Tensor | None = self.shrinkage
        if shrinkage is None:
            shrinkage = self._shortfall(batch_size).clamp(0, 1)
        variances = covariance.diagonal(dim1=1, dim2=2).diag_embed()
        return self.whitening_matrix(covariance + (variances - covariance) * shrinkage)

    def _format_1_map(self, state: dict[str, Tensor], prefix: str) -> Tensor:
        return state.pop(f"{prefix}running_whitening")

    def extra_repr(self) -> str:
        return f"{self.channels}, group_size={self.group_size}, method={self.method!r}, eps={self.eps}"
