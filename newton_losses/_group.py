"""The processes that share a batch."""

import gc
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ._core.autograd import Function
from ._core.torch_private import shadows_collectives

# The DistributedDataParallel models that each group found at its first step.
_models: "weakref.WeakKeyDictionary[Group, weakref.WeakSet[Any]]" = weakref.WeakKeyDictionary()


class Group:
    """Collectives over a process group. Without one, each is the identity."""

    def __init__(self, process_group: Any = None) -> None:
        if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
            raise TypeError(
                "process_group must be None or a torch.distributed group that this process belongs to, "
                f"such as torch.distributed.group.WORLD; got {process_group!r}"
            )
        self.shared = process_group is not None
        # torch calls the default group None. Holding it that way lets the wrapper be pickled.
        self._handle = None if not self.shared or process_group is dist.group.WORLD else process_group

    def __deepcopy__(self, memo: dict[int, Any]) -> "Group":
        return self  # a process group cannot be copied

    @property
    def size(self) -> int:
        return dist.get_world_size(self._handle) if self.shared else 1

    @property
    def rank(self) -> int:
        return dist.get_rank(self._handle) if self.shared else 0

    def sum(self, tensor: Tensor) -> Tensor:
        if self.shared:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(tensor, group=self._handle)
        return tensor

    def differentiable_sum(self, tensor: Tensor) -> Tensor:
        """Every process must make the backward pass too."""
        return _Sum.apply(tensor, self) if self.shared else tensor

    def counts(self, rows: Tensor) -> list[int]:
        """How many rows each process has."""
        if not self.shared:
            return [rows.shape[0]]
        self._refuse_join()
        shapes = torch.cat(self.gather(torch.tensor([rows.shape], device=rows.device), [1] * self.size))
        counts, sizes = shapes.T.tolist()
        if len(set(sizes)) > 1:
            raise ValueError(f"processes that share curvature need one output size; got {sizes}")
        return counts

    def gather(self, rows: Tensor, counts: list[int]) -> list[Tensor]:
        """Every process's rows, in the order of ranks."""
        if not self.shared:
            return [rows]
        padded = rows.new_zeros(max(counts), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in counts]
        dist.all_gather(parts, padded, group=self._handle)
        return [part[:count] for part, count in zip(parts, counts, strict=True)]

    def _refuse_join(self) -> None:
        """A process that has joined stands in for DDP's collectives alone, so ours would wait for ever.

        Only the model knows of the join, and a loss is never shown the model. So look for it, once.
        """
        if self not in _models:
            classes = (DistributedDataParallel, *DistributedDataParallel.__subclasses__())
            _models[self] = weakref.WeakSet(x for x in gc.get_referrers(*classes) if type(x) in classes)
        if any(map(shadows_collectives, _models[self])):
            raise RuntimeError(
                "process_group cannot be used under DistributedDataParallel.join(): a process that runs out "
                "of batches would leave the others waiting. Drop process_group, so that each process uses "
                "its own batch, or give every process the same number of steps; a batch may be empty."
            )


class _Sum(Function):
    @staticmethod
    def forward(tensor: Tensor, group: Group) -> Tensor:
        return group.sum(tensor)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(grads[0], ctx.options), None
