import math
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment
from torch.testing import assert_close

from newton_algorithms import (
    FenchelYoungLoss,
    Graph,
    Grid,
    SmoothedSquaredError,
    blackbox,
    imle,
    numpy_solver,
    shortest_path,
    smoothed,
)
from newton_losses import NewtonLoss

assignment = numpy_solver(linear_sum_assignment, dims=2)


def cheapest(costs):
    return costs == costs.amin(-1, keepdim=True)


def squared(solver, dims=2):
    return lambda costs, truth: (solver(costs) - truth).square().flatten(-dims).sum(-1)


def losses(solver, dims=2, noise="normal"):
    options = {"sigma": 0.5, "noise": noise}
    return {
        "fenchel-young": FenchelYoungLoss(solver, dims=dims, reduction="none", **options),
        "loss": smoothed(squared(solver, dims), dims=dims, **options),
        "algorithm": SmoothedSquaredError(smoothed(solver, dims=dims, **options), reduction="none"),
        "blackbox": squared(blackbox(solver, step=2.0), dims),
        "imle": squared(imle(solver, step=2.0, samples=2, **options), dims),
    }


METHODS = list(losses(shortest_path))
TWICE = METHODS[:3]


def problem(solver=shortest_path, batch=4):
    return torch.rand(batch, 4, 4).double().requires_grad_(), solver(torch.rand(batch, 4, 4).double())


def gradient(loss, costs, *args):
    torch.manual_seed(1)
    return torch.autograd.grad(loss(costs, *args).mean(), costs)[0]


@pytest.mark.parametrize("noise", ["normal", "gumbel"])
@pytest.mark.parametrize("method", TWICE)
def test_fused_derivatives_equal_autograd_even_with_walls(method, noise):
    loss, (costs, truth) = losses(shortest_path, noise=noise)[method], problem()
    costs, weights = costs.detach(), torch.rand(4).double()
    costs[0, 0, 3], truth[0, 0, 3] = math.inf, 0
    torch.manual_seed(1)
    values, gradients, hessian = loss.derivatives(costs, truth)
    torch.manual_seed(1)
    assert_close(loss(costs, truth), values)
    assert_close(gradient(loss, costs.requires_grad_(), truth) * 4, gradients)
    torch.manual_seed(1)
    blocks = torch.autograd.functional.hessian(lambda c: loss(c, truth) @ weights, costs, vectorize=True)
    assert_close(blocks.view(4, 16, 4, 16).sum((0, 2)), hessian(weights))
    vectors = torch.randn(3, 16, dtype=weights.dtype)
    assert_close(hessian.multiply(weights, vectors), vectors @ hessian(weights))


@pytest.mark.parametrize("method", TWICE)
def test_a_grid_too_large_for_the_matrix_gets_autograds_direction(method):
    loss, costs = losses(shortest_path)[method], 1 + torch.rand(2, 33, 33, dtype=torch.float64)
    truth = shortest_path(torch.rand_like(costs))
    fused, traced = (NewtonLoss(f, "hessian", 1e4) for f in (loss, lambda *args: loss(*args)))
    assert_close(*(1e4 * gradient(f, costs.requires_grad_(), truth) for f in (fused, traced)))


@pytest.mark.parametrize("method", TWICE)
def test_autocast_rounds_nothing(method):
    loss, (costs, truth), results = losses(shortest_path)[method], problem(), []
    for enabled in (False, True):
        torch.manual_seed(1)
        with torch.autocast("cpu", enabled=enabled):
            values, gradients, hessian = loss.derivatives(costs.detach().float(), truth.float())
            results.append((values, gradients, hessian(torch.ones(4))))
    assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize("solver", [shortest_path, assignment])
@pytest.mark.parametrize("method", METHODS)
def test_every_method_works_under_the_wrapper(method, solver):
    loss, (costs, truth) = losses(solver)[method], problem(solver)
    rows = 4 * gradient(loss, costs, truth).flatten(1)
    expected = rows @ (rows.T @ rows / 4 + torch.eye(16)).inverse() / 4
    assert rows.any()
    assert_close(gradient(NewtonLoss(loss, "fisher", 1.0), costs, truth).flatten(1), expected)
    if method in TWICE:
        fused, traced = (NewtonLoss(f, "hessian", 1.0) for f in (loss, lambda *args: loss(*args)))
        assert_close(gradient(fused, costs, truth), gradient(traced, costs, truth))
    else:
        with pytest.raises(RuntimeError, match="no second derivative"):
            gradient(NewtonLoss(loss, "hessian"), costs, truth)


@pytest.mark.parametrize("wrap", [blackbox, imle])
def test_interpolation_refuses_a_second_derivative_even_of_a_linear_loss(wrap):
    costs, truth = problem()
    (first,) = torch.autograd.grad((wrap(shortest_path)(costs) * truth).sum(), costs, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(first.sum(), costs, allow_unused=True)


def test_blackbox_formula():
    (costs, _), incoming, grid = problem(), torch.randn(4, 4, 4).double(), Grid(4)
    path = blackbox(shortest_path, step=3.0)(costs, grid)
    path.backward(incoming)
    assert torch.equal(path, shortest_path(costs, grid))
    assert_close(costs.grad, (shortest_path((costs + 3 * incoming).clamp(min=0), grid) - path) / 3)


def test_blackbox_passes_an_overflow_on_to_the_loss_scaler():
    costs, _ = problem()
    (blackbox(shortest_path)(costs).sum() * math.inf).backward()
    assert not costs.grad.isfinite().any()


@pytest.mark.parametrize("solver", [shortest_path, lambda c: shortest_path(c.mT).mT, assignment])
def test_fenchel_young_value_matches_its_gradient_when_noise_crosses_zero(solver):
    costs, truth = problem(solver)

    def loss(costs):
        torch.manual_seed(0)
        return FenchelYoungLoss(solver, sigma=1.0, reduction="none")(costs, truth)

    assert (loss(costs) >= 0).all()
    assert torch.autograd.gradcheck(loss, costs)


def test_only_perturbed_costs_may_be_negative_and_only_where_the_solver_needs_it():
    seen = []

    def spy(costs):
        seen.append(costs.min())
        return costs

    for nonnegative in (True, False):
        smoothed(numpy_solver(spy, dims=1, nonnegative=nonnegative))(torch.zeros(50))
        assert (min(seen) == 0) == nonnegative
    with pytest.raises(ZeroDivisionError):
        smoothed(lambda y: 1 / 0)(torch.zeros(2))
    with pytest.raises(ValueError, match="negative"):
        shortest_path(-torch.ones(2, 2))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "solve",
    [
        shortest_path,
        lambda costs: shortest_path(2 * costs.mT).mT,
        numpy_solver(linear_sum_assignment, dims=2, nonnegative=True),
    ],
    ids=["paths", "derived costs", "numpy"],
)
def test_a_solver_in_a_thread_pool_gives_the_same_results(method, solve):
    costs, truth = problem(solve)
    with ThreadPoolExecutor(2) as pool:
        pooled = losses(lambda batch: torch.stack(list(pool.map(solve, batch))))[method]
        found = gradient(pooled, costs, truth)
    assert type(found) is torch.Tensor
    assert found.any()
    assert_close(found, gradient(losses(solve)[method], costs, truth))


def test_another_thread_still_refuses_negative_costs_of_its_own():
    with ThreadPoolExecutor(1) as pool, pytest.raises(ValueError, match="negative"):
        smoothed(lambda _: pool.submit(shortest_path, -torch.ones(2, 2)).result())(torch.ones(2, 2))


@pytest.mark.parametrize("method", TWICE)
def test_problems_with_no_weight_are_left_out_of_the_hessian(method):
    costs, truth = problem()
    hessian = losses(shortest_path)[method].derivatives(costs.detach(), truth)[2]
    for weights in torch.tensor([[0, 2, 0, 0], [0, 0, 0, 0]], dtype=torch.float64):
        assert_close(hessian(weights), hessian(weights + 1) - hessian(torch.ones_like(weights)))


@pytest.mark.parametrize(
    "solver", [shortest_path, lambda c: shortest_path(c), partial(shortest_path, graph=Grid(4))]
)
def test_an_unbatched_grid_is_one_problem(solver):
    costs, truth = (x[0] for x in problem())
    for loss in (FenchelYoungLoss(solver), squared(smoothed(solver, sigma=0.5))):
        assert_close(gradient(loss, costs, truth), gradient(loss, costs[None], truth[None])[0])


def test_a_graph_solver_declares_its_axes():
    solver = partial(shortest_path, graph=Graph([(0, 1), (0, 1)], 0, 1))
    assert pickle.loads(pickle.dumps(FenchelYoungLoss(solver))).output_dims == 1


def test_one_solver_call_per_sample_serves_all_derivatives():
    calls = []
    loss = smoothed(lambda y: calls.append(y) or y.sin().sum(-1), samples=7)
    NewtonLoss(loss, "hessian")(torch.rand(3, 2, requires_grad=True)).backward()
    assert len(calls) == 7 + 1


@pytest.mark.parametrize("wrap", [smoothed, imle, FenchelYoungLoss])
def test_a_generator_seeds_the_noise_and_spares_the_global_one(wrap):
    arguments, state = problem()[: 2 if wrap is FenchelYoungLoss else 1], torch.get_rng_state()
    first, again, other = (
        wrap(shortest_path, sigma=1.0, generator=torch.Generator().manual_seed(seed))(*arguments)
        for seed in (0, 0, 1)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("method", METHODS)
def test_a_solver_may_overwrite_its_input(method):
    def careless(costs):
        solution = cheapest(costs)
        costs.zero_()
        return solution

    costs, truth = torch.rand(6, 3, requires_grad=True), torch.eye(3).repeat(2, 1)
    expected = gradient(losses(lambda c: cheapest(c).float(), 1)[method], costs, truth)
    assert_close(gradient(losses(lambda c: careless(c).float(), 1)[method], costs, truth), expected)


def test_parameters_of_a_smoothed_function_get_their_gradient():
    weight, y = torch.tensor(2.0, requires_grad=True), torch.ones(5, 3, requires_grad=True)
    NewtonLoss(smoothed(lambda y: weight * y.sum(-1), sigma=1e-3, dims=1))(y).backward()
    assert weight.grad.item() == pytest.approx(3, abs=0.01)


@pytest.mark.parametrize("solver", [lambda c: cheapest(c).to(c), shortest_path], ids=["torch", "paths"])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.filterwarnings("ignore:.*should not be instantiated")  # by torch's own compiler
def test_compiles_whole_and_keeps_device_and_dtype(method, solver):
    torch.compiler.reset()
    loss, (costs, truth) = losses(solver)[method], problem()
    compiled = torch.compile(lambda *args: loss(*args), backend="aot_eager", fullgraph=True)
    assert_close(gradient(compiled, costs, truth), gradient(loss, costs, truth))
    on_meta = gradient(loss, costs.to("meta", torch.float16), truth.to("meta", torch.float16))
    assert (on_meta.device.type, on_meta.dtype) == ("meta", torch.float16)
    assert loss(costs[:0], truth[:0]).shape == (0,)


def test_numpy_functions_may_return_arrays_or_numbers():
    costs = torch.rand(2, 3, 4)
    assert_close(numpy_solver(np.sort, dims=1)(costs), costs.sort().values)
    assert_close(numpy_solver(np.max, dims=2)(costs), costs.amax((1, 2)))
    assert_close(smoothed(lambda y: np.asarray(y).max(-1), sigma=1e-9)(costs), costs.amax(-1))


@pytest.mark.parametrize(
    "indices",
    [
        lambda c: (np.arange(3), c.argmin(1) - 3),
        lambda c: np.nonzero(c < 0.5),
        lambda c: (np.ones(3, bool), c.argmin(1)),
        lambda c: (np.array([0]), c.argmin(1)),
        lambda c: (slice(None), c[0].argmin()),
        lambda c: ([0], [c[0].argmin()]),
    ],
    ids=["negative", "ragged", "boolean", "broadcast", "slice", "lists"],
)
def test_a_batch_of_index_tuples_is_read_as_numpy_reads_each(indices):
    costs, expected = torch.rand(20, 3, 3), np.zeros((20, 3, 3), np.float32)
    for mask, own in zip(expected, costs.numpy(), strict=True):
        mask[indices(own)] = 1
    assert_close(numpy_solver(indices, dims=2)(costs), torch.from_numpy(expected))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_smoothed_squared_error_is_its_formula(reduction):
    solver, (costs, truth) = smoothed(shortest_path, sigma=0.5, dims=2), problem()
    loss, scale = SmoothedSquaredError(solver, reduction=reduction), 4 if reduction == "sum" else 1
    for x in (costs, truth):
        x.requires_grad_()
        torch.manual_seed(1)
        found = torch.autograd.grad(loss(costs, truth).mean(), x)[0]
        torch.manual_seed(1)
        assert_close(found, scale * torch.autograd.grad(squared(solver)(costs, truth).mean(), x)[0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: smoothed(abs, sigma=0), ValueError, "sigma"),
        (lambda: smoothed(abs, noise="cauchy"), ValueError, "noise"),
        (lambda: smoothed(abs, samples=1, variance_reduction="leave_one_out"), ValueError, "at least 2"),
        (lambda: smoothed(abs, generator=0), TypeError, "torch.Generator"),
        (lambda: smoothed(abs, dims=3)(torch.ones(2)), ValueError, "dims=3"),
        (lambda: smoothed(linear_sum_assignment)(torch.ones(2, 2)), TypeError, "numpy_solver"),
        (lambda: smoothed(lambda c: shortest_path(c).sum())(torch.ones(3, 2, 2)), ValueError, "per problem"),
        (lambda: blackbox(None), TypeError, "function"),
        (lambda: blackbox(abs, step=-1), ValueError, "step"),
        (lambda: blackbox(torch.sum)(torch.ones(2)), ValueError, "shaped like its costs"),
        (lambda: FenchelYoungLoss(cheapest)(torch.ones(2, 3), torch.ones(3)), ValueError, "true_solution"),
        (lambda: SmoothedSquaredError(smoothed(abs)), TypeError, "dims"),
        (lambda: assignment(torch.ones(3)), ValueError, "2 axes"),
        (lambda: numpy_solver(lambda c: (c.argmin(1),), dims=2)(torch.ones(9, 2, 2)), ValueError, "2 index"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
