"""sentence-transformers' trainer for embedding models."""

from collections.abc import Callable, Iterable
from typing import Any

import sentence_transformers
import torch
from torch import Tensor, nn

from ..._core.arguments import check_positive
from ._criterion import Criterion
from ._state import StatefulTrainer


class SimilarityLoss(nn.Module):
    """A loss of scores, on the scaled cosines from the first text column to the others.

    Without labels, each query ranks all texts of the batch, and its own text in the second column is the
    relevant one. With a label for each pair, the batch is one list. With a label for each other column, each
    query ranks its own texts.

    Args:
        model: The `SentenceTransformer`.
        loss: Any mean loss, wrapped in `NewtonLoss` or not.
        scale: The factor on the cosines.
    """

    def __init__(self, model: nn.Module, loss: Callable[..., Tensor], *, scale: float = 20.0) -> None:
        super().__init__()
        check_positive("scale", scale)
        self.model, self.criterion, self.scale = model, Criterion(loss), scale

    def forward(self, sentence_features: Iterable[dict[str, Tensor]], labels: Tensor | None) -> Tensor:
        columns = [self.model(features)["sentence_embedding"] for features in sentence_features]
        if len(columns) < 2:
            raise ValueError("the data set needs a column of queries, and at least one of texts to rank")
        vectors = torch.stack(columns)
        vectors = nn.functional.normalize(
            vectors.to(torch.promote_types(vectors.dtype, torch.float32)), dim=-1
        )
        queries, texts = self.scale * vectors[0], vectors[1:]
        self.criterion.train(self.model.training)
        if labels is None:
            scores = queries @ texts.flatten(0, 1).T
            return self.criterion.on_lists(scores, torch.eye(*scores.shape, device=scores.device))
        scores = (queries * texts).sum(-1).T
        if len(texts) == 1 and labels.numel() == len(queries):
            return self.criterion.on_lists(scores.T, labels.view(1, -1))
        if labels.shape != scores.shape:
            raise ValueError(
                f"each row needs a label for each of its {len(texts)} texts; got labels {tuple(labels.shape)}"
            )
        return self.criterion.on_lists(scores, labels)

    def get_config_dict(self) -> dict[str, Any]:
        """For the model card."""
        return {"loss": repr(self.criterion.loss), "scale": self.scale}


class SentenceTransformerTrainer(StatefulTrainer, sentence_transformers.SentenceTransformerTrainer):
    """sentence-transformers' trainer, whose `loss` may be a loss of scores, for a `SimilarityLoss` to apply.

    A loss that holds the model, as sentence-transformers' own do, is used as it is. Checkpoints hold the
    state of every `SimilarityLoss`.
    """

    def prepare_loss(self, loss: Any, model: nn.Module) -> nn.Module:
        return super().prepare_loss(loss if hasattr(loss, "model") else SimilarityLoss(model, loss), model)
