"""ZCA whitening as a normalisation layer."""

import torch
from torch import Tensor

from ..linalg import inv_sqrtm
from ..linalg._roots import check_root_options
from ._normalisation import LinearNormalisation


class ZCAWhitening(LinearNormalisation):
    """Decorrelates channels: y = weight ∘ (Σ + εI)^−½ (x − μ) + bias. A drop-in for `BatchNorm`.

    The input is (N, C) or (N, C, ...), and μ and Σ are taken over all axes but C. In `eval()` mode, running
    averages of μ and of the whitening matrix replace them.

    Args:
        channels: C.
        group_size: Whiten each run of this many channels separately; by default, all together.
        method: How to take the root; see `inv_sqrtm`. `"newton_schulz"` with `steps=5` is IterNorm.
        steps: See `inv_sqrtm`.
        backward: See `inv_sqrtm`.
        eps: The ridge ε.
        momentum: The newest batch's weight in the running averages.
        affine: Whether to learn `weight` and `bias`, one of each per channel.

    Examples:
        >>> y = ZCAWhitening(2)(torch.randn(500, 2) @ torch.tensor([[3.0, 2.0], [0.0, 1.0]]))
        >>> torch.allclose(y.T @ y / 500, torch.eye(2), atol=1e-3)
        True
    """

    running_whitening: Tensor

    def __init__(
        self,
        channels: int,
        *,
        group_size: int | None = None,
        method: str = "eigh",
        steps: int | None = None,
        backward: str = "exact",
        eps: float = 1e-4,
        momentum: float = 0.1,
        affine: bool = True,
    ) -> None:
        super().__init__(channels, channels if group_size is None else group_size, eps, momentum, affine)
        check_root_options(method, steps, backward)
        self.method, self.steps, self.backward = method, steps, backward
        groups = channels // self.group_size
        self.register_buffer("running_whitening", torch.eye(self.group_size).repeat(groups, 1, 1))

    def whitening_matrix(self, covariance: Tensor) -> Tensor:
        """(Σ + εI)^−½ for each group's covariance, (groups, d, d). Override it to whiten in another way."""
        return inv_sqrtm(
            covariance, method=self.method, steps=self.steps, ridge=self.eps, backward=self.backward
        )

    def _batch_map(self, covariance: Tensor) -> Tensor:
        whitening = self.whitening_matrix(covariance)
        self._track(self.running_whitening, whitening)
        return whitening

    def _running_map(self) -> Tensor:
        return self.running_whitening.clone()  # a later training batch must not alter what backward needs

    def extra_repr(self) -> str:
        return f"{self.channels}, group_size={self.group_size}, method={self.method!r}, eps={self.eps}"
