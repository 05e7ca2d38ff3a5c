"""PCA denoising as a normalisation layer."""

from typing import Any

from torch import Tensor

from .._core.arguments import check_choice
from ..linalg._eigh import BACKWARDS, top_projector
from ._normalisation import LinearNormalisation


class PCADenoising(LinearNormalisation):
    """Standardises channels and drops their weakest components: y = weight ∘ P (x − μ)/σ + bias.

    P projects on the top eigenvectors of the channels' correlation matrix. The input is (N, C) or
    (N, C, ...), as for `BatchNorm`. In `eval()` mode, running averages of μ and of the covariance serve.

    Args:
        channels: C.
        rank: How many components to keep; or, as a float below 1, the fraction of the variance to keep.
        backward: The gradient of the eigenvectors; see `eigh`.
        eps: Added to the variances.
        momentum: The newest batch's weight in the running averages. None weights all batches alike.
        affine: Whether to learn `weight` and `bias`, one of each per channel.
        process_group: Take the statistics over this `torch.distributed` group.

    Examples:
        >>> import torch
        >>> y = PCADenoising(4, rank=2)(torch.randn(100, 4))
        >>> int(torch.linalg.matrix_rank(y))
        2
    """

    def __init__(
        self,
        channels: int,
        rank: int | float,
        *,
        backward: str = "exact",
        eps: float = 1e-4,
        momentum: float | None = 0.1,
        affine: bool = True,
        process_group: Any = None,
    ) -> None:
        super().__init__(channels, channels, eps, momentum, affine, process_group)
        if not (0 < rank < 1 if isinstance(rank, float) else 1 <= rank <= channels):
            raise ValueError(f"rank must be an integer from 1 to {channels} or a float below 1; got {rank!r}")
        check_choice("backward", backward, BACKWARDS)
        self.rank, self.backward = rank, backward

    def _map(self, covariance: Tensor, batch_size: Tensor) -> Tensor:
        scale = (covariance.diagonal(dim1=-2, dim2=-1).unsqueeze(-2) + self.eps).rsqrt()
        return top_projector(covariance * (scale * scale.mT), self.rank, self.backward) * scale

    def _kernel_options(self, batch_size: int) -> tuple[float, float, float] | None:
        is_plain = type(self) is PCADenoising and self.backward == "exact"
        return (float(self.eps), 1.0, float(self.rank)) if is_plain else None

    def _format_1_map(self, state: dict[str, Tensor], prefix: str) -> Tensor:
        projector, variance = (state.pop(f"{prefix}running_{name}") for name in ("projector", "var"))
        return (projector * (variance + self.eps).rsqrt()).unsqueeze(0)

    def extra_repr(self) -> str:
        return f"{self.channels}, rank={self.rank}, eps={self.eps}"
