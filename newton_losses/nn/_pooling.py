"""Second-order pooling of feature maps."""

import math
from functools import partial

import torch
from torch import Tensor, nn

from .._core.arguments import check_choice, promote
from .._core.eager import apply
from .._core.precision import product, without_autocast
from .._core.torch_private import is_concrete
from ..linalg import inv_sqrtm, sqrtm
from ..linalg._roots import METHODS, check_root_options
from ..linalg._symmetric import is_graded
from ._finite import on_finite
from ._moments import Moments

_MOST_DROPPED = 0.5  # survivors are scaled up, and a higher rate overflows half-precision gradients


class CovariancePooling(nn.Module):
    """Maps (N, C, ...) to the upper triangle of the square root of each sample's channel covariance.

    The output is (N, C(C+1)/2), row by row. The covariance is centred, and divided by the number of
    positions. With fewer positions than channels, only a matrix of the smaller size is decomposed.

    Args:
        method: `"eigh"` (MPN-COV), `"halley"` (Halley-SVD with `steps=8`) or `"newton_schulz"` (iSQRT-COV
            with `steps=5`); see `sqrtm`. `"dropcov"` (Wang et al., 2022) takes no root, and drops channels
            adaptively in training. It returns float32 for float16 input, whose covariances can overflow.
        steps: See `sqrtm`.
        backward: See `sqrtm`.

    Examples:
        >>> x = torch.tensor([[[3.0, -3.0, 3.0, -3.0], [1.0, 1.0, -1.0, -1.0]]])
        >>> CovariancePooling()(x).tolist()
        [[3.0, 0.0, 1.0]]
    """

    def __init__(self, method: str = "eigh", *, steps: int | None = None, backward: str = "exact") -> None:
        super().__init__()
        check_choice("method", method, (*METHODS, "dropcov"))
        if method != "dropcov":
            check_root_options(method, steps, backward)
        elif steps is not None or backward != "exact":
            raise ValueError("'dropcov' takes no root, so steps and backward do not apply to it")
        self.method, self.steps, self.backward = method, steps, backward
        self.attention = nn.Parameter(torch.empty(3).uniform_(-0.5, 0.5)) if method == "dropcov" else None

    def forward(self, x: Tensor) -> Tensor:
        x, dtype = promote("the input", x)
        if x.ndim < 3 or 0 in x.shape[1:]:
            raise ValueError(f"the input must have shape (N, C, positions...); got {tuple(x.shape)}")
        x = x.flatten(2)
        channels, positions = x.shape[1:]
        with without_autocast(x):
            means = x.mean(-1, keepdim=True)
            x = x - means
            if self.attention is not None:
                x = self._drop(x, means, self.attention) if self.training else x
                pooled = apply(Moments, x)[1] / positions
                dtype = torch.float32 if dtype == torch.float16 else dtype
            elif 1 < positions <= channels and self.backward == "exact" and _has_one_scale(x):
                pooled = self._root_from_gram(x)
            else:
                root = partial(sqrtm, method=self.method, steps=self.steps, backward=self.backward)
                pooled = on_finite(root, apply(Moments, x)[1] / positions)
        rows, columns = torch.triu_indices(channels, channels, device=x.device)
        return pooled.flatten(1).gather(1, (rows * channels + columns).expand(len(x), -1)).to(dtype)

    def _root_from_gram(self, x: Tensor) -> Tensor:
        """(XXᵀ)^½ = X (XᵀX)^−½ Xᵀ, which also holds for each truncated iteration."""
        channels, positions = x.shape[1:]
        # This reflection keeps XXᵀ, and removes the null vector that centring gave XᵀX.
        x = x[..., 1:] - x[..., :1] / (1 + math.sqrt(positions))
        size = torch.linalg.matrix_norm(x.detach(), keepdim=True)
        x = x / size.where(size > 0, 1.0)
        ridge = torch.finfo(x.dtype).eps ** 2  # negligible beside a trace of 1, but admits singular input
        inverse = inv_sqrtm(product(x.mT, x) / channels, method=self.method, steps=self.steps, ridge=ridge)
        return product(x, inverse * (size / math.sqrt(positions * channels)), x.mT)

    @staticmethod
    def _drop(x: Tensor, means: Tensor, attention: Tensor) -> Tensor:
        """Scale channels by their attention, and drop more of them the less it follows their correlation."""
        weights = (
            nn.functional.conv1d(means.mT, attention.to(x.dtype).view(1, 1, 3), padding=1).softmax(-1).mT
        )
        x = x * (1 + weights)
        row_sums = x.detach() @ x.detach().sum(1, keepdim=True).mT
        agreement = nn.functional.cosine_similarity(weights.detach(), row_sums, dim=1).mean()
        rate = (1 - 10 / math.log2(max(x.shape[1], 2)) * agreement).clamp(0, _MOST_DROPPED)
        return x * ((torch.rand_like(means) >= rate) / (1 - rate))

    def extra_repr(self) -> str:
        return f"{self.method!r}, steps={self.steps}"


def _has_one_scale(x: Tensor) -> bool:
    """Whether the channels are known to be finite, with none so large that XᵀX would lose the others."""
    if not is_concrete(x):
        return False
    squares = torch.linalg.vector_norm(x.detach(), dim=-1).square()
    largest = squares.amax(-1)
    # XᵀX has one eigenvalue for each position, and these come from the largest channels.
    least = squares.kthvalue(x.shape[1] - x.shape[2] + 2, dim=-1).values
    return bool(largest.isfinite().all()) and not is_graded(torch.stack([least, largest], -1))
