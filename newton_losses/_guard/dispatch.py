"""Offers a batch to the guard's kernel, once that has agreed with the definition."""

from importlib.util import find_spec

import torch
from torch import Tensor

from .._core.torch_private import is_concrete
from .._core.verdicts import Pairs, verdicts
from .._scalars import Scalar, as_tensor
from .definition import WINDOW, Guard, Screened

_DEVICE_TYPE = "cuda" if find_spec("triton") else None  # torch calls ROCm's devices "cuda" too
_MOST_IN_ONE_PROGRAM = 2**14


def screen_on_device(guard: Guard, rows: Tensor, unit: Scalar, summed_loss: Scalar | None) -> Screened | None:
    """`Guard.screen` of one process's batch, or None where the definition must serve."""
    if isinstance(summed_loss, float) or rows.device.type != _DEVICE_TYPE or not is_concrete(rows):
        return None
    if any(isinstance(x, Tensor) and x.device != rows.device for x in (unit, summed_loss)):
        return None
    is_large = rows.numel() > _MOST_IN_ONE_PROGRAM
    if not verdicts.trusts(guard_trial, rows, "spike guard", is_large):
        return None
    from .kernel import screen

    return screen(guard, rows, unit, summed_loss, is_large)


def guard_trial(name: str, is_large: bool, dtype: torch.dtype, device: torch.device) -> Pairs:
    """A calm batch, a spike, a jump that the loss explains, and one that a blind guard sees."""
    from .kernel import screen

    generator, pairs = torch.Generator().manual_seed(0), []
    guard = Guard(*map(tuple, (1 + torch.rand(2, WINDOW, generator=generator) / 10).tolist()))
    for jump, loss in ((1.0, 1.0), (3e3, 1.1), (3e3, 1e3), (3e3, None)):
        rows = torch.randn(7, 700, generator=generator) / 80
        rows[2] *= jump
        rows = rows.to(dtype)
        total = 9 * rows.double().square().sum().item()
        expected = guard.screen(rows.double(), 3.0, total, loss or 0.0, 7, blind=loss is None)
        summed_loss = None if loss is None else as_tensor(7 * loss, device)
        found = screen(guard, rows.to(device), 3.0, summed_loss, is_large)
        pairs += [(found.rows, expected.rows), (_numbers(found), _numbers(expected))]
    return pairs


def _numbers(screened: Screened) -> Tensor:
    """Squashed, so that the total does not hide an error in the others."""
    return torch.cat([as_tensor(x, "cpu").view(-1) for x in (*screened[1:-1], *screened.guard)]).asinh()
