"""The input of a sorting case, and the forward and backward pass that is timed on it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .timing import Case, Operation

Function = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Input:
    n: int
    batch: int = 100
    dtype: torch.dtype = torch.float32
    # "masked", "strided", or "in a model": the scores come from a layer that uses the threads.
    layout: str = ""

    def __str__(self) -> str:
        extras = [self.layout, "float64" if self.dtype == torch.float64 else ""]
        return ", ".join([f"{self.batch} × {self.n}", *filter(None, extras)])

    def draw(self) -> tuple[Tensor, Tensor, Tensor | None]:
        scores, labels = torch.randn(2, self.batch, self.n, dtype=self.dtype)
        scores = scores.mT.contiguous().mT if self.layout == "strided" else scores.clone()
        return scores, labels.argsort(), torch.rand(scores.shape) < 0.8 if self.layout == "masked" else None

    def step(self, function: Function, scores: Tensor) -> Operation:
        leaf = scores.detach().requires_grad_()
        cotangent = torch.randn_like(function(leaf))
        if self.layout != "in a model":
            return lambda: torch.autograd.grad(function(leaf), leaf, cotangent)
        features, layer = torch.randn(*scores.shape, 64), (torch.randn(64) / 8).requires_grad_()
        return lambda: torch.autograd.grad(function(features @ layer), layer, cotangent)

    def case(self, name: str, mine: Function, peer_name: str, peer: Function) -> Case:
        scores = self.draw()[0]
        return Case(f"{name}, {self}", self.step(mine, scores), peer_name, self.step(peer, scores))
