"""sentence-transformers' trainer for rerankers."""

from collections.abc import Callable
from typing import Any

import sentence_transformers
import torch
from sentence_transformers.util import batch_to_device
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ._accumulation import AccumulatingTrainer
from ._criterion import IGNORED, Criterion, as_lists


class RerankingLoss(nn.Module):
    """A loss of scores, on a cross-encoder's logits for each query's list of texts."""

    def __init__(self, model: Any, loss: Callable[..., Tensor]) -> None:
        super().__init__()
        if model.num_labels != 1:
            raise ValueError(f"to rank lists the model needs num_labels=1; got {model.num_labels}")
        self.model, self.criterion = model, Criterion(loss)

    def forward(
        self, inputs: list[Any], labels: Any, prompt: str | None = None, task: str | None = None
    ) -> Tensor:
        if len(inputs) != 2 or isinstance(inputs[1][0], str) or not isinstance(labels, list):
            raise ValueError(
                "each row of the data set needs a query, a list of texts, and a list of `labels`"
            )
        for query, texts, grades in zip(*inputs, labels, strict=True):
            if len(texts) != len(grades):
                raise ValueError(f"the query {query!r} has {len(texts)} texts and {len(grades)} labels")
        grades = pad_sequence([x.float() for x in labels], batch_first=True, padding_value=IGNORED)
        real = grades != IGNORED
        pairs = [(inputs[0][row], inputs[1][row][item]) for row, item in real.nonzero().tolist()]
        tokens = batch_to_device(self.model.preprocess(pairs, prompt=prompt, task=task), grades.device)
        logits = self.model(tokens)["scores"]
        self.criterion.train(self.model.training)
        return self.criterion.on_lists(
            as_lists(logits.to(torch.promote_types(logits.dtype, torch.float32)), real), grades
        )

    def get_config_dict(self) -> dict[str, Any]:
        """For the model card."""
        return {"loss": repr(self.criterion.loss)}


class CrossEncoderTrainer(AccumulatingTrainer, sentence_transformers.CrossEncoderTrainer):
    """sentence-transformers' trainer of cross-encoders, whose `loss` may be a loss of scores.

    Each row of the data set holds a query, a list of texts of any length, and their `labels`. A loss that
    holds the model, as sentence-transformers' own do, is used as it is. Gradient accumulation gives the mean
    over all queries of a step, and checkpoints hold the loss's state.
    """

    def prepare_loss(self, loss: Any, model: nn.Module) -> nn.Module:
        return super().prepare_loss(loss if hasattr(loss, "model") else RerankingLoss(model, loss), model)

    def _counts(self, batch: dict[str, Any]) -> dict[str, int]:
        rows = batch.get("label", next(x for x in batch.values() if isinstance(x, list)))
        return {"rows": sum(not isinstance(row, Tensor) or bool((row != IGNORED).any()) for row in rows)}

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        count = self._counts(inputs)["rows"]
        loss = self._weighted(super().compute_loss(model, inputs), "rows", count, training=model.training)
        return (loss, {}) if return_outputs else loss
