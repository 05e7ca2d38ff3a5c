"""Automatic damping of each sample's own Fisher."""

import pytest
import torch

from newton_losses import NewtonLoss


def accumulated(criterion, slopes, micro_batch):
    y = torch.zeros(len(slopes), requires_grad=True)
    for part, slope in zip(y.split(micro_batch), slopes.split(micro_batch), strict=True):
        criterion(part, slope).backward()
    return y.grad


def build():
    return NewtonLoss(lambda y, slope: slope * (y + slope), "sample_fisher", reduction="sum")


@pytest.mark.parametrize("micro_batch", [1, 2, 8, 64])
def test_the_size_of_micro_batches_makes_no_difference(micro_batch):
    criterion, (first, *middle, last) = build(), torch.randn(17, 64).mul(0.5).exp()
    assert torch.equal(accumulated(criterion, first, micro_batch), first)
    accumulated(criterion, torch.cat(middle), micro_batch)
    damping = torch.cat([first, *middle]).square().mean()
    expected = last * damping / (last.square() + damping)
    torch.testing.assert_close(accumulated(criterion, last, micro_batch), expected, rtol=0.05, atol=0)


def test_a_spike_in_the_first_batch_is_forgotten():
    criterion = build()
    accumulated(criterion, torch.cat([torch.tensor([1e12]), torch.ones(20 * 70)]), 20)
    assert criterion.last_step.damping == pytest.approx(1)
