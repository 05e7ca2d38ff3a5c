"""Makes the accumulated gradient that of one mean over all of a step's samples."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ._state import StatefulTrainer


class AccumulatingTrainer(StatefulTrainer):
    """Weights each micro-batch by its samples, which the trainer's own count of labels is not."""

    loss_is_scaled_for_ga = True

    def _counts(self, batch: dict[str, Any]) -> dict[str, int]:
        """How many samples `batch` has, for each thing that a sample may turn out to be."""
        raise NotImplementedError

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: Any) -> tuple[list, Any]:
        batches, items = super().get_batch_samples(epoch_iterator, num_batches, device)
        counts = [self._counts(batch) for batch in batches]
        units = counts[0] if counts else ()
        self._totals = {unit: self._mean_over_processes(sum(x[unit] for x in counts)) for unit in units}
        return batches, items

    def _weighted(self, mean: Tensor, unit: str, count: float, *, training: bool) -> Tensor:
        """A micro-batch's part of the step's loss, from its `mean` over `count` samples."""
        mean = mean if count else mean.nan_to_num()
        return mean * (count / (self._totals[unit] or 1)) if training else mean

    def _mean_over_processes(self, count: float) -> float:
        if self.accelerator.num_processes == 1:
            return count
        return self.accelerator.reduce(torch.tensor(float(count), device=self.args.device), "mean").item()
