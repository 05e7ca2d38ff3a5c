"""The wrapper around losses that it knows nothing about."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from newton_algorithms import RankingLoss

from ... import InjectFisher, NewtonLoss
from ..naive import NaiveRankingLoss
from .timing import RUN, Case, from_the_start

Loss = Callable[[Tensor, Tensor], Tensor]


def _step(loss: Loss, y: Tensor, labels: Tensor) -> None:
    y.grad = None
    loss(y, labels).backward()


def _after(layer: nn.Module, y: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(layer(y), labels)


def _by_hand(curvature: str, loss: Loss, y: Tensor, labels: Tensor) -> None:
    """The paper's step as one would write it with `torch.func`."""
    rows = y.detach()
    (gradients,) = torch.autograd.grad(loss(y, labels) * len(y), y)
    if curvature == "hessian":
        one_row = torch.func.hessian(lambda row, label: loss(row[None], label[None]))
        matrix = torch.func.vmap(one_row)(rows, labels).mean(0)
    else:
        matrix = gradients.T @ gradients / len(y)
    target = rows - torch.linalg.solve(matrix + torch.eye(len(matrix), device=y.device), gradients.T).T
    y.grad = None
    ((y - target).square().sum() / (2 * len(y))).backward()


def _against_torch_func(name: str, curvature: str, loss: Loss, y: Tensor, labels: Tensor) -> Case:
    ours = partial(_step, NewtonLoss(loss, curvature, 1.0), y, labels)
    peer = "vmap(hessian)" if curvature == "hessian" else "dense Fisher"
    return Case(
        f"{curvature}, λ = 1, around {name}", ours, peer, partial(_by_hand, curvature, loss, y, labels)
    )


def _against_plain(name: str, curvature: str, loss: Loss, peer: tuple[str, Loss], *arguments: Tensor) -> Case:
    """Automatic damping, averaged over a run, against the peer's plain step."""
    ours = from_the_start(lambda: partial(_step, NewtonLoss(loss, curvature), *arguments))
    return Case(
        f"{curvature} around {name}, mean of {RUN}", ours, peer[0], partial(_step, peer[1], *arguments), RUN
    )


def _lists(n: int) -> tuple[Tensor, Tensor]:
    return torch.randn(100, n, requires_grad=True), torch.rand(100, n)


def _classes(count: int, size: int) -> tuple[Tensor, Tensor]:
    return torch.randn(count, size, requires_grad=True), torch.randint(size, (count,))


def cases(wide: bool) -> Iterator[Case]:
    diffsort = NaiveRankingLoss()
    for n in (6, 7, 8, 9, 16, 24) if wide else (5, 10, 32):
        yield _against_plain(
            f"RankingLoss, 100×{n}", "hessian", RankingLoss(), ("diffsort (plain)", diffsort), *_lists(n)
        )
    for n in (5, 20) if wide else (10,):
        for curvature in ("fisher", "hessian"):
            yield _against_plain(
                f"diffsort, 100×{n}", curvature, diffsort, ("no wrapper", diffsort), *_lists(n)
            )
    if not wide:
        yield _against_torch_func("diffsort, 100×10", "hessian", diffsort, *_lists(10))
        return
    classifiers: list[tuple[int, int, str, Loss]] = [
        (256, 1000, "cross-entropy", cross_entropy),
        (256, 32_000, "cross-entropy", cross_entropy),
        (600, 2500, "nn.CrossEntropyLoss", nn.CrossEntropyLoss()),
    ]
    for count, size, name, loss in classifiers:
        arguments = _classes(count, size)
        for curvature in ("fisher", "hessian"):
            yield _against_plain(f"{name}, {count}×{size}", curvature, loss, ("no wrapper", loss), *arguments)
    for count, size in [(1, 7), (100, 7), (4096, 7), (1, 300), (100, 300), (100, 3000), (17, 130), (900, 23)]:
        y, labels = _classes(count, size)
        for curvature in ("fisher", "hessian") if size < 1000 else ("fisher",):
            name = f"cross-entropy, {count}×{size}"
            yield _against_torch_func(name, curvature, cross_entropy, y, labels)
        layered = partial(_step, partial(_after, InjectFisher(1.0)), y, labels)
        by_hand = partial(_by_hand, "fisher", cross_entropy, y, labels)
        yield Case(f"InjectFisher, λ = 1, before {name}", layered, "dense Fisher", by_hand)
