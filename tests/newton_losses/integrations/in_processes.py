"""What each process runs in `test_two_processes_give_the_gradient_of_one`."""

import gc
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from transformers import TrainingArguments

from newton_algorithms import TopKLoss
from newton_losses import NewtonLoss
from newton_losses.integrations.huggingface import Trainer


class Tagger(nn.Embedding):
    def forward(self, input_ids, labels=None):
        return super().forward(input_ids)


def one_step(out, batch, accumulation, *, shared=False):
    """The weights and the learned temperature after a step on rows with 0 to 7 labels."""
    options = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0, "max_steps": 1, "use_cpu": True}
    args = TrainingArguments(
        str(out), per_device_train_batch_size=batch, gradient_accumulation_steps=accumulation, **options
    )
    torch.manual_seed(0)
    model, temperature, tokens = Tagger(5, 4), nn.Parameter(torch.tensor(1.0)), torch.randint(5, (8, 7))
    labels = torch.randint(4, (8, 7)).masked_fill(torch.arange(7) >= torch.arange(8)[:, None], -100)
    rows = [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]
    loss = TopKLoss(2, "neural_sort", temperature=temperature)
    loss = NewtonLoss(loss, process_group=dist.group.WORLD if shared else None)
    Trainer(model, args, train_dataset=rows, loss=loss).train()
    return model.weight.detach(), temperature.detach()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    results = [one_step(folder, 1, 4, shared=shared) for shared in (False, True)]
    torch.save(results, folder / f"{dist.get_rank()}.pt")
    gc.collect()  # or the trainers keep Gloo's threads alive, which can abort the exit
    dist.destroy_process_group()
