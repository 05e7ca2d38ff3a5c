"""The CPU back end. Every kernel takes and returns tensors, and a test ties it to its definition in torch."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .._methods import Laplace, Network, Projection, Softmax
from .._rank_weights import AmongTop
from . import (
    comparators,
    laplace_loss,
    laplace_metrics,
    laplace_operators,
    laplace_top,
    metrics,
    projection,
    softmax_rows,
)
from .launch import OPERATIONS, operate, ranking_loss
from .lists import flags, pack
from .misplacement import misplacement
from .network_loss import network_loss
from .network_operators import network_operator
from .softmax_loss import softmax_loss
from .softmax_operators import softmax_operator
from .spread import standardising_factor

_network = partial(operate, network_operator, comparators.plan)
_softmax = partial(operate, softmax_operator, softmax_rows.plan)
_ranking: dict[type, Callable[..., Any]] = {
    Network: partial(ranking_loss, network_loss, comparators.plan),
    Softmax: partial(ranking_loss, softmax_loss, softmax_rows.plan),
    Laplace: laplace_loss.ranking_loss,
}

KERNELS: dict[Any, Callable[..., Any]] = {
    # A method's operations. They neither read padding nor write to it.
    **{(Network, operation): _network for operation in OPERATIONS},
    **{(Softmax, operation): _softmax for operation in ("matrix", "sort", "expectation")},
    **{(Projection, operation): projection.operate for operation in ("sort", "expectation")},
    **{(Laplace, name): laplace_operators.operate for name in ("matrix", "sort", "expectation", "rank")},
    (Laplace, "log_top"): laplace_top.operate,
    (Laplace, "expectation", AmongTop): laplace_top.operate,
    "blocks": projection.blocks,
    # Second copies of what is defined above the back end, each kept for its measured speed.
    "pack": pack,
    "flags": flags,
    "standardising_factor": standardising_factor,
    "misplacement": misplacement,
    **{
        (method, name): kernel
        for method, kernel in _ranking.items()
        for name in ("ranking_loss", "weighted_ranking_loss")
    },
    (Laplace, "top_k_loss"): laplace_top.top_k_loss,
    (Laplace, "metric_loss"): laplace_metrics.metric_loss,
    "linear_metric": metrics.linear_metric,
}
