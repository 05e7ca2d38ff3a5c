"""The wrapper around losses that it knows nothing about."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ... import InjectFisher, NewtonLoss
from ..naive import NaiveRankingLoss
from .timing import Case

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
    target = rows - torch.linalg.solve(matrix + torch.eye(len(matrix)), gradients.T).T
    y.grad = None
    ((y - target).square().sum() / (2 * len(y))).backward()


def _against_torch_func(name: str, curvature: str, loss: Loss, y: Tensor, labels: Tensor) -> Case:
    ours = partial(_step, NewtonLoss(loss, curvature), y, labels)
    peer = "vmap(hessian)" if curvature == "hessian" else "dense Fisher"
    return Case(f"{curvature} around {name}", ours, peer, partial(_by_hand, curvature, loss, y, labels))


def cases(wide: bool) -> Iterator[Case]:
    if not wide:
        y, labels = torch.randn(100, 10, requires_grad=True), torch.rand(100, 10)
        name, loss = "diffsort, n=10", NaiveRankingLoss()
        fisher, plain = (partial(_step, f, y, labels) for f in (NewtonLoss(loss), loss))
        yield Case(f"fisher around {name}", fisher, "no wrapper", plain, target=1 / 1.1)
        yield _against_torch_func(name, "hessian", loss, y, labels)
        return
    for count, size in [(1, 7), (100, 7), (4096, 7), (1, 300), (100, 300), (100, 3000)]:
        y, labels = torch.randn(count, size, requires_grad=True), torch.randint(size, (count,))
        for curvature in ("fisher", "hessian") if size < 1000 else ("fisher",):
            name = f"cross-entropy, {count}×{size}"
            yield _against_torch_func(name, curvature, cross_entropy, y, labels)
        layered = partial(_step, partial(_after, InjectFisher()), y, labels)
        by_hand = partial(_by_hand, "fisher", cross_entropy, y, labels)
        yield Case(f"InjectFisher before {name}", layered, "dense Fisher", by_hand)
