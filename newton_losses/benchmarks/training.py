"""The one training loop."""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import NewtonLoss
from . import processes
from .storage import load_checkpoint, save_checkpoint
from .task import Run, Task, Training, merit


def checkpoint_path(folder: Path, run: Run) -> Path:
    return folder / f"checkpoint-{run.key}.pt"


def train(
    task: Task, training: Training, folder: Path | None = None, progress: Callable[[int], None] | None = None
) -> tuple[Run, nn.Module]:
    """Train, and test the model that `training` keeps. Returns the run and that model, on the CPU.

    With a `folder`, each validation leaves a checkpoint there, from which the same call continues exactly.
    Under torchrun all processes draw the same batch, and each takes its part.
    """
    trainer = _Trainer(task, training)
    run = trainer.run
    path = None if folder is None else checkpoint_path(folder, run)
    if path is not None:
        found = load_checkpoint(path) if processes.is_main() and path.exists() else None
        if (checkpoint := processes.gather(found)[0]) is not None:
            trainer.restore(checkpoint)
            run = trainer.run
    stops = {math.ceil(training.steps * k / training.evaluations) for k in range(1, training.evaluations + 1)}
    for stop in sorted(stops):
        if stop > trainer.step and not run.diverged:
            trainer.train_until(stop, progress)
            if path is not None:
                checkpoint = trainer.checkpoint()
                if processes.is_main():
                    save_checkpoint(path, checkpoint)
    trainer.model.load_state_dict(trainer.best_weights)
    run.test = trainer.evaluate("test")
    return run, trainer.model.cpu()


def _optimizer(parameters: list[nn.Parameter], training: Training) -> torch.optim.Optimizer:
    if training.optimizer == "adam":
        return torch.optim.Adam(parameters, training.learning_rate, fused=True)
    if find_spec("pytorch_optimizer") is None:
        raise ValueError("SOAP needs the package pytorch_optimizer, which the study extra installs")
    from pytorch_optimizer import SOAP

    return SOAP(parameters, training.learning_rate, weight_decay=0.0)


class _Trainer:
    def __init__(self, task: Task, training: Training) -> None:
        self.task, self.training, self.run, self.step = task, training, Run.of(task, training), 0
        self.device = torch.device(training.device)
        self.rank, self.size = processes.rank_and_size()
        torch.manual_seed(training.seed)
        self.model = task.build_model().to(self.device)
        self.batches = torch.Generator().manual_seed(training.seed)
        if self.rank:  # each process draws its own noise
            torch.manual_seed(training.seed + (self.rank << 24))
        group = processes.world()
        self.network = self.model if group is None else nn.parallel.DistributedDataParallel(self.model)
        self.criterion = task.build_loss()
        if training.curvature != "none":
            self.criterion = NewtonLoss(
                self.criterion,
                training.curvature,
                training.damping,
                indefinite=training.indefinite,
                process_group=group,
            )
        self.parameters = list(self.model.parameters())
        self.optimizer = _optimizer(self.parameters, training)
        self.best_weights = copy.deepcopy(self.model.state_dict())
        self.stateful: dict[str, Any] = {"model": self.model, "optimizer": self.optimizer}
        if isinstance(self.criterion, nn.Module):
            self.stateful["criterion"] = self.criterion.to(self.device)

    def train_until(self, stop: int, progress: Callable[[int], None] | None) -> None:
        history, losses = self.run.history, []
        started, started_on_cpu = time.perf_counter(), time.process_time()
        self.model.train()
        while self.step < stop:
            if (loss := self._step()) is None:
                self.run.diverged = True
                return
            losses.append(loss)
            if self.step == 1:  # it may have compiled a kernel
                started, started_on_cpu = time.perf_counter(), time.process_time()
            if progress is not None:
                progress(self.step)
        before = history[-1] if history else {"seconds": 0.0, "cpu_seconds": 0.0}
        record = {
            "step": self.step,
            "loss": sum(processes.gather(torch.stack(losses).nan_to_num().double().mean().item())),
            "seconds": before["seconds"] + time.perf_counter() - started,
            "cpu_seconds": before["cpu_seconds"] + time.process_time() - started_on_cpu,
        }
        metrics = self.evaluate("validation")
        deciding = next(iter(metrics))
        is_best = all(merit(deciding, metrics[deciding] - earlier[deciding]) >= 0 for earlier in history)
        if is_best or self.training.keep == "last":
            self.run.best_step, self.best_weights = self.step, copy.deepcopy(self.model.state_dict())
        history.append(record | metrics)

    def _step(self) -> Tensor | None:
        """Returns this process's part of the batch's loss, or None if the gradient is not finite."""
        training, batch = self.training, self.task.sample(self.batches)
        if len(batch[0]) < self.size:
            raise ValueError(f"a batch of {len(batch[0])} cannot be shared by {self.size} processes")
        inputs, *targets = (self._part(x).to(self.device) for x in batch)
        fraction = len(inputs) / len(batch[0])
        self.optimizer.zero_grad()
        loss = self.criterion(self.network(inputs), *targets)
        # The wrapper weights uneven parts by itself.
        (loss * (fraction * self.size) if self.size > 1 and training.curvature == "none" else loss).backward()
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        # A spike may overflow the norm and still be finite, so look at the entries.
        if not math.isfinite(sum(torch.stack([gradient.sum() for gradient in gradients]).tolist())):
            return None
        if training.clip is not None:
            nn.utils.clip_grad_norm_(self.parameters, training.clip)
        self.optimizer.param_groups[0]["lr"] = training.learning_rate_at(self.step)
        self.optimizer.step()
        self.step += 1
        return loss.detach() * fraction

    def _part(self, x: Tensor) -> Tensor:
        """This process's rows of `x`, which may be sparse."""
        return (
            x
            if self.size == 1
            else x.index_select(0, torch.arange(len(x)).tensor_split(self.size)[self.rank])
        )

    def evaluate(self, split: str) -> dict[str, float]:
        self.model.eval()
        with torch.no_grad():
            return self.task.evaluate(lambda inputs: self.model(inputs.to(self.device)).cpu(), split)

    def checkpoint(self) -> dict[str, Any]:
        noise = [torch.get_rng_state()]
        if self.device.type != "cpu":
            noise.append(torch.get_device_module(self.device).get_rng_state())
        return {
            **{name: part.state_dict() for name, part in self.stateful.items()},
            "run": asdict(self.run),
            "step": self.step,
            "best_weights": self.best_weights,
            "batches": self.batches.get_state(),
            "noise": processes.gather(noise),
        }

    def restore(self, checkpoint: dict[str, Any]) -> None:
        for name, part in self.stateful.items():
            part.load_state_dict(checkpoint[name])
        self.run, self.step = Run(**checkpoint["run"]), checkpoint["step"]
        self.best_weights = checkpoint["best_weights"]
        self.batches.set_state(checkpoint["batches"])
        if self.rank < len(checkpoint["noise"]):  # a process that has since joined keeps its own seed
            on_cpu, *on_device = checkpoint["noise"][self.rank]
            torch.set_rng_state(on_cpu)
            for state in on_device:
                torch.get_device_module(self.device).set_rng_state(state)
