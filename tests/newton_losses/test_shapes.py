"""Every form of output, loss and argument."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from newton_losses import InjectFisher, NewtonLoss
from newton_losses._curvature import CURVATURES

pytestmark = pytest.mark.parametrize("curvature", CURVATURES)


def gradient(criterion, y, /, *args, **kwargs):
    y = y.detach().requires_grad_()
    criterion(y, *args, **kwargs).backward()
    return y.grad


def elementwise(y, q):
    return torch.cosh(y - q)


def per_sample(y, q):
    return elementwise(y, q).flatten(1).mean(1)


def test_scalar_per_sample_and_per_element_losses_agree(curvature):
    y, q = torch.randn(2, 5, 2, 3, 2)
    expected = gradient(NewtonLoss(per_sample, curvature, 0.1), y.flatten(1), q.flatten(1)).view_as(y)
    for loss in (elementwise, per_sample, lambda y, q: elementwise(y, q).mean()):
        assert_close(gradient(NewtonLoss(loss, curvature, 0.1), y, q), expected)


def test_the_reduction_of_the_loss_is_followed(curvature):
    y, q = torch.randn(2, 5, 3)
    expected = gradient(NewtonLoss(lambda y, q: (y - q) ** 2, curvature, 0.1, reduction="sum"), y, q)
    for loss in (torch.nn.MSELoss(reduction="sum"), partial(F.mse_loss, reduction="sum")):
        assert_close(gradient(NewtonLoss(loss, curvature, 0.1), y, q), expected)
        with pytest.raises(ValueError, match="contradicts"):
            NewtonLoss(loss, curvature, reduction="mean")


def test_no_reduction_weights_each_direction(curvature):
    y, q = torch.randn(2, 5, 3)
    weights = torch.tensor([0.0, 1.0, -2.0, 3.0, 0.5])
    unreduced = NewtonLoss(elementwise, curvature, 0.1, reduction="none")
    directions = gradient(NewtonLoss(elementwise, curvature, 0.1, reduction="sum"), y, q)
    assert_close(gradient(lambda y: unreduced(y, q).sum(1) @ weights, y), weights[:, None] * directions)


def test_weights_within_a_sample_act_as_weights_inside_the_loss(curvature):
    y, q = torch.randn(2, 5, 3)
    weights = torch.rand(5, 3)
    weights[:, 1] = 1
    inside = NewtonLoss(lambda y, q: weights * elementwise(y, q), curvature, 0.1, reduction="sum")
    unreduced = NewtonLoss(elementwise, curvature, 0.1, reduction="none")
    assert_close(gradient(lambda y: (3 * weights * unreduced(y, q)).sum(), y), 3 * gradient(inside, y, q))


def unreduced_by_default(y, labels, reduction="none"):
    return F.cross_entropy(y, labels, reduction=reduction)


@pytest.mark.parametrize("shape", [(6, 4), (6, 4, 3, 2)])
@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (torch.nn.CrossEntropyLoss(reduction="none"), {}),
        (partial(F.cross_entropy, reduction="none"), {}),
        (F.cross_entropy, {"reduction": "none"}),
        (unreduced_by_default, {}),
    ],
)
def test_a_loss_that_does_not_reduce_keeps_its_sample_weights(curvature, shape, loss, options):
    y, labels = torch.randn(shape), torch.randint(4, shape[:1] + shape[2:])
    weights = torch.rand(labels.shape) * (torch.rand(labels.shape) < 0.7)
    criterion = NewtonLoss(loss, curvature)
    assert torch.equal(criterion(y, labels, **options), loss(y, labels, **options))
    found, expected = (
        gradient(lambda y, f=f: (f(y, labels, **options) * weights).mean(), y) for f in (criterion, loss)
    )
    assert_close(found, expected)
    assert NewtonLoss(loss, curvature, reduction="mean" if not options else None)(y, labels).ndim == 0


def test_sequences_with_two_batch_axes(curvature):
    y, labels = torch.randn(4, 2, 3).transpose(0, 1), torch.randint(3, (2, 4))

    def token_loss(y, labels):
        return F.cross_entropy(y.mT, labels, reduction="none")

    expected = gradient(NewtonLoss(F.cross_entropy, curvature, 0.1), y.flatten(0, 1), labels.flatten())
    assert_close(
        gradient(NewtonLoss(token_loss, curvature, 0.1, batch_dims=2), y, labels), expected.view_as(y)
    )


@pytest.mark.parametrize("shape", [(), (4,)])
def test_scalar_outputs(curvature, shape):
    y, q = torch.randn(2, *shape)
    criterion = NewtonLoss(elementwise, curvature, 0.1)
    assert_close(gradient(criterion, y, q), gradient(criterion, y.view(-1, 1), q.view(-1, 1)).view(shape))


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_an_empty_batch_changes_nothing(curvature, shape, reduction):
    criterion = NewtonLoss(elementwise, curvature, reduction=reduction)
    before = criterion.get_extra_state()
    assert gradient(criterion, *torch.randn(2, *shape)).shape == shape
    assert torch.equal(criterion.get_extra_state(), before)


def test_the_output_size_may_change_between_steps(curvature):
    criterion = NewtonLoss(elementwise, curvature)
    for size in (3, 3, 7, 1, 3):
        y, q = torch.randn(2, 4, size)
        assert (gradient(criterion, y, q) * torch.sinh(y - q)).sum() > 0


def test_keyword_and_non_tensor_arguments_reach_the_loss(curvature):
    def loss(output, name, *, y, power):
        return getattr(torch, name)(output - y) ** power

    y, q = torch.randn(2, 5, 3)
    expected = gradient(NewtonLoss(elementwise, curvature), y, q)
    assert_close(gradient(NewtonLoss(loss, curvature), y, "cosh", y=q, power=1), expected)


@pytest.mark.parametrize("damping", ["auto", 0.1])
def test_padding_changes_nothing_and_gets_no_gradient(curvature, damping):
    def loss(y, q, mask=None):
        errors = y - q if mask is None else torch.where(mask, y - q, 0)
        return torch.cosh(errors).sum(1) + errors.sum(1).square()

    y, q = torch.randn(2, 6, 3)
    mask = torch.rand(6, 3) < 0.7
    padded = (F.pad(y, (2, 0), value=torch.nan), F.pad(q, (2, 0)), F.pad(mask, (2, 0)))
    first, second = NewtonLoss(loss, curvature, damping), NewtonLoss(loss, curvature, damping)
    inverted = NewtonLoss(lambda y, q, mask: loss(y, q, ~mask), curvature, damping)
    for _ in range(3):
        found = gradient(first, y, q, mask=mask)
        assert torch.equal(found != 0, mask)
        assert_close(gradient(second, *padded), F.pad(found, (2, 0)))
        assert_close(gradient(inverted, y, q, ~mask), found)


@pytest.mark.parametrize("damping", ["auto", 0.1])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_target_that_is_called_mask_is_a_target(curvature, damping, dtype):
    def segmentation(y, mask):
        return F.binary_cross_entropy_with_logits(y, mask.float())

    y, truth = torch.randn(4, 1, 3, 3), (torch.rand(4, 1, 3, 3) < 0.3).to(dtype)
    expected = gradient(NewtonLoss(lambda y, target: segmentation(y, target), curvature, damping), y, truth)
    assert torch.equal(gradient(NewtonLoss(segmentation, curvature, damping), y, mask=truth), expected)
    assert expected.all()


def test_parameters_and_other_arguments_get_their_ordinary_gradient(curvature):
    class Scaled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.tensor(0.7))

        def forward(self, y, q):
            return elementwise(y * self.scale, q)

    loss, y, q = Scaled(), torch.randn(5, 3), torch.randn(5, 3, requires_grad=True)
    expected = torch.autograd.grad(3 * loss(y, q).mean(), [loss.scale, q])
    criterion = NewtonLoss(loss, curvature, 0.1)
    found = gradient(lambda y: 3 * criterion(y, q), y)
    assert list(criterion.parameters()) == [loss.scale]
    assert_close((loss.scale.grad, q.grad), expected)
    assert_close(found, 3 * (y - criterion.target(y, q)) / 5)


def test_a_random_loss_is_drawn_once(curvature):
    draws = []

    def noisy(y):
        draws.append(torch.randn_like(y))
        return elementwise(y, draws[-1])

    y = torch.randn(5, 3)
    found = gradient(NewtonLoss(noisy, curvature, 0.1), y)
    assert len(draws) == 1
    assert_close(found, gradient(NewtonLoss(elementwise, curvature, 0.1), y, draws[0]))


@pytest.mark.parametrize("count", [5, 20_000])
def test_in_place_operations_are_safe(curvature, count):
    y, q = torch.randn(count, 3), torch.randn(count, 3)
    original = y.clone()
    expected = gradient(NewtonLoss(elementwise, curvature, 0.1), y, q)
    criterion = NewtonLoss(lambda y: torch.cosh(y.sub_(q)), curvature, 0.1)
    assert_close(gradient(lambda y: criterion(y).mul_(2), y), 2 * expected)
    if curvature == "fisher":
        assert_close(gradient(lambda y: torch.cosh(InjectFisher(0.1)(y).sub_(q)).mean(), y), expected)
    assert torch.equal(y, original)
