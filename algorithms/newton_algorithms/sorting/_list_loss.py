"""What the losses on lists share: their options, and the checks of their arguments."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from .._arguments import REDUCTIONS, check_choice, promote, reduce
from .._dispatch import fused, is_fusable
from ._lists import check_mask
from ._methods import Method, Temperature, choose_method

# Each list's loss (B,) and gradient (B, n), or None where only the definition can answer.
Found = tuple[np.ndarray, np.ndarray] | None
# The same as tensors, with a function from a weight for each list to Σ wᵢHᵢ.
Derivatives = tuple[Tensor, Tensor, Callable[[Tensor], Tensor]] | None


def masked(x: Tensor, mask: Tensor | None, fill: float = 0) -> Tensor:
    return x if mask is None else torch.where(mask, x, fill)


class ListLoss(nn.Module):
    """A loss for each list along the last axis. A temperature that is a `Parameter` is learned."""

    output_dims = 1

    def __init__(self, method: str, temperature: Temperature, distribution: str, reduction: str) -> None:
        super().__init__()
        choose_method(method, temperature, distribution)
        check_choice("reduction", reduction, REDUCTIONS)
        self.method, self.distribution, self.reduction = method, distribution, reduction
        if isinstance(temperature, Tensor) and not isinstance(temperature, nn.Parameter):
            self.register_buffer("temperature", temperature)
        else:
            self.temperature = temperature

    def extra_repr(self) -> str:
        return f"{self.method!r}, temperature={self.temperature}, distribution={self.distribution!r}"

    def _method(self) -> Method:
        return choose_method(self.method, self.temperature, self.distribution)

    def _check(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Return the labels, shaped like the scores."""
        if labels.shape != scores.shape:
            raise ValueError(
                f"labels have shape {tuple(labels.shape)}, but scores have {tuple(scores.shape)}"
            )
        return labels

    def _arguments(
        self, scores: Tensor, labels: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None, torch.dtype]:
        scores, dtype = promote("scores", scores)
        if scores.ndim == 0:
            raise ValueError("scores must have an axis for the list; got a scalar")
        if not isinstance(labels, Tensor) or labels.is_complex():
            raise TypeError(
                f"labels must be a real torch.Tensor; got {getattr(labels, 'dtype', type(labels))}"
            )
        return scores, self._check(scores, labels), check_mask(mask, scores), dtype

    def _losses(self, scores: Tensor, labels: Tensor, mask: Tensor | None) -> Tensor:
        """The losses (B,) of non-empty lists (B, n)."""
        raise NotImplementedError

    def _on_host(self, scores: Tensor, labels: Tensor, mask: Tensor | None, gradient: bool) -> Found:
        """What the kernels find for non-empty lists (..., n) on the CPU."""
        return None

    def _reduced(self, scores: Tensor, labels: Tensor, mask: Tensor | None) -> Tensor:
        gradient, shape = scores.requires_grad and torch.is_grad_enabled(), scores.shape
        found = self._on_host(scores, labels, mask, gradient) if is_fusable(scores) and all(shape) else None
        if found is None:
            return self._defined(scores, labels, mask)
        (losses, gradients), each = found, self.reduction == "none"
        share = 1 / len(losses) if self.reduction == "mean" else 1
        loss = torch.from_numpy(losses.reshape(shape[:-1]) if each else np.asarray(losses.sum() * share))

        def pull_back(by_loss: Tensor) -> Tensor:
            if each:
                return torch.from_numpy(gradients).view(shape) * by_loss.unsqueeze(-1)
            return torch.from_numpy(gradients.reshape(shape) * (by_loss.item() * share))

        return fused(scores, lambda _: (loss, pull_back), lambda x: self._defined(x, labels, mask))

    def _defined(self, scores: Tensor, labels: Tensor, mask: Tensor | None) -> Tensor:
        if scores.numel() == 0:
            return reduce(scores.sum(-1), self.reduction)
        if scores.ndim == 2:
            return reduce(self._losses(scores, labels, mask), self.reduction)
        flat = (-1, scores.shape[-1])
        losses = self._losses(
            scores.reshape(flat), labels.reshape(flat), None if mask is None else mask.reshape(flat)
        )
        return reduce(losses.reshape(scores.shape[:-1]), self.reduction)

    def forward(self, scores: Tensor, labels: Tensor, mask: Tensor | None = None) -> Tensor:
        """Score lists (..., n). A higher label asks for a higher score; `mask` is True for real items."""
        scores, labels, mask, dtype = self._arguments(scores, labels, mask)
        loss = self._reduced(scores, labels, mask)
        return loss if loss.dtype == dtype else loss.to(dtype)
