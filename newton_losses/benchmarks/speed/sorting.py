"""Sorting beside diffsort, torchsort, and the published formulas of NeuralSort and SoftSort in plain torch.

Every case is a forward and a backward pass. Peers get their networks and targets ready made.
"""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy, cross_entropy, one_hot

import newton_algorithms as ours

from ... import NewtonLoss
from . import sorting_defaults
from .sorting_input import Function, Input
from .sorting_peers import diffsort_network, peer_matrix
from .timing import Case

_TOP = 2


def _ranking(method: str, shape: Input, curvature: str | None = None, distribution: str = "cauchy") -> Case:
    """Our loss, or the whole Newton step on it, against the peer's plain step."""
    _, labels, mask = shape.draw()
    peer_name, matrix = peer_matrix(method, shape.n, distribution)
    truth = one_hot(labels.argsort(), shape.n).to(shape.dtype)
    truth = truth.mT.contiguous().mT if peer_name == "diffsort" else truth
    bounded = matrix if distribution == "cauchy" else lambda x: matrix(x).clamp(max=1)
    loss: torch.nn.Module = ours.RankingLoss(method, distribution=distribution)
    name = f"RankingLoss {method}" + ("" if distribution == "cauchy" else f" {distribution}")
    if curvature is not None:
        loss, name = NewtonLoss(loss, curvature), f"{name}, {curvature} step"
        peer_name += " (plain)"
    return shape.case(
        name,
        lambda x: loss(x, labels, mask),
        peer_name,
        lambda x: binary_cross_entropy(bounded(x), truth),
    )


def _operators(method: str, shape: Input) -> Iterator[Case]:
    mask, ranks = shape.draw()[2], torch.arange(1, shape.n + 1, dtype=shape.dtype)
    peer_name, matrix = peer_matrix(method, shape.n)

    def spread(weights: Tensor, x: Tensor) -> Tensor:
        p = matrix(x)
        return weights @ p if peer_name == "diffsort" else weights @ p / p.sum(1)

    pairs: dict[str, tuple[Callable[..., Tensor], Function]] = {
        "soft_permutation": (ours.soft_permutation, matrix),
        "soft_sort": (ours.soft_sort, lambda x: (matrix(x) * x[:, None]).sum(2)),
        "soft_rank": (ours.soft_rank, partial(spread, ranks)),
        "soft_topk": (partial(ours.soft_topk, k=_TOP), partial(spread, (ranks > shape.n - _TOP).to(ranks))),
    }
    if peer_name == "diffsort":  # its own sorted values spare it the matrix's backward pass
        network = diffsort_network(method, shape.n)
        pairs["soft_sort"] = (ours.soft_sort, lambda x: network(x)[0])
    for name, (mine, peer) in pairs.items():
        yield shape.case(f"{name} {method}", partial(mine, method=method, mask=mask), peer_name, peer)


def _projection(operator: str, shape: Input) -> Iterator[Case]:
    if find_spec("torchsort") is not None:
        import torchsort

        strength = 2 / shape.n
        mine = partial(getattr(ours, operator), method="projection", temperature=strength)
        peer = partial(getattr(torchsort, operator), regularization_strength=strength)
        yield shape.case(f"{operator} projection", mine, "torchsort", peer)


def _default_rank(shape: Input) -> Iterator[Case]:
    if find_spec("torchsort") is not None:
        from torchsort import soft_rank

        peer = partial(soft_rank, regularization_strength=2 / shape.n)
        yield shape.case("soft_rank laplace", ours.soft_rank, "torchsort", peer)


def _default_top_k(shape: Input, k: int) -> Case:
    classes = torch.randint(shape.n, (shape.batch,))
    mine, peer = partial(ours.TopKLoss(k), labels=classes), partial(cross_entropy, target=classes)
    return shape.case(f"TopKLoss laplace, k = {k}", mine, "cross-entropy", peer)


def _metric_losses(shape: Input, curvature: str | None) -> Iterator[Case]:
    """Each beside the same loss of the same labels on a peer's operator, under the same curvature."""
    n, labels = shape.n, shape.draw()[1]
    grades, classes = labels % 4, labels[:, 0]
    discounts = 1 / torch.log2(torch.arange(n + 1.0, 1, -1))
    network, softmax = peer_matrix("bitonic", n), peer_matrix("neural_sort", n)

    def ndcg(x: Tensor) -> Tensor:
        gains = 2.0**grades - 1
        return 1 - ((discounts @ softmax[1](x) * gains).sum(1) / (gains.sort()[0] @ discounts)).mean()

    truth = one_hot(labels.argsort(), n).to(shape.dtype)

    def robust(x: Tensor) -> Tensor:
        return binary_cross_entropy(softmax[1](x), truth, reduction="none").mean((1, 2)).atan().mean()

    rows: list[tuple[torch.nn.Module, Tensor, str, Function]] = [
        (
            ours.TopKLoss(_TOP, "bitonic", temperature=0.1),
            classes,
            network[0],
            lambda x: -network[1](x)[:, -_TOP:].sum(1).gather(1, classes[:, None]).log().mean(),
        ),
        (ours.NDCGLoss("neural_sort", temperature=0.1), grades, softmax[0], ndcg),
        (ours.NDCGLoss(), grades, softmax[0], ndcg),
        (ours.RobustRankingLoss("neural_sort"), labels, softmax[0], robust),
    ]
    if find_spec("torchsort") is not None and curvature != "hessian":  # it has no second derivative
        from torchsort import soft_rank

        def spearman(x: Tensor) -> Tensor:
            truth = labels.argsort().argsort() + 1
            return (soft_rank(x, regularization_strength=2 / n) - truth).square().mean() * (6 / (n * n - 1))

        rows.append((ours.SpearmanLoss(), labels, "torchsort", spearman))
    for loss, targets, peer_name, peer in rows:
        name = f"{type(loss).__name__} {loss.method}" + ("" if curvature is None else f", {curvature} step")
        if curvature is not None:
            loss, peer = NewtonLoss(loss, curvature), NewtonLoss(peer, curvature)
        yield shape.case(name, partial(loss, labels=targets), peer_name, peer)


def _named() -> Iterator[Case]:
    for n in (5, 10, 32):
        yield _ranking("odd_even", Input(n))
    for method in ("bitonic", "neural_sort", "soft_sort"):
        yield _ranking(method, Input(16))
    for n in (100, 1000, 10_000):
        yield from _projection("soft_rank", Input(n))
        yield from _projection("soft_sort", Input(n))
        yield from _default_rank(Input(n))
    for shape in (Input(256, 256), Input(30_000, 16)):
        yield _default_top_k(shape, 5)


def _sweep() -> Iterator[Case]:
    odd = [Input(12, layout=layout) for layout in ("masked", "strided", "in a model")]
    small = [Input(3, 1), Input(7, 4096), Input(20, dtype=torch.float64), *odd]
    for method, long in (("odd_even", 96), ("bitonic", 256), ("neural_sort", 1024), ("soft_sort", 1024)):
        for shape in [*small[: None if method in ("odd_even", "neural_sort") else 2], Input(long, 1)]:
            yield _ranking(method, shape)
    for distribution in ("logistic", "gaussian", "reciprocal", "optimal", "logistic_phi"):
        yield _ranking("odd_even", Input(14), distribution=distribution)
    for shape in (Input(3, 1), Input(7, 4096), odd[0]):
        for curvature in ("fisher", "sample_fisher", "hessian"):
            yield _ranking("odd_even", shape, curvature)
    for method, long in (("odd_even", 96), ("neural_sort", 1024)):
        for shape in (Input(3, 1), Input(7, 4096), Input(40), odd[0], Input(long, 1)):
            yield from _operators(method, shape)
    for shape in (Input(3, 1), Input(7, 4096), Input(1024, 1), Input(300, dtype=torch.float64), odd[1]):
        yield from _projection("soft_rank", shape)
        yield from _default_rank(shape)
    for shape, k in ((Input(100, 32), 1), (Input(1000, 512), 10), (Input(5000, 64, torch.float64), 100)):
        yield _default_top_k(shape, k)
    for shape in (Input(4, 1), Input(8, 4096), Input(64)):
        yield from _metric_losses(shape, None)
    for curvature in ("fisher", "sample_fisher", "hessian"):
        yield from _metric_losses(Input(16), curvature)
    yield from sorting_defaults.cases()


def cases(wide: bool) -> Iterator[Case]:
    return _sweep() if wide else _named()
