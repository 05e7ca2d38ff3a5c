import itertools
import math
from functools import partial

import pytest
import torch
from diffsort import DiffSortNet
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import isotonic_regression
from torch.testing import assert_close

from newton_algorithms import soft_permutation, soft_rank, soft_sort, soft_topk
from newton_algorithms.sorting._methods import DISTRIBUTIONS, METHODS, Network
from newton_algorithms.sorting._methods._wiring import comparator_table

pytestmark = pytest.mark.usefixtures("backend")

NETWORKS = [name for name, method in METHODS.items() if method is Network]
MATRIX_METHODS = [name for name, method in METHODS.items() if method.has_matrix]
OPERATORS = {
    "sort": soft_sort,
    "rank": soft_rank,
    "topk": lambda x, *args, **options: soft_topk(x, 2, *args, **options),
    "permutation": soft_permutation,
}
every_operator = pytest.mark.parametrize(
    "operator",
    [
        pytest.param(partial(function, method=method), id=f"{name}-{method}")
        for (name, function), method in itertools.product(OPERATORS.items(), METHODS)
        if (name, method) != ("permutation", "projection")
    ],
)
every_method = pytest.mark.parametrize("method", METHODS)
randn = partial(torch.randn, dtype=torch.float64)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(("method", "n"), [("odd_even", 7), ("bitonic", 16)])
def test_networks_equal_diffsort(method, n, distribution):
    x = randn(9, n, requires_grad=True)
    values, expected = DiffSortNet(method, n, steepness=4.0, distribution=distribution, device=x.device)(x)
    options = {"temperature": 0.25, "distribution": distribution}
    matrix, cotangent = soft_permutation(x, method, **options), randn(9, n, n)
    assert_close(matrix, expected.mT)
    assert_close(soft_sort(x, method, **options), values)
    gradients = [torch.autograd.grad(p, x, cotangent)[0] for p in (matrix, expected.mT)]
    assert_close(*gradients, rtol=1e-5, atol=1e-6)


def test_softmax_methods_equal_their_published_formulas():
    x, slopes = randn(4, 11), torch.arange(-10, 11, 2)[:, None]
    distances = (x[:, None] - x[:, :, None]).abs().sum(1, keepdim=True)
    neural = ((slopes * x[:, None] - distances) / 2).softmax(2)
    soft = (-(x.sort()[0][:, :, None] - x[:, None]).abs() / 2).softmax(2)
    assert_close(soft_permutation(x, "neural_sort", temperature=2), neural)
    assert_close(soft_permutation(x, "soft_sort", temperature=2), soft)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("temperature", [0.01, 0.1, 30.0])
def test_projection_equals_scipys_isotonic_regression(temperature, dtype):
    x, ramp = torch.randn(40, dtype=dtype), torch.arange(1, 41.0, dtype=torch.float64)
    values, order = x.double().sort()

    def project(point, vertex):
        return (point - torch.from_numpy(isotonic_regression((point - vertex).numpy()).x)).to(dtype)

    assert_close(
        soft_rank(x, "projection", temperature=temperature)[order], project(values / temperature, ramp)
    )
    assert_close(soft_sort(x, "projection", temperature=temperature), project(ramp / temperature, values))


@pytest.mark.parametrize("network", NETWORKS)
def test_wiring_sorts_every_list_of_zeros_and_ones_and_long_permutations(network):
    for n in [*range(1, 14), 22, 37, 100]:
        x = (torch.arange(2**n) >> torch.arange(n)[:, None]) & 1 if n < 14 else torch.rand(n, 200).argsort(0)
        wires = list(x.numpy())
        for low, high in comparator_table(network, n)[:, :2]:
            wires[low], wires[high] = wires[low].clip(max=wires[high]), wires[low].clip(min=wires[high])
        assert all((a <= b).all() for a, b in itertools.pairwise(wires))


@pytest.mark.parametrize("method", ["neural_sort", "soft_sort"])
@pytest.mark.parametrize("name", OPERATORS)
def test_long_rows_leave_out_only_what_underflows(name, method):
    x = randn(2, 150, requires_grad=True)
    function = partial(OPERATORS[name], method=method, temperature=1e-3, mask=torch.rand(2, 150) < 0.9)
    result, (expected, pull_back) = function(x), torch.func.vjp(function, x)
    cotangent = torch.randn_like(result)
    assert_close(result, expected, rtol=1e-9, atol=1e-300)
    assert_close(torch.autograd.grad(result, x, cotangent), pull_back(cotangent))


@every_operator
@pytest.mark.parametrize("masked", [False, True])
def test_kernels_equal_the_definition(operator, masked):
    x = randn(11, 10, requires_grad=True)
    function = partial(operator, temperature=1.5, mask=torch.rand(11, 10) < 0.7 if masked else None)
    result, (expected, pull_back) = function(x), torch.func.vjp(function, x)
    cotangent = torch.randn_like(result)
    assert_close(result, expected)
    assert_close(torch.autograd.grad(result, x, cotangent), pull_back(cotangent))


@every_operator
def test_first_and_second_derivatives_include_the_temperature(operator):
    inputs = (randn(2, 4, requires_grad=True), torch.tensor(1.3, dtype=torch.float64, requires_grad=True))
    mask = torch.tensor([[True] * 4, [True, False, True, True]])

    def function(x, temperature):
        return operator(x, temperature=temperature, mask=mask)

    assert_close(function(*inputs), function(inputs[0], 1.3))
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@every_method
@given(
    flags=st.lists(st.booleans(), min_size=1, max_size=12),
    filler=st.sampled_from([0.0, 1e30, math.inf, -math.inf, math.nan]),
    descending=st.booleans(),
)
def test_padding_changes_nothing(method, flags, filler, descending):
    mask, count = torch.tensor(flags), sum(flags)
    x = randn(len(mask)).masked_fill(~mask, filler).requires_grad_()
    for name, operator in OPERATORS.items():
        if (name, method) == ("permutation", "projection"):
            continue
        padded = operator(x, method, mask=mask, descending=descending)
        plain = operator(x[mask], method, descending=descending)
        kept = padded[:count] if name in ("sort", "permutation") else padded
        kept = kept if name == "sort" else kept[..., mask]
        assert_close(kept, plain)
        assert_close(padded.abs().sum(), plain.abs().sum())
        assert_close(*(torch.autograd.grad(result.square().sum(), x)[0] for result in (kept, plain)))


@every_method
@given(order=st.permutations(range(9)), descending=st.booleans())
def test_the_hard_limit_sorts(method, order, descending):
    x, options = torch.tensor(order, dtype=torch.float64), {"temperature": 1e-9, "descending": descending}
    assert_close(soft_sort(x, method, **options), x.sort(descending=descending)[0], atol=1e-5, rtol=0)
    assert_close(soft_rank(x, method, **options), 9 - x if descending else x + 1)
    assert_close(soft_topk(x, 3, method, **options), (x > 5).double())


@pytest.mark.parametrize("method", MATRIX_METHODS)
def test_keys_carry_a_payload_and_get_a_gradient(method):
    keys, payload = torch.tensor([3.0, 1.0, 2.0], requires_grad=True), torch.tensor([10.0, 20.0, 30.0])
    assert_close(soft_permutation(keys, method, temperature=1e-7) @ payload, torch.tensor([20.0, 30.0, 10.0]))
    (soft_permutation(keys, method, temperature=0.1) @ payload).square().sum().backward()
    assert (keys.grad != 0).all()


@every_method
def test_dtypes(method):
    with torch.autocast("cpu", torch.bfloat16):
        ranks = soft_rank(torch.tensor([100.2, 100.1, 100.0]), method)
    assert ranks.dtype == torch.float32
    assert ranks[0] > ranks[1] > ranks[2]
    for dtype in (torch.float16, torch.bfloat16):
        x = torch.randn(5).to(dtype)
        assert_close(soft_rank(x, method), soft_rank(x.float(), method).to(dtype))
    large = torch.tensor([2**40 + 1, 2**40])
    assert_close(soft_rank(large, method, temperature=1e-6), torch.tensor([2.0, 1.0]))


@every_method
def test_membership(method):
    membership = soft_topk(torch.tensor([5.0, 4.0, 0.0, -1.0]), 2, method)
    assert_close(membership, torch.tensor([1.0, 1.0, 0.0, 0.0]), atol=0.05, rtol=0)
    assert_close(soft_topk(randn(3), 5, method).sum().item(), 3.0)


@pytest.mark.parametrize("method", ["neural_sort", "soft_sort", "projection"])
@given(scale=st.sampled_from([0.001, 0.03, 1.0]), k=st.integers(1, 7))
def test_ranks_and_memberships_keep_the_order_and_their_range(method, scale, k):
    x = randn(20, 8).sort()[0] * scale
    for result, low, high in ((soft_rank(x, method), 1, 8), (soft_topk(x, k, method), 0, 1)):
        assert (result.diff() > -1e-12).all()
        assert_close(result, result.clamp(low, high))


@every_method
def test_infinite_scores_sort_to_their_ends(method):
    x = torch.tensor([math.inf, 0.3, -math.inf, 0.2, -math.inf], dtype=torch.float64, requires_grad=True)
    finite, ranks, values = x[[1, 3]], soft_rank(x, method), soft_sort(x, method)
    assert ranks[[0, 2, 4]].tolist() == [5, 1, 2]
    assert_close(ranks[[1, 3]], soft_rank(finite, method) + 2)
    assert values[[0, 1, 4]].tolist() == [-math.inf, -math.inf, math.inf]
    assert_close(values[2:4], soft_sort(finite, method))
    assert soft_topk(x, 1, method).tolist() == [1, 0, 0, 0, 0]
    assert torch.autograd.grad(ranks.square().sum(), x)[0].isfinite().all()


@every_method
@pytest.mark.parametrize("sentinel", [-1e9, torch.finfo(torch.float32).min])
def test_a_huge_score_leaves_the_others_their_order(method, sentinel):
    x = torch.tensor([2.0, sentinel, 1.0, 3.0], requires_grad=True)
    ranks = soft_rank(x, method, temperature=0.01)
    assert_close(ranks, torch.tensor([3.0, 1.0, 2.0, 4.0]), atol=0.03, rtol=0)
    assert torch.autograd.grad(ranks[0], x)[0].isfinite().all()
    assert_close(soft_rank(x, method, temperature=torch.tensor(0.01)), ranks)


@every_operator
def test_a_nan_stays_in_its_list(operator):
    x = randn(3, 5)
    x[1, 2] = math.nan
    result = operator(x)
    assert result[1].isnan().all()
    assert_close(result[::2], operator(x[::2]))


@every_operator
def test_shapes(operator):
    x, square = randn(2, 5, 3), operator.func is soft_permutation
    expected = torch.stack([torch.stack([operator(x[i, :, j]) for j in range(3)]) for i in range(2)])
    assert_close(operator(x, dim=1), expected if square else expected.mT)
    for shape in [(0,), (2, 0), (0, 3), (2, 1)]:
        assert operator(randn(shape)).shape == shape + shape[-1:] * square
    assert_close(operator(x[..., :1]), torch.vmap(operator)(x[..., :1]))


@pytest.mark.parametrize("n", [5, 100, 100_000])
def test_default_projection_gives_useful_ranks_at_any_length(n):
    x = randn(1 + 1000 // n, n, requires_grad=True)
    ranks = soft_rank(x, "projection")
    assert (ranks - 1 - x.argsort().argsort()).abs().mean() < 0.05 * n
    assert (torch.autograd.grad(ranks, x, torch.randn_like(x))[0] != 0).double().mean() > 0.4


@pytest.mark.parametrize("operator", [soft_permutation, soft_rank])
def test_an_impossible_size_is_refused_and_names_projection(operator):
    with pytest.raises(MemoryError, match="method='projection'"):
        operator(torch.zeros(10**6), "odd_even")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        *(({"temperature": t}, ValueError, "temperature") for t in (0, -1.0, math.nan, torch.tensor(-1.0))),
        ({"temperature": torch.ones(3)}, ValueError, "one number"),
        ({"method": "quick"}, ValueError, "method must be one of"),
        ({"method": "projection"}, ValueError, "soft_sort or soft_rank"),
        ({"distribution": "normal"}, ValueError, "distribution"),
        ({"mask": torch.ones(3)}, TypeError, "boolean"),
        ({"mask": torch.ones(4, dtype=torch.bool)}, ValueError, "broadcast"),
        ({"dim": 1}, IndexError, "out of range"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        soft_permutation(torch.zeros(3), **options)
