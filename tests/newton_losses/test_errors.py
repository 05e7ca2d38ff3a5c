"""Losses that break the assumptions, and bad options."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from newton_losses import InjectFisher, NewtonLoss
from newton_losses._curvature import CURVATURES


def step(criterion, count=6):
    y = torch.randn(count, 3, requires_grad=True)
    criterion(y).backward()
    return y.grad


def cube_with(backward):
    def forward(ctx, y):
        ctx.save_for_backward(y)
        return y**3

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Cube", (torch.autograd.Function,), methods).apply


def in_torch(ctx, incoming):
    return 3 * ctx.saved_tensors[0] ** 2 * incoming


def in_numpy(ctx, incoming):
    return torch.from_numpy(in_torch(ctx, incoming).detach().numpy())


def as_constant(ctx, incoming):
    return 3 * ctx.saved_tensors[0].detach() ** 2 * incoming


@pytest.mark.parametrize(
    "loss",
    [
        lambda y: cube_with(once_differentiable(in_torch))(y) + y**2,
        lambda y: cube_with(in_numpy)(y) + y**2,
        cube_with(as_constant),
        lambda y: F.multi_margin_loss(y, torch.zeros(len(y), dtype=torch.long), p=2),
    ],
)
def test_a_loss_with_no_second_derivative_is_sent_to_fisher(loss):
    with pytest.raises(RuntimeError, match='curvature="fisher"'):
        step(NewtonLoss(loss, "hessian"))
    assert step(NewtonLoss(loss, "fisher")).isfinite().all()


def test_a_second_derivative_that_cannot_be_vectorised_is_looped():
    def backward(ctx, incoming):
        return linear.apply(in_torch(ctx, incoming))

    class linear(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, incoming: torch.from_numpy(incoming.numpy()))

    y = torch.randn(6, 3)
    expected = NewtonLoss(lambda y: y**3, "hessian", 0.1).target(y)
    torch.testing.assert_close(NewtonLoss(cube_with(backward), "hessian", 0.1).target(y), expected)


@pytest.mark.parametrize(
    "loss",
    [
        lambda y: F.cross_entropy(y @ y.T, torch.arange(len(y))),
        lambda y: (y - y.mean(0)).square(),
        lambda y: F.batch_norm(y, None, None, training=True).exp(),
        lambda y: y.square().mean().sqrt(),
        lambda y: y.square().sum() + y[1] @ y[5],
    ],
)
def test_a_loss_that_couples_samples_is_refused(loss):
    with pytest.raises(ValueError, match="couples samples"):
        step(NewtonLoss(loss, "hessian"))
    assert step(NewtonLoss(loss, "hessian", batch_dims=0)).isfinite().all()


@pytest.mark.parametrize("pair", [(0, 1), (0, 2), (1, 5), (3, 4)])
def test_coupling_that_starts_late_is_refused(pair):
    strength = [0.0]
    criterion = NewtonLoss(lambda y: y.square().sum() + strength[0] * y[pair[0]] @ y[pair[1]], "hessian")
    step(criterion)
    strength[0] = 1.0
    with pytest.raises(ValueError, match="couples samples"):
        [step(criterion) for _ in range(32)]  # at the next refresh


@pytest.mark.parametrize("curvature", CURVATURES)
@pytest.mark.parametrize("has_parameter", [False, True])
def test_a_loss_that_ignores_y_is_named(curvature, has_parameter):
    weight = torch.ones((), requires_grad=has_parameter)
    with pytest.raises(ValueError, match="does not depend on y"):
        step(NewtonLoss(lambda y: weight * y.detach().sum(1), curvature))


@pytest.mark.parametrize("curvature", CURVATURES)
def test_a_wrong_result_is_named(curvature):
    with pytest.raises(ValueError, match=r"returned shape \(3,\)"):
        step(NewtonLoss(lambda y: y.sum(0), curvature))
    with pytest.raises(ValueError, match=r"returned shape \(\)"):
        step(NewtonLoss(lambda y: y.sum(), curvature, reduction="none"))
    with pytest.raises(TypeError, match="got tuple"):
        step(NewtonLoss(lambda y: (y.sum(), y), curvature))


@pytest.mark.parametrize("curvature", CURVATURES)
def test_the_direction_refuses_to_be_differentiated(curvature):
    y = torch.randn(4, 3, requires_grad=True)
    with pytest.raises(RuntimeError, match="cannot be differentiated"):
        torch.autograd.grad(NewtonLoss(torch.exp, curvature)(y), y, create_graph=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"curvature": "newton"}, "'fisher', 'hessian', 'sample_fisher'"),
        ({"damping": -1}, "'auto' or a finite number"),
        ({"damping": float("nan")}, "'auto' or a finite number"),
        ({"damping": "0.1"}, "'auto' or a finite number"),
        ({"reduction": "max"}, "'mean', 'sum', 'none'"),
        ({"indefinite": "clip"}, "'abs', 'keep'"),
        ({"batch_dims": -1}, "batch_dims"),
        ({"process_group": "world"}, "process_group"),
        ({"loss_fn": torch.nn.MSELoss}, "instance"),
    ],
)
def test_options_are_checked_at_construction(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        NewtonLoss(**{"loss_fn": F.mse_loss, **options})


def test_the_layer_checks_its_options_and_input():
    with pytest.raises(ValueError, match="'mean', 'sum'"):
        InjectFisher(reduction="none")
    with pytest.raises(ValueError, match="grad_scale"):
        InjectFisher(grad_scale=0)
    with pytest.raises(TypeError, match="floating-point"):
        InjectFisher()(torch.arange(3))
    with pytest.raises(ValueError, match="batch_dims is 3"):
        InjectFisher(batch_dims=3)(torch.zeros(2, 2))
