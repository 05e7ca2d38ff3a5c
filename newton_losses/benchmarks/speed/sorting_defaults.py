"""The default method's operators and losses, each beside the fastest relaxation that does the same job.

A peer relaxes only the ranks that its job needs, and gets the indices of the relevant items ready made.
"""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy, one_hot

import newton_algorithms as ours

from .sorting_input import Input
from .sorting_peers import laplace_membership, lapsum_threshold, peer_matrix, sigmoid_places, soft_sort_top
from .timing import Case

_FEW_ROWS = 3  # up to this k, SoftSort's rows are quicker than LapSum's threshold
_QUANTILE = 0.9


def _top_k(shape: Input, k: int) -> Iterator[Case]:
    classes = torch.randint(shape.n, (shape.batch, 1))

    def memberships(x: Tensor) -> Tensor:
        return soft_sort_top(x, k) if k <= _FEW_ROWS else laplace_membership(x, lapsum_threshold(x, k))

    def loss(x: Tensor) -> Tensor:
        if k <= _FEW_ROWS:
            return -soft_sort_top(x, k).gather(1, classes).log().mean()
        return -laplace_membership(x.gather(1, classes), lapsum_threshold(x, k)).log().mean()

    peer_name = "SoftSort's top rows" if k <= _FEW_ROWS else "LapSum in torch"
    yield shape.case(f"soft_topk laplace, k = {k}", partial(ours.soft_topk, k=k), peer_name, memberships)
    mine = partial(ours.TopKLoss(k), labels=classes[:, 0])
    yield shape.case(f"TopKLoss laplace, k = {k}", mine, peer_name, loss)


def _matrix(shape: Input) -> Iterator[Case]:
    labels, matrix = shape.draw()[1], peer_matrix("soft_sort", shape.n)[1]
    truth, mine = one_hot(labels.argsort(), shape.n).to(shape.dtype), ours.RankingLoss("laplace")
    yield shape.case("soft_permutation laplace", ours.soft_permutation, "SoftSort in torch", matrix)
    yield shape.case(
        "RankingLoss laplace",
        partial(mine, labels=labels),
        "SoftSort in torch",
        lambda x: binary_cross_entropy(matrix(x), truth),
    )


def _weighted_ranking(method: str, shape: Input) -> Case:
    labels, weights = shape.draw()[1], torch.rand(shape.batch, shape.n, dtype=shape.dtype)
    truth, (peer_name, matrix) = one_hot(labels.argsort(), shape.n).to(weights), peer_matrix(method, shape.n)
    return shape.case(
        f"RankingLoss {method}, weights",
        partial(ours.RankingLoss(method), labels=labels, weights=weights),
        peer_name,
        lambda x: binary_cross_entropy(matrix(x), truth, weights[:, None]),
    )


def _sorted_values(shape: Input) -> Iterator[Case]:
    from torchsort import soft_sort

    peer = partial(soft_sort, regularization_strength=2 / shape.n)
    low, share = divmod(_QUANTILE * (shape.n - 1), 1)
    mix = torch.tensor([1 - share, share], dtype=shape.dtype)
    yield shape.case("soft_sort laplace", ours.soft_sort, "torchsort", peer)
    yield shape.case(
        "soft_quantile laplace",
        partial(ours.soft_quantile, q=_QUANTILE),
        "torchsort",
        lambda x: peer(x)[:, int(low) : int(low) + 2] @ mix,
    )


def _ndcg(shape: Input, gain: str = "exponential", weighted: bool = False) -> Case:
    """The peer discounts torchsort's ranks, as ApproxNDCG does its own (Qin et al., 2010)."""
    from torchsort import soft_rank

    (_, labels, mask), n = shape.draw(), shape.n
    grades, discounts = labels % 5, 1 / torch.log2(torch.arange(n + 1, 1, -1, dtype=shape.dtype))
    weights = torch.rand(n, dtype=shape.dtype) + 0.5 if weighted else None
    gain_of = {"exponential": lambda x: x.exp2() - 1, "linear": torch.positive, "square": torch.square}[gain]

    def peer(x: Tensor) -> Tensor:
        gains = gain_of(grades.to(x.dtype))
        if mask is not None:
            x, gains = x.masked_fill(~mask, -1e4), gains * mask
        ideal = gains.sort()[0] @ discounts
        places = n + 2 - soft_rank(x, regularization_strength=2 / n)
        return 1 - (((gains if weights is None else gains * weights) / places.log2()).sum(1) / ideal).mean()

    loss = ours.NDCGLoss(gain=gain_of if gain == "square" else gain)
    name = "NDCGLoss laplace" + f", {gain} gain" * (gain != "exponential") + ", weights" * weighted
    return shape.case(name, partial(loss, labels=grades, mask=mask, weights=weights), "torchsort", peer)


def _retrieval(shape: Input, relevant: int, k: int) -> Iterator[Case]:
    """One relevant item in each list is given as a class index, and more as flags."""
    items = shape.draw()[1][:, :relevant]
    flags = torch.zeros(shape.batch, shape.n, dtype=torch.bool).scatter(1, items, True)

    def places(x: Tensor) -> Tensor:
        return sigmoid_places(x.gather(1, items), x)

    def average_precision(x: Tensor) -> Tensor:  # Brown et al., 2020
        chosen = x.gather(1, items)
        return 1 - (sigmoid_places(chosen, chosen) / sigmoid_places(chosen, x)).mean()

    def reciprocal_rank(x: Tensor) -> Tensor:
        return 1 - sigmoid_places(x.gather(1, items).amax(1, True), x).reciprocal().mean()

    rows = [
        (ours.AveragePrecisionLoss(), average_precision),
        (ours.ReciprocalRankLoss(), reciprocal_rank),
        (ours.RecallLoss(k), lambda x: 1 - (k + 0.5 - places(x)).sigmoid().mean()),  # Patel et al., 2022
    ]
    if relevant == 1:
        rows.append((ours.NDCGLoss(), lambda x: 1 - (1 + places(x)).log2().reciprocal().mean()))
    labels, kind = (items[:, 0], "class indices") if relevant == 1 else (flags, f"{relevant} relevant")
    for loss, peer in rows:
        name = f"{type(loss).__name__} laplace, {kind}"
        yield shape.case(name, partial(loss, labels=labels), "sigmoid ranks in torch", peer)


def cases() -> Iterator[Case]:
    for shape, k in ((Input(11, 3), 2), (Input(730, 90), 3), (Input(2900, 37), 20), (Input(90_000, 3), 150)):
        yield from _top_k(shape, k)
    for shape in (Input(6, 2), Input(27, 150), Input(410, 3)):
        yield from _matrix(shape)
    for method in ("odd_even", "soft_sort"):
        yield _weighted_ranking(method, Input(13, 70))
    for shape, relevant in ((Input(19, 6), 3), (Input(190, 190), 1), (Input(6100, 11), 25)):
        yield from _retrieval(shape, relevant, 10)
    if find_spec("torchsort") is None:
        return
    for shape in (Input(5, 2), Input(45, 350), Input(23_000, 3)):
        yield from _sorted_values(shape)
    for shape in (Input(3300, 21), Input(100_000, 1), Input(130, 50, layout="masked")):
        yield _ndcg(shape)
    yield _ndcg(Input(22, 30), "linear")
    yield _ndcg(Input(130, 50), "square")
    yield _ndcg(Input(57, 120), weighted=True)
