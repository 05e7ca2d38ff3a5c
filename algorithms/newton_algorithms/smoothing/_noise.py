"""Noise distributions: how to draw them, and what their densities say about derivatives."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from newton_losses._core.arguments import check_choice, check_count, check_positive

Distribution = Literal["normal", "gumbel"]


@dataclass(frozen=True)
class Noise:
    """σε, with ε standard normal, or standard Gumbel less its mean so that it favours no cost."""

    distribution: Distribution
    sigma: float
    samples: int
    generator: torch.Generator | None
    antithetic: bool = False

    def __post_init__(self) -> None:
        check_choice("noise", self.distribution, ("normal", "gumbel"))
        check_positive("sigma", self.sigma)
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
            draws = -draws.clamp(margin, 1 - margin).log().neg().log() - float(np.euler_gamma)
        return draws.to(like.device)

    def score(self, epsilon: Tensor) -> Tensor:
        """−∂ log p(ε), so that ∇ E f(y + σε) = E[f · score] / σ."""
        return epsilon if self.distribution == "normal" else 1 - self.score_slope(epsilon)

    def score_slope(self, epsilon: Tensor) -> Tensor:
        """∂ score / ∂ε."""
        if self.distribution == "normal":
            return epsilon.new_ones(()).expand_as(epsilon)
        return (-epsilon - float(np.euler_gamma)).exp()

    def log_ratio(self, epsilon: Tensor, shift: Tensor) -> Tensor:
        """log p(ε − shift) − log p(ε) summed per problem: (samples, N) from (samples, N, m) and (N, m)."""
        if self.distribution == "normal":
            return project(epsilon, shift) - 0.5 * (shift * shift).sum(-1)
        return shift.sum(-1) - project(self.score_slope(epsilon), shift.expm1())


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
    return samples.reshape(len(samples), math.prod(batch), math.prod(samples.shape[1 + len(batch) :]))


def leave_one_out(samples: Tensor) -> Tensor:
    """Each sample less the mean of the others, which is independent of its noise."""
    count = len(samples)
    return samples if count == 1 else (samples - samples.mean(0)) * (count / (count - 1))
