"""Two gloo processes on loopback against one process with the whole batch."""

import copy
import gc
import itertools
import os
import pickle
import subprocess
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, it would refer to the group for good
from torch import nn

from newton_losses import InjectFisher, NewtonLoss
from newton_losses._curvature import CURVATURES
from newton_losses.nn import PCADenoising, ZCAWhitening

# The output size, and where each batch of ten is cut between the processes.
LAYOUTS = {
    "tall": (3, [5, 2, 9, 0, 4, 7, 5] * 16),
    "wide": (16, [5, 3, 10, 6]),
    "matrix-free": (1100, [3, 10]),
}
CASES = [
    (kind, damping, layout)
    for kind, damping, layout in itertools.product([*CURVATURES, "layer"], ["auto", 0.5], LAYOUTS)
    if layout != "matrix-free" or kind == "hessian"
]
LAYERS = ["zca", "pca", "converted"]
NAN_STEP, SPIKE_STEP = 2, 12


def loss(y, q, weights):
    """A weight steepens the loss and leaves its value."""
    value = torch.sin(y - q).mean(1) + (y - q).square() @ torch.logspace(-2, 0, y.shape[1], dtype=y.dtype)
    return value + (weights - 1) * (value - value.detach())


def run(kind, damping, layout, rank=None):
    """The parameters' gradient at each step, and the final state."""
    torch.manual_seed(0)
    size, cuts = LAYOUTS[layout]
    group = None if rank is None else dist.group.WORLD
    model = nn.Linear(4, size, dtype=torch.float64)
    network = model if rank is None else nn.parallel.DistributedDataParallel(model)
    if kind == "layer":
        module = InjectFisher(damping, process_group=group)
    else:
        module = NewtonLoss(loss, kind, damping, process_group=group)
    module = pickle.loads(pickle.dumps(copy.deepcopy(module))) if kind == "layer" else copy.deepcopy(module)
    criterion = (lambda y, *rest: loss(module(y), *rest).mean()) if kind == "layer" else module
    gradients = []
    for step, cut in enumerate(cuts):
        batch = [torch.randn(10, 4).double(), torch.randn(10, size).double(), torch.ones(10).double()]
        batch[2][0] = {NAN_STEP: torch.nan, SPIKE_STEP: 1e6}.get(step, 1.0)
        x, *rest = batch if rank is None else (t.tensor_split([cut])[rank] for t in batch)
        if rank == 0:  # the other process knows nothing of these
            criterion(model(x), *rest)
            if kind != "layer":
                module.target(model(x), *rest)
        model.zero_grad()
        criterion(network(x), *rest).backward()
        gradients.append(model.weight.grad.clone())
    return gradients, module.get_extra_state()


def normalise(kind, rank=None):
    """A model's gradient and its output in eval() mode, after uneven and empty batches."""
    torch.manual_seed(0)
    group = dist.group.WORLD if rank is not None and kind != "converted" else None
    layer = PCADenoising(4, 2, process_group=group) if kind == "pca" else ZCAWhitening(4, process_group=group)
    model = copy.deepcopy(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), layer).double())
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model) if kind == "converted" else model
    for cut in (30, 0, 7):
        x, G = torch.randn(60, 3).double(), torch.randn(60, 4).double()
        part = slice(None) if rank is None else slice(cut, None) if rank else slice(cut)
        model(x[part]).backward(G[part])
    if rank is not None:
        dist.all_reduce(model[0].weight.grad)
    return model[0].weight.grad, model.eval()(x).detach()


def under_join(rank, group, **options):
    """What becomes of a loop in which one process has more batches."""
    model, criterion = (
        nn.parallel.DistributedDataParallel(nn.Linear(4, 3)),
        NewtonLoss(torch.cosh, process_group=group),
    )
    try:
        with model.join(**options):
            for _ in range(2 + rank):
                criterion(model(torch.randn(5, 4))).backward()
    except RuntimeError as error:
        return str(error)
    return "finished"


def worker(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2, timeout=timedelta(minutes=3)
    )
    torch.save([run(*case, rank) for case in CASES], f"{folder}/{rank}.pt")
    torch.save([normalise(kind, rank) for kind in LAYERS], f"{folder}/layers-{rank}.pt")
    outcomes = [
        under_join(rank, dist.group.WORLD, throw_on_early_termination=True),
        under_join(rank, None),
        under_join(rank, dist.group.WORLD),
    ]
    torch.save(outcomes, f"{folder}/join-{rank}.pt")
    dist.barrier()
    gc.collect()  # Gloo's threads can abort the exit, and run until nothing refers to the group
    dist.destroy_process_group()


if __name__ == "__main__":
    worker(int(sys.argv[1]), sys.argv[2])


def test_two_processes_match_one(tmp_path):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    workers = [
        subprocess.Popen([sys.executable, __file__, str(rank), tmp_path], env=environment) for rank in (0, 1)
    ]
    assert [worker.wait(timeout=300) for worker in workers] == [0, 0]
    for rank in (0, 1):
        torch.testing.assert_close(torch.load(tmp_path / f"layers-{rank}.pt"), list(map(normalise, LAYERS)))
    for thrown, alone, shared in (torch.load(tmp_path / f"join-{rank}.pt") for rank in (0, 1)):
        assert "exhausted" in thrown
        assert alone == "finished"
        assert "cannot be used under DistributedDataParallel.join()" in shared
    for case, *results in zip(CASES, *(torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)), strict=True):
        expected = run(*case)
        for found in results:
            torch.testing.assert_close(
                found,
                expected,
                rtol=1e-6,
                atol=1e-8,
                equal_nan=True,
                msg=lambda text, case=case: f"{case}: {text}",
            )
