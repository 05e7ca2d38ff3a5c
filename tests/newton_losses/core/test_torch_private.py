"""Each private call into torch, in a state where it alone decides the answer."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from newton_losses._core.torch_private import (
    backward_keeps_graph,
    copy_on_write,
    eager_apply,
    is_concrete,
    is_eager,
    quiet_vmap,
)


def in_forward_mode(function, x):
    with forward_ad.dual_level():
        function(x)


def as_batched_cotangent(function, x):
    y = x.requires_grad_() * 2
    y.register_hook(function)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize(
    "transform",
    [
        lambda function, x: torch.vmap(function)(x),
        lambda function, x: torch.compile(function, backend="eager", fullgraph=True)(x),
        pytest.param(
            lambda function, x: torch.jit.trace(function, x, check_trace=False),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no tracer"),
        ),
        in_forward_mode,
        as_batched_cotangent,
    ],
    ids=["functorch", "compile", "trace", "forward mode", "batched cotangent"],
)
def test_a_transformed_call_is_not_eager(transform):
    seen = []

    def record(x):
        seen.append(is_eager(x))
        return x + 1

    transform(record, torch.ones(2))
    record(torch.ones(2))
    assert seen == [False, True]


def test_numbers_are_hidden_on_the_meta_device_and_under_a_dispatch_mode():
    x = torch.ones(2)
    assert is_concrete(x)
    assert is_concrete(torch.nn.Parameter(x))
    assert not is_concrete(x.to("meta"))
    with FlopCounterMode(display=False):
        assert is_eager(x)
        assert not is_concrete(x)


@pytest.mark.parametrize("retain", [False, True])
def test_a_backward_pass_says_whether_it_keeps_the_graph(retain):
    seen, y = [], torch.ones((), requires_grad=True) * 2
    y.register_hook(lambda _: seen.append(backward_keeps_graph()))
    y.backward(retain_graph=retain)
    assert seen == [retain]


def test_eager_apply_records_the_function():
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x + 1)
        backward = staticmethod(lambda ctx, cotangent: -cotangent)

    x = torch.zeros((), requires_grad=True)
    y = eager_apply(Reversed)(x)
    assert (y, *torch.autograd.grad(y, x)) == (1, -1)


@pytest.mark.parametrize("written", [0, 1])
def test_a_copy_shares_memory_until_a_write(written):
    x = torch.zeros(4)
    pair = x, copy_on_write(x)
    assert torch._C._data_address(pair[0]) == torch._C._data_address(pair[1])
    pair[written].add_(1)
    assert [tensor.sum() for tensor in pair] == [4 * (written == 0), 4 * (written == 1)]


@pytest.mark.parametrize(
    "x",
    [
        torch.zeros(2, 4)[0],
        torch.zeros(4).share_memory_(),
        torch.from_numpy(torch.zeros(4).numpy()),
        torch.zeros(4).numpy().base,
    ],
    ids=["slice", "shared between processes", "from NumPy", "seen by NumPy"],
)
def test_memory_that_others_point_into_stays_where_it_is(x):
    address, copy = x.data_ptr(), copy_on_write(x)
    assert x.add_(1).data_ptr() == address
    assert not copy.any()


def test_vmap_loops_without_a_warning():
    x = torch.rand(2, 5)
    found = quiet_vmap(torch.histc, x)
    with pytest.warns(UserWarning, match="performance drop"):
        assert torch.equal(found, torch.vmap(torch.histc)(x))
