"""What the losses on lists share: their options, and the checks of their arguments."""

import torch
from torch import Tensor, nn

from .._arguments import REDUCTIONS, check_choice, promote, reduce
from ._lists import Lists, check_mask
from ._methods import Method, Temperature, choose_method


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

    def _lists(self, scores: Tensor, mask: Tensor | None) -> Lists:
        return Lists(scores, mask, self._method(), self.temperature)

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

    def _reduced(self, scores: Tensor, labels: Tensor, mask: Tensor | None) -> Tensor:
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
