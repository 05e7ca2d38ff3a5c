"""The small input on which a Laplace kernel is compared with the definition."""

import torch
from torch.autograd.functional import vjp

from newton_losses._core.verdicts import Pairs

from .._methods import Laplace
from .._operation import Operation
from .._rank_weights import AmongTop, Discount, own_rank
from .._spread import define_standardising_factor

_ARGUMENTS: dict[str, tuple] = {
    "sort": (),
    "rank": (own_rank,),
    "expectation": (Discount(None),),
    "log_top": (AmongTop(3), 3),
}
OPERATIONS = tuple(_ARGUMENTS)


def laplace_trial(name: str, tile: int, dtype: torch.dtype, device: torch.device) -> Pairs:
    """Of "spread" or an operation, on lists longer than a tile: one with padding, and one with ties."""
    from .laplace_lists import operate
    from .spread import standardising_factor

    generator = torch.Generator().manual_seed(0)
    x, cotangent, draws = torch.randn(3, 2, tile + 9, generator=generator, dtype=torch.float32).double()
    x[1], mask = x[1].mul(3).round(), (draws < 1).index_fill(0, torch.tensor(1), True)
    lists = x.to(device, dtype), mask.to(device)
    if name == "spread":
        return [(standardising_factor(*lists, tile), define_standardising_factor(x, mask))]
    operation = Operation(
        "expectation" if name == "rank" else name, ("laplace", None, "cauchy"), *_ARGUMENTS[name]
    )
    assert isinstance(operation.method, Laplace)
    expected, gradient = vjp(lambda x: operation.by_slots(x, mask, fuse=False), x, cotangent)
    result, pull_back = operate(operation.method, name, *lists, operation.weigh, tile)
    if name == "log_top":  # the log of zero would hide any error
        result, expected = result * lists[1], expected * mask
    return [(result, expected), (pull_back(cotangent.to(device, dtype)), gradient)]
