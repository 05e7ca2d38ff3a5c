"""Every feature on a GPU, against itself on the CPU. Without `--cuda`, the device is an imitation."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch.testing import assert_close

import newton_algorithms as na
from newton_algorithms.sorting._methods import METHODS
from newton_losses import InjectFisher, NewtonLoss, diagnostics, linalg, nn
from newton_losses._core.torch_private import is_concrete, is_eager
from newton_losses._curvature import CURVATURES
from tests.imitation import ImitatedDevice

pytestmark = pytest.mark.gpu
randn = partial(torch.randn, dtype=torch.float64)
MATRIX_METHODS = [name for name, method in METHODS.items() if method.has_matrix]


def by_way_of_the_host(make, data, *, device=None, **options):
    return make(data, **options).to(device)


@pytest.fixture
def gpu(request, monkeypatch):
    """Runs a function of tensors on the device, and brings its results back."""

    def run(device, function, *tensors):
        results = function(*(x.to(device) for x in tensors))
        assert all(x.device.type == device for x in results)
        return [x.cpu() for x in results]

    def imitate(*arguments):
        with monkeypatch.context() as patch, ImitatedDevice():
            patch.setattr(is_concrete, "__code__", is_eager.__code__)  # a GPU's numbers can be read
            for name in (
                "tensor",
                "as_tensor",
            ):  # on "meta", these drop the numbers before any mode sees them
                patch.setattr(torch, name, partial(by_way_of_the_host, getattr(torch, name)))
            return run("meta", *arguments)

    return partial(run, "cuda") if request.config.getoption("cuda") else imitate


def with_gradient(function, x, *others):
    x = x.detach().requires_grad_()
    value = function(x, *others)
    return [value, torch.autograd.grad(value.sin().sum(), x)[0]]


def agree(gpu, function, *tensors, tolerance=1e-6):
    step = partial(with_gradient, function)
    assert_close(gpu(step, *tensors), step(*tensors), rtol=tolerance, atol=tolerance)


def lists(n=7):
    return randn(5, n), torch.randint(3, (5, n)), torch.rand(5, n) < 0.9


@pytest.mark.parametrize("method", METHODS)
def test_sorting_operators(gpu, method):
    operators = [na.soft_sort, na.soft_rank, partial(na.soft_topk, k=2), partial(na.soft_quantile, q=0.3)]
    for operator in operators + [na.soft_permutation] * (method in MATRIX_METHODS):
        x, _, mask = lists()
        agree(gpu, partial(operator, method=method), x)
        agree(gpu, lambda x, mask, operator=operator: operator(x, method=method, mask=mask), x, mask)


@pytest.mark.parametrize("method", MATRIX_METHODS)
@pytest.mark.parametrize(
    "make",
    [
        *(na.RankingLoss, na.RobustRankingLoss, na.NDCGLoss, na.SpearmanLoss, na.ReciprocalRankLoss),
        *(na.AveragePrecisionLoss, partial(na.RecallLoss, 2), partial(na.TopKLoss, 2)),
    ],
)
def test_ranking_losses(gpu, make, method):
    loss, (x, labels, mask) = make(method), lists()
    agree(gpu, loss, x, labels, mask)
    agree(gpu, loss, x, labels[:, 0])
    agree(gpu, lambda x, labels, weights: loss(x, labels, weights=weights), x, labels, x.abs())


def test_a_temperature_on_the_device_is_learned_and_a_bad_one_gives_nan(gpu):
    def loss(temperature, *arguments):
        return na.RankingLoss(temperature=temperature)(*arguments)

    agree(gpu, loss, torch.tensor(0.7).double(), *lists())
    for bad in (0.0, -1.0):
        assert gpu(lambda *arguments: [loss(*arguments)], torch.tensor(bad), *lists())[0].isnan()


def residual(y, q):
    return F.pad(y - q, (1, 1)).diff(n=2).square().sum(1)


def steps(make, scores, *others):
    criterion = make()
    return [with_gradient(criterion, x, *others)[1] for x in scores]


@pytest.mark.parametrize("damping", ["auto", 0.5])
@pytest.mark.parametrize("curvature", CURVATURES)
@pytest.mark.parametrize("loss", [residual, na.RankingLoss(), na.NDCGLoss(), na.RobustRankingLoss("bitonic")])
def test_the_wrapper(gpu, loss, curvature, damping):
    run, tensors = (
        partial(steps, partial(NewtonLoss, loss, curvature, damping)),
        (randn(4, 16, 6), randn(16, 6).abs()),
    )
    assert_close(gpu(run, *tensors), run(*tensors), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("damping", ["auto", 0.5])
def test_the_layer(gpu, damping):
    agree(gpu, lambda y, q: residual(InjectFisher(damping)(y), q).mean(), *randn(2, 8, 6))


def covariance(x):
    return x @ x.mT


@pytest.mark.parametrize(
    "function",
    [
        *(
            partial(root, method=method)
            for root in (linalg.sqrtm, linalg.inv_sqrtm)
            for method in ("eigh", "halley", "newton_schulz")
        ),
        partial(linalg.sqrtm, method="newton_schulz", steps=5),
        lambda A: linalg.eigh(A).eigenvalues,
        lambda A: linalg.eigh(A).eigenvectors.square(),
        lambda A: linalg.solve_spd(A, A[..., 0].cos()),
        diagnostics.spectral_flatness,
        diagnostics.spectral_anisotropy,
    ],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 5e-3), (torch.float64, 1e-6)])
def test_linear_algebra(gpu, function, dtype, tolerance):
    agree(gpu, lambda x: function(covariance(x)), randn(3, 5, 20).to(dtype) / 4, tolerance=tolerance)


def test_a_batch_beyond_cusolvers_limit(gpu):
    agree(gpu, lambda x: linalg.sqrtm(covariance(x)), randn(70_000, 2, 5))


@pytest.mark.parametrize(
    "make", [nn.CovariancePooling, partial(nn.ZCAWhitening, 6), partial(nn.PCADenoising, 6, 3)]
)
def test_layers(gpu, make):
    def train_then_evaluate(x):
        layer = make().to(x)
        return layer(x) + layer.eval()(x)

    agree(gpu, train_then_evaluate, randn(8, 6, 4, 4), tolerance=1e-5)


GRAPH = na.Graph([(0, 1), (1, 2), (0, 2), (2, 3), (1, 3)], 0, 3)


@pytest.mark.parametrize(("graph", "shape"), [(None, (3, 4, 4)), (GRAPH, (3, 5))])
@pytest.mark.parametrize(
    "function",
    [
        lambda costs, other, graph: na.soft_shortest_path(costs, graph),
        lambda costs, other, graph: na.soft_shortest_path(costs, graph, steps=8),
        lambda costs, other, graph: na.soft_shortest_path(costs, graph, loop="while"),
        lambda costs, other, graph: na.RouteLoss()(costs, na.shortest_path(other, graph), graph),
        lambda costs, other, graph: na.SPOPlusLoss(partial(na.shortest_path, graph=graph))(costs, other),
        lambda costs, other, graph: na.blackbox(partial(na.shortest_path, graph=graph))(costs) * other,
        lambda costs, other, graph: (
            na.regret(partial(na.shortest_path, graph=graph), costs, other) + costs.sum()
        ),
    ],
)
def test_paths(gpu, function, graph, shape):
    agree(gpu, partial(function, graph=graph), *(0.5 + randn(2, *shape).abs()))


@pytest.mark.parametrize("solver", [na.shortest_path, na.numpy_solver(linear_sum_assignment, dims=2)])
def test_estimators_find_the_solution_under_faint_noise(gpu, solver):
    def run(costs):
        truth = solver(costs)
        losses = [
            (estimator(solver, sigma=1e-9)(costs) - truth).abs().sum() for estimator in (na.smoothed, na.imle)
        ]
        losses.append(na.FenchelYoungLoss(solver, sigma=1e-9)(costs, truth))
        return [*losses, torch.autograd.grad(sum(losses), costs)[0]]

    results = gpu(lambda costs: run(costs.requires_grad_()), 0.5 + randn(3, 4, 4).abs())
    assert all(result.abs().max() < 1e-6 for result in results)
