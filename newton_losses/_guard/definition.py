"""The spike guard's rule and its state."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._scalars import TINY, Condition, Scalar, Window, as_tensor, is_finite, maximum, push, read, where

WINDOW = 64
WARM_UP = 8
_SPIKE_FACTOR = 20.0
USUAL_DEVIATIONS = 8.0
# In a smaller batch one honest row can be the whole norm, so it is judged as if the batch had this size.
_SMALL_BATCH = 25
_FEW_OUTPUTS = 16

_EMPTY = (math.inf,) * WINDOW


def allowances(count: int, outputs: int) -> tuple[float, float]:
    """How far a batch's size may exceed a calm one's: in any case, and for each unit of excess loss."""
    factor = _SPIKE_FACTOR * max(1.0, _SMALL_BATCH / count) ** 0.5
    # One event among many numbers raises their root mean square by this much more than their mean.
    return factor, (count * max(1.0, outputs / _FEW_OUTPUTS)) ** 0.5


class Screened(NamedTuple):
    """A batch after the guard: the arguments of `Guard.screen`, with any spike in the rows capped.

    Attributes:
        finite: Whether the total is. If not, the rows are unchanged.
        usable: Whether a running state may learn from the batch.
        guard: After it has done so.
    """

    rows: Tensor
    total: Scalar
    loss: Scalar
    finite: Condition
    usable: Condition
    guard: "Guard"


class Guard(NamedTuple):
    """The latest batches that had a finite gradient other than zero. Infinity stands for none.

    Attributes:
        sizes: The root mean square of each batch's ‖gᵢ‖.
        losses: Each batch's mean loss.
    """

    sizes: Window = _EMPTY
    losses: Window = _EMPTY

    def screen(
        self, rows: Tensor, unit: Scalar, total: Scalar, loss: Scalar, count: int, *, blind: bool
    ) -> Screened:
        """Judge `count` samples by their `total` ‖gᵢ‖² and mean `loss`. Here, gᵢ is `unit · rows`."""
        size, finite = (total / count) ** 0.5, is_finite(total)
        bound = where(finite, self._row_bound(size, loss, count, rows.shape[1]) / unit, math.inf)
        if (bound < math.inf) is not False:
            rows = _cap_rows(rows, bound, blind=blind)
        usable = finite & (total > 0) & is_finite(loss)
        after = Guard(push(self.sizes, size, usable), push(self.losses, loss, usable))
        return Screened(rows, total, loss, finite, usable, after)

    def _row_bound(self, size: Scalar, loss: Scalar, count: int, outputs: int) -> Scalar:
        """The norm at which to cap a batch's `count` rows of `outputs`. Infinite unless it is a spike."""
        factor, concentration = allowances(count, outputs)
        if isinstance(size, float) and isinstance(self.sizes, tuple) and size <= factor * min(self.sizes):
            return math.inf  # nearly every batch ends here
        calm_size, excess = self._against_calm(loss, size.device if isinstance(size, Tensor) else "cpu")
        is_spike = size > calm_size * maximum(concentration * excess, factor)
        return where(is_spike, calm_size * count**0.5, math.inf)

    def _against_calm(self, loss: Scalar, device: torch.device | str) -> tuple[Scalar, Scalar]:
        """The size of a calm batch, and how far `loss` is from a calm batch's, relative to that.

        The calm batches are the quarter with the smallest gradients. An offset can inflate their loss, but
        not its deviation, so that limits it.
        """
        sizes, losses = as_tensor(self.sizes, device), as_tensor(self.losses, device)
        seen = sizes.isfinite().sum()
        sizes, order = sizes.sort(stable=True)
        calm = 4 * torch.arange(WINDOW, device=device) < seen
        calm_losses = torch.where(calm, losses[order], math.nan)
        centre = calm_losses.nanmedian()
        height = centre.abs().minimum(USUAL_DEVIATIONS * (calm_losses - centre).abs().nanmedian())
        excess = read((loss - centre).abs() / (height + TINY))
        known = (read(seen) >= WARM_UP) & is_finite(excess)
        return where(known, read(torch.where(calm, sizes, 0).amax()), math.inf), excess

    def largest_size(self, device: torch.device) -> Scalar:
        """Infinite until the window is full."""
        return max(self.sizes) if isinstance(self.sizes, tuple) else read(self.sizes.to(device).amax())

    def pack(self) -> Tensor:
        # Zeros for none, since tools that check or average a state dict stumble over infinity.
        return torch.cat([as_tensor(window, "cpu") for window in self]).nan_to_num(0.0, 0.0, 0.0)

    @classmethod
    def unpack(cls, packed: Tensor) -> "Guard":
        windows = packed.view(2, WINDOW)
        return cls._make(map(tuple, torch.where(windows[0] > 0, windows, math.inf).tolist()))


def _cap_rows(rows: Tensor, bound: Scalar, *, blind: bool) -> Tensor:
    """Shorten the rows whose norm exceeds `bound`.

    A guard that is `blind` to the loss would take a confident model's mistake for a spike. So it spares the
    rows that fit in float16, as a mistake's does even after a GradScaler has multiplied it.
    """
    norms = torch.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=torch.float64)
    spikes = norms > bound
    if blind:
        spikes &= rows.abs().amax(1, keepdim=True) > torch.finfo(torch.float16).max
    return rows * torch.where(spikes, bound / norms, 1.0).to(torch.promote_types(rows.dtype, torch.float32))
