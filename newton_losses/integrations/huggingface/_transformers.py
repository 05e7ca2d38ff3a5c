"""transformers' `Trainer`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ._accumulation import AccumulatingTrainer
from ._criterion import IGNORED, Criterion, as_lists


class Trainer(AccumulatingTrainer):
    """`transformers.Trainer`, with `loss(logits, labels)` in place of the model's own loss.

    The `labels` are class indices, shaped like the logits without their last axis, or a grade for each logit.
    A model with one output ranks lists: give it inputs (lists, items, tokens) and labels (lists, items). A
    label of −100 is padding. Gradient accumulation gives the mean over all samples of a step, and checkpoints
    hold the loss's state.

    Args:
        loss: Any mean loss, wrapped in `NewtonLoss` or not. The other arguments are `transformers.Trainer`'s.
    """

    def __init__(self, *args: Any, loss: Callable[..., Tensor], **kwargs: Any) -> None:
        criterion = Criterion(loss)
        super().__init__(*args, **kwargs)
        if self.compute_loss_func is not None or self.label_smoother is not None:
            raise ValueError(
                "`loss` takes the place of compute_loss_func and label_smoothing_factor; drop them"
            )
        self.loss = criterion.to(self.args.device)
        generates = hasattr(self.model, "can_generate") and self.model.can_generate()
        self._is_causal = generates and not getattr(self.model.config, "is_encoder_decoder", False)
        self._takes_lists = any(type(x).__name__.endswith("ForMultipleChoice") for x in self.model.modules())

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(*args, **kwargs)
        if is_new and (learned := [p for p in self.loss.parameters() if p.requires_grad]):
            optimizer.add_param_group({"params": learned, "weight_decay": 0.0})
        return optimizer

    def _labels(self, batch: dict[str, Any]) -> Tensor:
        """The label of each position's logits."""
        if "labels" not in batch:
            raise ValueError(f"the loss needs `labels` in each batch, which has only {', '.join(batch)}")
        if not self._is_causal:
            return batch["labels"]
        # A causal language model predicts the next token.
        return batch.get("shift_labels", nn.functional.pad(batch["labels"][..., 1:], (0, 1), value=IGNORED))

    def _counts(self, batch: dict[str, Any]) -> dict[str, int]:
        real = self._labels(batch) != IGNORED
        return {"labels": int(real.sum()), "lists": int(real.any(-1).sum())}

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        labels, counts = self._labels(inputs), self._counts(inputs)
        features = {name: x for name, x in inputs.items() if name not in ("labels", "shift_labels")}
        real = labels != IGNORED
        logits = self._logits(model, features, real)
        self.loss.train(model.training)
        if logits.shape[:-1] == labels.shape or logits.ndim == labels.ndim == 1:
            unit, mean = "labels", self.loss(logits[real], labels[real])
        elif logits.shape == labels.shape:
            unit, mean = "lists", self.loss.on_lists(logits.flatten(0, -2), labels.flatten(0, -2))
        else:
            raise ValueError(
                f"labels {tuple(labels.shape)} do not fit logits {tuple(logits.shape)}: they must be class "
                "indices, without the logits' last axis, or one label for each logit"
            )
        loss = self._weighted(mean, unit, counts[unit], training=model.training)
        return (loss, {"logits": logits}) if return_outputs else loss

    def _logits(self, model: nn.Module, features: dict[str, Any], real: Tensor) -> Tensor:
        """The model's logits. Where it has one output, they are shaped into lists."""
        tokens = features.get("input_ids")
        if tokens is not None and tokens.ndim == 3 and not self._takes_lists:
            items = real if real.shape == tokens.shape[:2] else real.new_ones(tokens.shape[:2])
            logits = _run(model, {name: x[items] for name, x in features.items()})
            if logits.shape[1:] != (1,):
                raise ValueError(
                    f"to rank lists the model needs num_labels=1; got logits {tuple(logits.shape)}"
                )
            return as_lists(logits, items)
        logits = _run(model, features)
        if logits.shape[-1] != 1:
            return logits
        if self.loss.ranks_lists and (real.ndim == 1 or real.shape[-1] == 1):
            raise ValueError(
                f"logits {tuple(logits.shape)} with labels {tuple(real.shape)} give each list one item, "
                "and so no order. Shape the inputs (lists, items, tokens), and the labels (lists, items)."
            )
        if logits.numel() == real.numel():
            return logits.reshape(real.shape)
        return as_lists(logits, real) if logits.numel() == real.sum() else logits


def _run(model: nn.Module, features: dict[str, Any]) -> Tensor:
    outputs = model(**features)
    if isinstance(outputs, dict):
        return outputs["logits"]
    return outputs if isinstance(outputs, Tensor) else outputs[0]
