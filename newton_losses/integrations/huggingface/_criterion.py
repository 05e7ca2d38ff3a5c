"""The user's loss, as the trainers call it."""

from collections.abc import Callable

from torch import Tensor, nn

from ..._contract import own_reduction
from ..._loss import NewtonLoss

IGNORED = -100  # Hugging Face's label for padding


class Criterion(nn.Module):
    """Holds a mean loss of `(scores, labels)`, be it a function or a module.

    Attributes:
        ranks_lists: Whether the loss says that it scores a whole list.
    """

    def __init__(self, loss: Callable[..., Tensor]) -> None:
        super().__init__()
        if not callable(loss) or isinstance(loss, type):
            raise TypeError(f"loss must be a function or an instance of a loss; got {loss!r}")
        if (reduction := own_reduction(loss)) in ("sum", "none"):
            raise ValueError(f"a Hugging Face trainer needs a loss with reduction='mean'; got {reduction!r}")
        self.loss = loss
        inner = loss.loss_fn if isinstance(loss, NewtonLoss) else loss
        self.ranks_lists = getattr(inner, "output_dims", None) == 1

    def forward(self, scores: Tensor, labels: Tensor, **padding: Tensor) -> Tensor:
        if isinstance(self.loss, NewtonLoss) and self.loss._stepper.group.shared and scores.requires_grad:
            # The wrapper weights each process by its samples, and so does the trainer. Once is enough.
            counts = self.loss._stepper.group.counts(scores.new_empty(len(scores), 0))
            factor = sum(counts) / len(counts) / max(len(scores), 1)
            scores = scores.clone()
            scores.register_hook(lambda gradient: gradient * factor)
        return self.loss(scores, labels, **padding)

    def on_lists(self, scores: Tensor, labels: Tensor) -> Tensor:
        """The mean over lists (B, n), whose padding is labelled `IGNORED`."""
        if self.ranks_lists and scores.shape[1] == 1:  # an epoch's last batch may leave nothing to order
            scores, labels = (
                nn.functional.pad(scores, (0, 1)),
                nn.functional.pad(labels, (0, 1), value=IGNORED),
            )
        mask = labels != IGNORED
        if mask.all():
            return self(scores, labels)
        rows = mask.any(1)
        return self(scores[rows], labels.masked_fill(~mask, 0)[rows], mask=mask[rows])


def as_lists(scores: Tensor, real: Tensor) -> Tensor:
    """Put one score at each true place of `real`, in order, and `IGNORED` at the others."""
    return scores.new_full(real.shape, IGNORED).masked_scatter(real, scores)
