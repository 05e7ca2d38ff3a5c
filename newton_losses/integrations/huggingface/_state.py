"""Keeps the losses' state and parameters with a trainer's optimizer, and so out of the model."""

import copy
import zipfile
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from ..._core.archive import load_verified
from ._criterion import Criterion

_FORMAT_VERSION = 1


class StatefulTrainer(transformers.Trainer):
    """A trainer whose `loss` is a module, or a dict of them, with `Criterion`s somewhere inside."""

    loss: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._first_state: dict[str, Any] | None = None
        super().__init__(*args, **kwargs)
        self.add_callback(_LossGradients(self))

    def _criteria(self) -> nn.ModuleList:
        losses = self.loss if isinstance(self.loss, dict) else {"": self.loss}
        parts = (part for name in sorted(losses) for part in losses[name].modules())
        return nn.ModuleList(part for part in parts if isinstance(part, Criterion))

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self.model_init is not None:  # each trial of a search starts afresh, like its model
            if self._first_state is None:
                self._first_state = copy.deepcopy(self._criteria().state_dict())
            self._criteria().load_state_dict(self._first_state)
        return super().train(*args, **kwargs)

    # A callback is told neither which checkpoint is resumed, nor of a new one until it is complete.
    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        path = _state_path(output_dir, self.args.process_index)
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save({"format_version": _FORMAT_VERSION, "losses": self._criteria().state_dict()}, path)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is None:
            return
        # A process that has since joined takes the first one's. Another trainer's checkpoint has none.
        paths = [_state_path(checkpoint, process) for process in (self.args.process_index, 0)]
        if path := next(filter(Path.exists, paths), None):
            load_state(self._criteria(), path)


def _state_path(checkpoint: str, process: int) -> Path:
    return Path(checkpoint) / f"loss_state_{process}.pt"


def load_state(criteria: nn.ModuleList, path: Path) -> None:
    try:
        stored = load_verified(path.read_bytes())
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path} is damaged; resume from an earlier checkpoint") from error
    if stored["format_version"] != _FORMAT_VERSION:
        raise ValueError(f"{path} has format {stored['format_version']}; upgrade newton-losses to read it")
    if stored["losses"].keys() != criteria.state_dict().keys():
        raise ValueError(f"{path} holds the state of another loss; remove it to start this one afresh")
    criteria.load_state_dict(stored["losses"])


class _LossGradients(transformers.TrainerCallback):
    """Does for a loss's parameters, such as a learned temperature, what the trainer does for the model's."""

    def __init__(self, trainer: StatefulTrainer) -> None:
        self.trainer = trainer

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        for parameter in self.trainer._criteria().parameters():
            if parameter.requires_grad:
                gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad = self.trainer.accelerator.reduce(gradient, "mean")

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.trainer._criteria().zero_grad()
