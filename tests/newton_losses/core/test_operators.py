import torch
from torch import Tensor
from torch.testing import assert_close

import newton_algorithms  # noqa: F401  (it registers its operators)
from newton_losses._core.operators import define_operator


def _shift(x: Tensor, by: Tensor | None, table: Tensor) -> Tensor:
    assert table.shape == (3,)
    return x + (by if by is not None and by.any() else table[0])  # branches on values


shift = define_operator("shift_for_tests", _shift, batched=2)


def test_an_operator_is_one_step_for_every_transform():
    x, by, table = torch.randn(4, 2), torch.randn(2), torch.randn(3)
    assert_close(torch.vmap(shift, (1, None, None))(x.T, by, table), x + by)
    assert_close(torch.vmap(shift, (0, None, None))(x, None, table), x + table[0])
    assert_close(torch.compile(lambda x: shift(x, by, table), backend="eager", fullgraph=True)(x), x + by)
    assert shift(x.to("meta"), None, table.to("meta")).shape == x.shape


def test_no_operator_is_recorded_in_a_cuda_graph():
    names = ("redirect", "decompose", "iterate", "shortest_path", "route_flow", "bellman_ford")
    assert all(torch.Tag.cudagraph_unsafe in getattr(torch.ops.newton_losses, x).default.tags for x in names)
