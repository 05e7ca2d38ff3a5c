"""What only a real CUDA device can show: waits, graphs, mixed precision, the compiler and NCCL."""

import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close

import newton_algorithms as na
from newton_losses import InjectFisher, NewtonLoss, diagnostics, linalg, nn
from newton_losses._curvature import CURVATURES
from newton_losses.benchmarks.cli import main
from newton_losses.benchmarks.storage import load_runs
from tests.test_gpu import covariance, lists, randn, residual, steps, with_gradient

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _needs_cuda(request):
    if not request.config.getoption("cuda"):
        pytest.skip("this cannot be imitated")


def assert_near(actual, expected, tolerance):
    for found, right in zip(actual, expected, strict=True):
        assert (found.cpu().double() - right.cpu()).norm() <= tolerance * right.norm().item()


@pytest.mark.parametrize(
    "function", [na.RankingLoss(), na.RankingLoss("bitonic"), lambda x, *_: na.soft_rank(x)]
)
def test_sorting_replays_in_a_cuda_graph(function):
    """The recording fails if anything waits for the host."""
    (x, *others), graph, stream = (
        (tensor.cuda() for tensor in lists()),
        torch.cuda.CUDAGraph(),
        torch.cuda.Stream(),
    )
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        with_gradient(function, x, *others)
    with torch.cuda.graph(graph, stream=stream):
        recorded = with_gradient(function, x, *others)
    x.normal_()
    graph.replay()
    assert_close(recorded, with_gradient(function, x, *others))


@pytest.mark.filterwarnings("ignore::UserWarning")  # the compiler's advice
def test_damping_advances_under_reduce_overhead():
    scores, target = randn(12, 16, 6).cuda(), randn(16, 6).cuda()
    eager, compiled = (NewtonLoss(residual, "sample_fisher") for _ in range(2))
    step = torch.compile(compiled, mode="reduce-overhead")
    for i, x in enumerate(scores):
        torch.compiler.cudagraph_mark_step_begin()
        assert_close(*(with_gradient(criterion, (1 + i) * x, target) for criterion in (step, eager)))


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize(
    "make",
    [
        *(na.RankingLoss, partial(na.RobustRankingLoss, "bitonic"), partial(na.RankingLoss, "neural_sort")),
        *(na.NDCGLoss, na.SpearmanLoss, na.ReciprocalRankLoss, na.AveragePrecisionLoss),
        *(partial(na.TopKLoss, 2), partial(na.RecallLoss, 2)),
        *(partial(NewtonLoss, na.RankingLoss(), curvature) for curvature in CURVATURES),
        partial(NewtonLoss, na.RankingLoss(), "fisher", 0.5),
        partial(NewtonLoss, na.RankingLoss(), "sample_fisher", 0.5),
    ],
)
def test_a_step_never_waits(make):
    loss, (x, labels, mask) = make(), (tensor.cuda() for tensor in lists())
    calls = [(x, labels), (x, labels, mask), (x, labels[:, 0])]
    for arguments in calls:
        with_gradient(loss, *arguments)
    torch.cuda.set_sync_debug_mode("error")
    try:
        gradients = [with_gradient(loss, *arguments)[1] for arguments in calls]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("curvature", CURVATURES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("loss", [na.RankingLoss(), na.NDCGLoss(), na.TopKLoss(2), residual])
def test_mixed_precision_learns_after_the_scale_has_overflowed(loss, dtype, curvature):
    model, criterion = torch.nn.Linear(8, 1).cuda(), NewtonLoss(loss, curvature)
    optimizer, scaler = torch.optim.Adam(model.parameters(), 0.03), torch.amp.GradScaler(init_scale=2.0**30)
    features, values = torch.randn(32, 6, 8).cuda(), []
    labels = (features[..., 0] > 0.3).float()
    for _ in range(80):
        optimizer.zero_grad()
        with torch.autocast("cuda", dtype):
            values.append(criterion(model(features).squeeze(2), labels))
        scaler.scale(values[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
    assert values[-1] < 0.7 * values[0]
    assert criterion.get_extra_state().isfinite().all()


@pytest.mark.parametrize("method", ["eigh", "halley", "newton_schulz"])
@pytest.mark.parametrize("samples", [20, 200])
def test_roots_under_tf32(monkeypatch, method, samples):
    A = covariance(randn(4, 64, samples)).float()
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    root = linalg.sqrtm(A.cuda(), method=method)
    assert_near([root.double() @ root.double()], [A], 3e-4)
    assert linalg.sqrtm(root).isfinite().all()


@pytest.mark.parametrize("n", [16, 32, 33, 200, 600])
def test_float32_eigenvectors_are_as_exact_as_on_the_cpu(n):
    """Torch picks among cuSOLVER's methods by size, and their errors differ."""
    basis, values = torch.linalg.qr(randn(2, n, n)).Q, 1 + 2 * (torch.arange(n) >= n // 2)
    A, weights = basis * values @ basis.mT, randn(n, n)

    def projector(A):
        return covariance(linalg.eigh(A).eigenvectors[..., n // 2 :]) * weights.to(A)

    for function in (projector, linalg.sqrtm):
        assert_near(with_gradient(function, A.float().cuda()), with_gradient(function, A), 1e-4)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (na.soft_rank, (3, 100_000)),
        (partial(na.soft_topk, k=50), (3, 100_000)),
        (na.soft_sort, (70_000, 9)),
        (partial(na.soft_rank, method="bitonic"), (70_000, 9)),
        (lambda x: na.RankingLoss()(x, x.detach().double().mul(1000).floor() % 7), (70_000, 9)),
        (lambda x: na.TopKLoss(5)(x, x.argmin(1)), (64, 30_000)),
        (lambda x: na.NDCGLoss()(x, x.argmin(1)), (512, 512)),
    ],
)
def test_large_inputs_in_float32(function, shape):
    def run(x):
        value = function(x.requires_grad_())
        return value, torch.autograd.grad(value.square().sum(), x)[0]

    x = torch.randn(shape)
    assert_near(run(x.cuda()), run(x.double()), 1e-3)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: lambda x: na.RankingLoss()(x, x.cos()), (16, 5)),
        (lambda: lambda x: na.NDCGLoss()(x, x.cos() > 0.8), (16, 20)),
        (lambda: partial(NewtonLoss(F.cross_entropy), target=torch.arange(16).cuda()), (16, 20)),
        (lambda: torch.nn.Sequential(InjectFisher(), torch.nn.Tanh()), (16, 20)),
        (lambda: nn.ZCAWhitening(6).cuda(), (8, 6, 4, 4)),
        (nn.CovariancePooling, (8, 6, 4, 4)),
        (lambda: lambda x: na.soft_shortest_path(x.exp()), (3, 4, 4)),
    ],
)
def test_the_compiler_keeps_the_results(make, shape):
    torch.compiler.reset()
    x = torch.randn(shape).cuda()
    assert_near(with_gradient(torch.compile(make()), x), with_gradient(make(), x), 1e-3)


def test_a_group_of_one_under_nccl(tmp_path):
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        tensors, x = (randn(4, 16, 6).cuda(), randn(16, 6).cuda()), torch.randn(8, 6, 4, 4).cuda()

        def run(**group):
            makers = [
                partial(NewtonLoss, residual, curvature, damping, **group)
                for curvature in CURVATURES
                for damping in ("auto", 0.5)
            ]
            whitened = with_gradient(nn.ZCAWhitening(6, **group).cuda(), x)
            return [steps(make, *tensors) for make in makers], whitened

        assert_close(run(process_group=dist.group.WORLD), run(), rtol=1e-4, atol=1e-5)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("curvature", CURVATURES)
def test_a_state_moves_between_devices(curvature):
    scores, target = randn(45, 64, 6), randn(64, 6)
    expected, state = steps(partial(NewtonLoss, residual, curvature), scores, target), None
    for i, x in enumerate(scores):
        criterion, device = NewtonLoss(residual, curvature), ("cpu", "cuda")[i % 2]
        if state is not None:
            criterion.load_state_dict(state)
        assert_near(with_gradient(criterion, x.to(device), target.to(device))[1:], expected[i : i + 1], 1e-6)
        state = criterion.state_dict()


def test_sharpness():
    A, w = covariance(randn(30, 30)).cuda(), randn(30).cuda().requires_grad_()
    found = diagnostics.sharpness(lambda: w @ A @ w / 2, [w])
    assert float(found) == pytest.approx(torch.linalg.eigvalsh(A)[-1].item(), rel=1e-2)


@pytest.mark.parametrize(
    "line",
    [
        "sort --model cnn",
        "sort --loss naive",
        "path --model resnet",
        "path --method route",
        "inverse --problem darcy --dims 2",
        "inverse --problem deblur",
    ],
)
def test_training_commands(monkeypatch, tmp_path, line):
    monkeypatch.setattr(sys, "argv", ["", *line.split(), "--steps=10", "--device=cuda", f"--out={tmp_path}"])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert {run.diverged for run in load_runs(tmp_path / "results.json")} == {False}
