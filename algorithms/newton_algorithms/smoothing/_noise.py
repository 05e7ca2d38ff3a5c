"""Noise distributions: how to draw them, and what their densities say about derivatives."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from newton_losses._core.arguments import check_choice, check_count, check_positive
from newton_losses._core.torch_private import is_concrete

Distribution = Literal["normal", "gumbel"]

_GUMBEL_MEAN = float(np.euler_gamma)


@dataclass(frozen=True)
class Noise:
    """σε, with ε standard normal, or standard Gumbel less its mean so that it favours no cost.

    An input y becomes y ± σε, by `sign`. Under multiplicative noise it becomes y · exp(±σε − σ²/2), which is
    additive noise on log |y|.
    """

    distribution: Distribution
    sigma: float | Tensor
    samples: int
    generator: torch.Generator | None
    multiplicative: bool = False
    antithetic: bool = False
    sign: int = 1

    def __post_init__(self) -> None:
        check_choice("noise", self.distribution, ("normal", "gumbel"))
        if not isinstance(self.sigma, Tensor):
            check_positive("sigma", self.sigma)
        elif self.sigma.requires_grad:
            raise ValueError("sigma gets no gradient; detach it")
        elif is_concrete(self.sigma) and not ((self.sigma >= 0) & (self.sigma < math.inf)).all():
            raise ValueError("every entry of sigma must be finite and at least 0")
        check_count("samples", self.samples)
        if self.generator is not None and not isinstance(self.generator, torch.Generator):
            raise TypeError(f"generator must be a torch.Generator; got {type(self.generator).__name__}")

    def draw(self, like: Tensor) -> Tensor:
        """ε of shape (samples, *like.shape). Antithetic samples come in pairs of opposite quantiles."""
        shape = (-(-self.samples // 2) if self.antithetic else self.samples, *like.shape)
        device = like.device if self.generator is None else self.generator.device
        is_normal = self.distribution == "normal"
        draws = (torch.randn if is_normal else torch.rand)(
            shape, dtype=like.dtype, device=device, generator=self.generator
        )
        if self.antithetic:
            draws = torch.cat([draws, -draws if is_normal else 1 - draws])[: self.samples]
        if not is_normal:
            margin = torch.finfo(like.dtype).eps / 2
            draws = draws.clamp(margin, 1 - margin).log_().neg_().log_().neg_().sub_(_GUMBEL_MEAN)
        return draws if self.generator is None else draws.to(like.device)

    def perturb(self, y: Tensor, epsilon: Tensor) -> tuple[Tensor, Tensor | None]:
        """The perturbed inputs, and their derivative by y unless it is 1."""
        sigma = self._sigma(y)
        if self.multiplicative:
            factors = (self.sign * sigma * epsilon - sigma * sigma / 2).exp()
            return y * factors, factors
        if isinstance(sigma, Tensor):
            return y.addcmul(epsilon, sigma, value=self.sign), None
        return y.add(epsilon, alpha=self.sign * sigma), None

    def inverse_scale(self, y: Tensor) -> Tensor:
        """The change of ε that matches a unit of `displacement`. Zero where noise cannot move y.

        It broadcasts to y.
        """
        y = y.detach()
        if not self.multiplicative and not isinstance(self.sigma, Tensor) and is_finite(y):
            return _reciprocal(self.sign * self.sigma, y.dtype)
        scale = self.sign * self._sigma(y) * (y if self.multiplicative else torch.ones_like(y))
        return (1 / scale).nan_to_num(0.0, 0.0, 0.0) * (y.abs() < math.inf)

    def displacement(self, y: Tensor) -> Tensor:
        """Zero, with the first derivative of `y`, and linear in the variable to which the noise is added."""
        shift, fixed = displacement(y), y.detach()
        if not self.multiplicative:
            return shift
        is_movable = (fixed != 0) & fixed.isfinite()
        base = fixed.where(is_movable, 1)
        return (base * (shift / base).log1p()).where(is_movable, shift)

    def displacement_curvature(self, y: Tensor, gradient: Tensor) -> Tensor | None:
        """What the second derivative of `displacement` adds to a Hessian's diagonal."""
        return (-gradient / y).nan_to_num(0.0, 0.0, 0.0) if self.multiplicative else None

    def _sigma(self, y: Tensor) -> float | Tensor:
        if not isinstance(self.sigma, Tensor):
            return self.sigma
        shape = self.sigma.shape
        if len(shape) > y.dim() or any(
            a not in (1, b) for a, b in zip(shape[::-1], y.shape[::-1], strict=False)
        ):
            raise ValueError(
                f"sigma of shape {tuple(shape)} does not broadcast to the input's {tuple(y.shape)}"
            )
        return self.sigma.to(y)

    def score(self, epsilon: Tensor) -> Tensor:
        """−∂ log p(ε), so that ∇ E f(y + σε) = E[f · score] / σ."""
        return epsilon if self.distribution == "normal" else 1 - self.score_slope(epsilon)

    def score_slope(self, epsilon: Tensor) -> Tensor:
        """∂ score / ∂ε."""
        if self.distribution == "normal":
            return epsilon.new_ones(()).expand_as(epsilon)
        return (-epsilon - _GUMBEL_MEAN).exp()

    def log_ratio(self, epsilon: Tensor, shift: Tensor) -> Tensor:
        """log p(ε − shift) − log p(ε) summed per problem: (samples, N) from (samples, N, m) and (N, m)."""
        if self.distribution == "normal":
            return project(epsilon, shift) - 0.5 * (shift * shift).sum(-1)
        return shift.sum(-1) - project(self.score_slope(epsilon), shift.expm1())


@lru_cache(maxsize=32)
def _reciprocal(scale: float, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):  # autograd may save it
        return (1 / torch.tensor(scale, dtype=dtype, device="cpu")).nan_to_num(0.0, 0.0, 0.0)


def is_finite(y: Tensor) -> bool:
    """Whether `y` is known to be finite, without waiting for a device."""
    return y.is_cpu and is_concrete(y) and math.isfinite(y.sum().item())


def project(samples: Tensor, rows: Tensor) -> Tensor:
    """⟨samples[s, n], rows[n]⟩. A plain product, since autocast would round a matrix product."""
    return (samples * rows).sum(-1)


def displacement(y: Tensor) -> Tensor:
    """Zero, with the derivative of `y`. An infinite entry, which noise cannot move, has none."""
    finite = y.nan_to_num(posinf=0.0, neginf=0.0)
    return finite - finite.detach()


def only_movable(gradient: Tensor, y: Tensor) -> Tensor:
    """A gradient by `displacement(y)`, as a gradient by `y`."""
    return gradient.reshape(y.shape) * (y.abs() < math.inf)


def by_problem(samples: Tensor, batch: torch.Size) -> Tensor:
    """(samples, *batch, ...) as (samples, N, the rest)."""
    count, *shape = samples.shape
    return samples.reshape(count, math.prod(batch), math.prod(shape[len(batch) :]))


def leave_one_out(samples: Tensor) -> Tensor:
    """Each sample less the mean of the others, which is independent of its noise."""
    count = len(samples)
    return samples if count == 1 else (samples - samples.mean(0)) * (count / (count - 1))
