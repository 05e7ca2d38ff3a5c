"""The Laplace kernels in Triton against the definition."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd.functional import vjp
from torch.testing import assert_close

from newton_algorithms.sorting._operation import Operation
from newton_algorithms.sorting._rank_weights import AmongTop, Discount, own_rank
from newton_algorithms.sorting._spread import define_standardising_factor, standardising_factor
from newton_algorithms.sorting._triton.laplace_trial import OPERATIONS, laplace_trial
from newton_losses._core.verdicts import TOLERANCES, relative_error

pytest.importorskip("triton")

from newton_algorithms.sorting._triton import laplace_lists, launch

pytestmark = pytest.mark.gpu
ARGUMENTS = [
    ("sort",),
    ("expectation", own_rank),
    ("expectation", Discount(4)),
    ("expectation", AmongTop(2)),
    ("log_top", AmongTop(2), 2),
]
SCORES = st.sampled_from([0.0, 0.0, 1.0, 1e3, -1e9, math.inf, -math.inf]) | st.floats(-3, 3, width=16)


@pytest.fixture(autouse=True)
def _small_tiles(trusted_kernels, triton_device, monkeypatch):
    """Short lists then take several tiles, and the interpreter little time."""
    if triton_device.type == "cpu":
        monkeypatch.setattr("newton_algorithms.sorting._triton.dispatch.choose_tile", lambda n: 4)


@pytest.mark.parametrize("name", ["spread", *OPERATIONS])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_right_kernels_pass_with_a_wide_margin(triton_device, name, dtype):
    with torch.device("cpu"):
        for tile in [32] if triton_device.type == "cpu" else [32, 256, 1024]:
            assert relative_error(laplace_trial, name, tile, dtype, triton_device) < TOLERANCES[dtype] / 20


@pytest.mark.parametrize("temperature", [None, 0.02, 5.0])
@pytest.mark.parametrize("arguments", ARGUMENTS)
@given(entries=st.lists(st.tuples(SCORES, st.integers(0, 4)), min_size=1, max_size=11))
def test_values_and_gradients_with_ties_wide_gaps_infinities_and_padding(arguments, temperature, entries):
    x, real = torch.tensor(entries, dtype=torch.float64).T[:, None]
    operation = Operation(arguments[0], ("laplace", temperature, "cauchy"), *arguments[1:])
    mask, cotangent = None if real.all() else real > 0, torch.randn_like(x)
    expected = vjp(lambda x: operation.by_slots(x, mask, fuse=False), x, cotangent)
    assert_close(vjp(lambda x: operation.apply(x, mask), x, cotangent), expected, rtol=1e-8, atol=1e-8)
    assert_close(standardising_factor(x, mask), define_standardising_factor(x, mask))


@pytest.mark.parametrize("arguments", ARGUMENTS)
def test_a_nan_stays_in_its_list_as_a_program_takes_its_turns(monkeypatch, arguments):
    monkeypatch.setattr(launch, "_MOST_PROGRAMS", 2)
    monkeypatch.setattr(
        laplace_lists, "operate", lambda *args, f=laplace_lists.operate: calls.append(0) or f(*args)
    )
    operation, calls = Operation(arguments[0], ("laplace", None, "cauchy"), *arguments[1:]), []
    x, mask = torch.randn(6, 5, dtype=torch.float64).T, (torch.arange(6) < 5).expand(5, 6)
    x[1, 2] = x[2, 5] = math.nan
    cotangent, others = torch.randn(6, 5, dtype=torch.float64).T, [0, 2, 3, 4]
    expected = vjp(lambda x: operation.by_slots(x, mask, fuse=False), x, cotangent)
    for found, right in zip(vjp(lambda x: operation.apply(x, mask), x, cotangent), expected, strict=True):
        assert_close(found[others], right[others])
        assert found[1].isnan().tolist() == mask[1].tolist()
    assert calls == [0]
