"""A kernel serves only after it has agreed with the definition."""

import math

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from newton_algorithms import RankingLoss, soft_rank
from newton_algorithms.sorting._triton import dispatch
from newton_algorithms.sorting._triton.network_trial import network_trial
from newton_losses._core import verdicts as check

pytest.importorskip("triton")

from newton_algorithms.sorting._triton import network_loss, network_operators

pytestmark = pytest.mark.gpu


def results(x, labels):
    """A gradient by the definition, and by an ordinary call."""
    loss, leaf = RankingLoss(), x.clone().requires_grad_()
    defined = torch.func.grad(lambda x: loss(x, labels) + soft_rank(x, "odd_even").square().sum())(x)
    return defined, torch.autograd.grad(
        loss(leaf, labels) + soft_rank(leaf, "odd_even").square().sum(), leaf
    )[0]


@pytest.mark.parametrize("name", ["loss", "hessian", "matrix", "sort", "expectation", "log_top"])
@pytest.mark.parametrize(("distribution", "dtype"), [("cauchy", torch.float32), ("gaussian", torch.float64)])
def test_right_kernels_pass_with_a_wide_margin(trusted_kernels, triton_device, name, distribution, dtype):
    error = check.relative_error(network_trial, name, distribution, 16, dtype, triton_device)
    assert error < check.TOLERANCES[dtype] / 20


def test_each_kernel_is_checked_once_whatever_surrounds_the_first_call(triton_device, monkeypatch):
    trials, compare = [], check.relative_error
    monkeypatch.setattr(check, "relative_error", lambda *key: trials.append(key[1]) or compare(*key))
    (x, labels), state = torch.randn(2, 2, 4), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast(triton_device.type):
        soft_rank(x, "odd_even")
    checkpoint(RankingLoss(), x.clone().requires_grad_(), labels, use_reentrant=False).backward()
    assert_close(*results(x[:, :3], labels[:, :3]), rtol=1e-4, atol=1e-5)
    assert trials == ["expectation", "loss"]
    assert len(dispatch.verdicts.passed) == 2
    assert state.equal(torch.get_rng_state())


def cannot_compile(*_, **__):
    raise RuntimeError("no assembler")


@pytest.mark.parametrize("factor", [1.01, math.nan, None])
def test_a_wrong_or_broken_kernel_gives_one_warning_and_right_results(triton_device, monkeypatch, factor):
    def wrong(*arguments, right=network_loss.losses):
        values, gradients, counts = right(*arguments)
        return values, gradients * factor, counts

    monkeypatch.setattr(network_loss, "losses", wrong if factor else cannot_compile)
    monkeypatch.setattr(network_operators, "operate", cannot_compile)
    x, labels = torch.randn(2, 3, 5, dtype=torch.float64)
    with pytest.warns(RuntimeWarning, match="differs" if factor else "no assembler") as warnings:
        assert_close(*results(x, labels))
    assert len(warnings) == 1
    assert_close(*results(x, labels))


def test_a_broken_hessian_is_replaced_after_the_loss_has_been_served(triton_device, monkeypatch):
    x, labels, weights = *torch.randn(2, 3, 4, dtype=torch.float64), torch.randn(3, dtype=torch.float64)
    x[0, 0], x[1, 1], labels[0, 0] = math.inf, math.nan, math.nan
    hessian = RankingLoss().derivatives(x, labels)[2]
    with monkeypatch.context() as patch:
        patch.setattr(dispatch.verdicts, "trusts", lambda *_: True)
        expected = hessian(weights)
    monkeypatch.setattr(network_loss, "hessian_sum", cannot_compile)
    with pytest.warns(RuntimeWarning, match="'hessian' failed"), torch.no_grad():
        assert_close(hessian(weights), expected)
