"""The wrapper and the layer inside the machinery of real training loops."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from newton_losses import InjectFisher, NewtonLoss
from newton_losses._curvature import CURVATURES

KINDS = [*CURVATURES, "layer"]
every_kind = pytest.mark.parametrize("kind", KINDS)
both_dampings = pytest.mark.parametrize("damping", ["auto", 0.5])


def mild_loss(y, q):
    return torch.sqrt(1 + (y - q).square().sum(1))


def loss(y, q):
    """Stiff enough for a running Hessian to act."""
    return mild_loss(y, q) + (y - q)[:, 0].square() * 30


class Injected(nn.Module):
    def __init__(self, loss, damping, **options):
        super().__init__()
        self.loss, self.layer = loss, InjectFisher(damping, **options)

    def forward(self, y, q):
        return self.loss(self.layer(y), q).mean()


def build(kind, damping="auto", loss=loss, **layer_options):
    return Injected(loss, damping, **layer_options) if kind == "layer" else NewtonLoss(loss, kind, damping)


def gradient(criterion, y, *args):
    y = y.detach().requires_grad_()
    criterion(y, *args).backward()
    return y.grad


def state(criterion):
    (packed,) = criterion.state_dict().values()
    return packed


def warmed(kind, damping="auto"):
    criterion = build(kind, damping)
    for _ in range(6):
        gradient(criterion, *torch.randn(2, 8, 3))
    return criterion


@every_kind
@both_dampings
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_a_scaler_gives_the_float32_gradient(kind, damping, dtype):
    model, x, q = nn.Linear(4, 3), torch.randn(8, 4), torch.randn(8, 3)
    build(kind, damping, mild_loss)(model(x), q).backward()
    expected, model.weight.grad = model.weight.grad, None
    scaler, optimizer = torch.amp.GradScaler("cpu", init_scale=1024.0), torch.optim.SGD([model.weight], 0.1)
    criterion = build(
        kind, damping, mild_loss, **({} if damping == "auto" else {"grad_scale": scaler.get_scale})
    )
    with torch.autocast("cpu", dtype):
        y = model(x)
        value = criterion(y, q)
    assert y.dtype == dtype
    scaler.scale(value).backward()
    scaler.unscale_(optimizer)
    assert (model.weight.grad - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("curvature", CURVATURES)
def test_a_scaler_saves_small_float16_gradients(curvature):
    y, q = torch.randn(2, 8, 3)
    criterion = NewtonLoss(lambda y, q: 1e-8 * loss(y.float(), q), curvature)
    found = gradient(lambda y: 1e8 * criterion(y, q), y.half())
    assert_close(found.float(), gradient(NewtonLoss(loss, curvature), y, q), rtol=0.02, atol=1e-3)


@every_kind
@both_dampings
@pytest.mark.parametrize("fault", ["overflow", "nan"])
def test_a_bad_batch_reaches_the_scaler_and_not_the_state(kind, damping, fault):
    model, criterion, q = nn.Linear(4, 3), warmed(kind, damping), torch.randn(8, 3)
    before, weights = state(criterion), model.weight.clone()
    scale = 2.0**30 if fault == "overflow" else 2.0
    scaler, optimizer = (
        torch.amp.GradScaler("cpu", init_scale=scale),
        torch.optim.SGD(model.parameters(), 0.1),
    )
    q[2, 1] = torch.nan if fault == "nan" else 0
    with torch.autocast("cpu", torch.float16):
        value = criterion(model(torch.randn(8, 4)), q)
    scaler.scale(value).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == scale / 2
    assert torch.equal(model.weight, weights)
    assert torch.equal(state(criterion), before)


@both_dampings
@pytest.mark.parametrize("curvature", CURVATURES)
def test_accumulation_and_sums_of_losses_weight_the_directions(curvature, damping):
    y, q, other = torch.randn(3, 8, 3)
    criterion = warmed(curvature, damping).eval()
    first, second = gradient(criterion, y, q), gradient(criterion, y, other)
    total = gradient(
        lambda y: criterion(y, q) / 4 - 3 * criterion(y, other) + 0 * criterion(y, q) + y.sum(), y
    )
    assert_close(total, first / 4 - 3 * second + 1)


@every_kind
def test_a_retained_graph_repeats_its_gradient_and_counts_as_one_step(kind):
    criterion, (y, q) = warmed(kind), torch.randn(2, 8, 3)
    twin = copy.deepcopy(criterion)
    expected = gradient(twin, y, q)
    value = criterion(y.requires_grad_(), q)
    for retain in (True, True, False):
        assert torch.equal(torch.autograd.grad(value, y, retain_graph=retain)[0], expected)
    assert torch.equal(state(criterion), state(twin))
    with pytest.raises(RuntimeError, match="second time"):
        value.backward()


@every_kind
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(kind, reentrant):
    criterion, (y, q) = warmed(kind), torch.randn(2, 8, 3)
    twin = copy.deepcopy(criterion)
    found = gradient(lambda y: checkpoint(lambda y: criterion(y.tanh(), q), y, use_reentrant=reentrant), y)
    assert_close(found, gradient(lambda y: twin(y.tanh(), q), y))
    assert_close(state(criterion), state(twin))


@every_kind
def test_only_a_backward_pass_in_training_mode_changes_the_state(kind):
    criterion, (y, q) = warmed(kind), torch.randn(2, 8, 3)
    before = state(criterion)
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            assert criterion(y.requires_grad_(), q) == loss(y, q).mean()
            if kind != "layer":
                assert not criterion.target(y * 1, q * 1).requires_grad
    gradient(criterion.eval(), y, q)
    assert torch.equal(state(criterion), before)
    gradient(criterion.train(), y, q)
    assert not torch.equal(state(criterion), before)


def through_state_dict(criterion, kind):
    file = io.BytesIO()
    torch.save(criterion.state_dict(), file)
    file.seek(0)
    fresh = build(kind)
    fresh.load_state_dict(torch.load(file, weights_only=True))
    return fresh


@every_kind
@pytest.mark.parametrize(
    "duplicate",
    [
        through_state_dict,
        lambda criterion, _: copy.deepcopy(criterion).half().to("cpu", torch.bfloat16),
        lambda criterion, _: pickle.loads(pickle.dumps(criterion)),
    ],
)
def test_a_copy_continues_exactly_and_on_its_own(kind, duplicate):
    criterion = warmed(kind)
    twin = duplicate(criterion, kind)
    for _ in range(130):
        y, q = torch.randn(2, 8, 3)
        assert torch.equal(gradient(twin, y, q), gradient(criterion, y, q))
    assert torch.equal(state(twin), state(criterion))


@every_kind
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_resumes_after_one_step_of_any_batch(kind, tmp_path):
    criterion, twin, sizes = build(kind), build(kind), set()
    for _ in range(70):
        gradient(criterion, *torch.randn(2, 20, 3))
        sizes.add(state(criterion).shape)
    assert len(sizes) == 1
    dcp.save(criterion.state_dict(), checkpoint_id=tmp_path)
    gradient(twin, *torch.randn(2, 1, 3))
    loaded = twin.state_dict()
    dcp.load(loaded, checkpoint_id=tmp_path)
    twin.load_state_dict(loaded)
    assert torch.equal(state(twin), state(criterion))


@pytest.mark.filterwarnings("ignore:.*should not be instantiated", "ignore:The .grad attribute")
@pytest.mark.parametrize(
    ("kind", "backend"), [*((kind, "aot_eager") for kind in KINDS), ("layer", "inductor")]
)
def test_a_compiled_step_equals_the_eager_one(kind, backend):
    torch.compiler.reset()
    model, criterion = nn.Linear(4, 3), warmed(kind)
    twin = copy.deepcopy(criterion)
    step = torch.compile(
        lambda x, q: 2 * criterion(model(x), q), backend=backend, fullgraph=kind != "hessian"
    )
    for _ in range(30):
        x, q = torch.randn(8, 4), torch.randn(8, 3)
        expected = torch.autograd.grad(2 * twin(model(x), q), model.weight)
        assert_close(torch.autograd.grad(step(x, q), model.weight), expected)
    assert_close(state(criterion), state(twin), rtol=1e-5, atol=1e-6)


@pytest.mark.filterwarnings("ignore:.*should not be instantiated", "ignore:The .grad attribute")
def test_compiled_autograd_after_an_eager_forward_pass():
    criterion, (y, q) = warmed("fisher"), torch.randn(2, 8, 3)
    twin, value = copy.deepcopy(criterion), 2 * criterion(y.requires_grad_(), q)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        value.backward()
    assert_close(y.grad, gradient(lambda y: 2 * twin(y, q), y))
    assert_close(state(criterion), state(twin))


@every_kind
@both_dampings
@pytest.mark.parametrize("shape", [(8, 3), (3, 8)])
def test_a_step_never_reads_a_value_from_the_device(kind, damping, shape):
    criterion = warmed(kind, damping)
    for _ in range(2):
        assert gradient(criterion, *torch.empty(2, *shape, device="meta")).is_meta


@every_kind
@both_dampings
def test_scalars_kept_on_the_device_give_the_same_run(kind, damping, monkeypatch):
    batches = torch.randn(80, 2, 20, 3, dtype=torch.float64)
    batches[0, 1], batches[3, 1, 0], batches[34, 1, 0] = batches[0, 0], torch.nan, torch.nan

    def run():
        criterion = build(kind, damping)
        return [gradient(criterion, *batch) for batch in batches], state(criterion)

    expected = run()
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    found = run()
    assert_close(found, expected, equal_nan=True)


@pytest.fixture
def capture(monkeypatch):
    """Call it to make every tensor pass for a CUDA one whose stream is being captured."""

    def start(capturing=True):
        monkeypatch.setattr(torch.Tensor, "is_cuda", True)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing)

    return start


@every_kind
@pytest.mark.parametrize("training", [True, False])
def test_a_cuda_graph_may_not_freeze_automatic_damping(capture, kind, training):
    criterion, (y, q) = warmed(kind).train(training), torch.randn(2, 8, 3)
    before = state(criterion)
    capture()
    with pytest.raises(RuntimeError, match=r'CUDA graph: damping="auto".*Capture the model alone'):
        gradient(criterion, y, q)
    if kind != "layer":
        with pytest.raises(RuntimeError, match="CUDA graph"):
            criterion.target(y, q)
    assert torch.equal(state(criterion), before)
    capture(False)
    assert gradient(criterion, y, q).isfinite().all()


@pytest.mark.parametrize(
    ("kind", "damping", "options", "cause"),
    [
        ("hessian", 0.5, {}, "wait"),
        ("fisher", 0.0, {}, "wait"),
        ("layer", 0.5, {"grad_scale": lambda: 1.0}, "grad_scale"),
        ("layer", 0.5, {"grad_scale": 2.0}, None),
        ("fisher", 0.5, {}, None),
        ("sample_fisher", 0.5, {}, None),
    ],
)
def test_a_cuda_graph_takes_only_a_step_that_needs_no_host(capture, kind, damping, options, cause):
    criterion, batch = build(kind, damping, **options), torch.randn(2, 8, 3)
    expected = gradient(criterion, *batch)
    capture()
    if cause is None:
        assert torch.equal(gradient(criterion, *batch), expected)
    else:
        with pytest.raises(RuntimeError, match=f"CUDA graph.*{cause}"):
            gradient(criterion, *batch)
