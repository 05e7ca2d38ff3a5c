"""The four sweeps over a sorting network: of the values and of columns that travel with them, and back.

Every block has the axes (column, task, wire), and a task is a few columns of one list. A comparator sees the
gap d between its wires' values. Each wire keeps the part α = F(d/τ) of itself, and takes the rest from its
partner. Under `LOGS` the columns, α and 1 − α are held as logs, which cannot underflow. Under `TANGENTS`,
which needs `LOGS`, every number also carries its derivative along one direction of the scores.

A program reads only what it has stored itself, on its own tape, and a barrier ends each sweep.
"""

import triton
import triton.language as tl

from .._methods import _distributions
from .elementary import log1p
from .tails import tail_at_distance

LOG_ZERO = tl.constexpr(_distributions.LOG_ZERO)

# For each layer the tape holds these fields of a number for each wire, and one block of columns.
# A rate is a derivative by the gap, and FOLLOW is that of a wire's value by its partner's.
_KEEP, _TAKE, _KEEP_RATE, _TAKE_RATE, _FOLLOW, _BY_GAP, FIELDS = map(tl.constexpr, range(7))
# The tangents of a layer's records follow all the layers' own.
_VALUES, _TANGENTS = tl.constexpr(0), tl.constexpr(1)


@triton.jit
def open_tape(
    tapes: tl.tensor, size: tl.tensor, tasks: tl.tensor, columns: tl.tensor, wires: tl.tensor
) -> tl.tuple:
    """This program's pointers to the first field and to the block of columns in the first layer."""
    field: tl.constexpr = tasks.numel * wires.numel
    own = tapes + tl.program_id(0).to(tl.int64) * size
    fields = own + (tasks * wires.numel + wires)
    block = fields + (FIELDS + columns) * field
    return fields, block


@triton.jit
def _records(network: tl.tuple, layer: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    _, _, layers, _, _, fields, block = network
    offset = (layer + KIND * layers) * (FIELDS * fields.numel + block.numel)
    return fields + offset, block + offset


@triton.jit
def _partners(network: tl.tuple, layer: tl.tensor) -> tl.tensor:
    """Each wire's partner, which is itself if it rests."""
    wiring, n, _, count, wires, _, _ = network
    entries = wiring + (2 * layer * n + wires)
    too_short = tl.load(entries + n, wires < n, other=n)
    return tl.where(too_short < count, tl.load(entries, wires < n, other=0), wires)


@triton.jit
def _side(network: tl.tuple, partner: tl.tensor) -> tl.tensor:
    """1 for the lower of two wires, or else −1."""
    return tl.where(partner < network[4], -1, 1)


@triton.jit
def _exchange(x: tl.tensor, partner: tl.tensor) -> tl.tensor:
    return tl.gather(x, tl.broadcast_to(partner, x.shape), 2)


@triton.jit
def compare(
    x: tl.tensor,
    dx: tl.tensor,
    network: tl.tuple,
    steepness: tl.tensor,
    DISTRIBUTION: tl.constexpr,
    LOGS: tl.constexpr,
    TANGENTS: tl.constexpr,
) -> tl.tensor:
    """Sort the values `x`, whose tangent is `dx`, and record what each comparator did."""
    # Distant values that have been mixed lie close together again, and float32 would lose their gaps.
    layers, wires, x = network[2], network[4], x.to(tl.float64)
    for layer in range(layers):
        partner = _partners(network, layer)
        # With the side before the exchange, Triton 3.6 fails to compile some kernels for AMD.
        other, side, active = _exchange(x, partner), _side(network, partner), partner != wires
        gap = (side * (other - x)).to(steepness.dtype)
        tail, log_tail, hazard, curvature = tail_at_distance(tl.abs(gap), steepness, DISTRIBUTION)
        tail, hazard, ordered = tl.where(active, tail, 0), tl.where(active, hazard, 0), gap >= 0
        keep, take = tl.where(ordered, 1 - tail, tail), tl.where(ordered, tail, 1 - tail)
        slope = hazard * tail
        moved, follow = tail * (other - x), take - slope * gap
        x = tl.where(ordered, x + moved, other - moved)
        keep_rate, take_rate = slope, -slope
        if LOGS:
            log_head, log_tail = log1p(-tail), tl.where(active, log_tail, LOG_ZERO)
            head_rate = slope / (1 - tail)
            keep, take = tl.where(ordered, log_head, log_tail), tl.where(ordered, log_tail, log_head)
            keep_rate, take_rate = tl.where(ordered, head_rate, hazard), -tl.where(ordered, hazard, head_rate)
        _record(_records(network, layer, _VALUES)[0], keep, take, keep_rate, take_rate, follow)
        if TANGENTS:
            difference, curvature = _exchange(dx, partner) - dx, tl.where(ordered, curvature, -curvature)
            dx, dgap = dx + follow * difference, side * difference
            dkeep, dtake = keep_rate * dgap, take_rate * dgap
            dkeep_rate, dtake_rate = dkeep * (curvature - keep_rate), dtake * (curvature - take_rate)
            dfollow = -(2 * slope + slope * gap * curvature) * dgap
            _record(_records(network, layer, _TANGENTS)[0], dkeep, dtake, dkeep_rate, dtake_rate, dfollow)
    tl.debug_barrier()
    return x


@triton.jit
def _record(
    fields: tl.tensor,
    keep: tl.tensor,
    take: tl.tensor,
    keep_rate: tl.tensor,
    take_rate: tl.tensor,
    follow: tl.tensor,
) -> None:
    tl.store(fields + _KEEP * fields.numel, keep)
    tl.store(fields + _TAKE * fields.numel, take)
    tl.store(fields + _KEEP_RATE * fields.numel, keep_rate)
    tl.store(fields + _TAKE_RATE * fields.numel, take_rate)
    tl.store(fields + _FOLLOW * fields.numel, follow)


@triton.jit
def _read(fields: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(fields + FIELD * fields.numel)


@triton.jit
def _shares(logit: tl.tensor) -> tl.tuple:
    """The kept and the taken share of a mixed mass, and the smaller over the larger, from log(taken/kept)."""
    odds = tl.exp(-tl.abs(logit))
    larger = 1 / (1 + odds)
    return tl.where(logit > 0, odds * larger, larger), tl.where(logit > 0, larger, odds * larger), odds


@triton.jit
def carry(
    columns: tl.tensor,
    network: tl.tuple,
    TRANSPOSED: tl.constexpr,
    LOGS: tl.constexpr,
    TANGENTS: tl.constexpr,
) -> tl.tensor:
    """Multiply constant columns by P, or by its transpose."""
    layers, dcolumns = network[2], tl.zeros_like(columns)
    for step in range(layers):
        layer = layers - 1 - step if TRANSPOSED else step
        partner = _partners(network, layer)
        fields, block = _records(network, layer, _VALUES)
        other, keep, take = _exchange(columns, partner), _read(fields, _KEEP), _read(fields, _TAKE)
        if LOGS:
            logit = (other - columns) + (take - keep)
            kept, taken, odds = _shares(logit)
            columns = tl.where(logit > 0, other + take, columns + keep) + log1p(odds)
            tl.store(block, logit)
            if TANGENTS:
                dfields, dblock = _records(network, layer, _TANGENTS)
                dkept = dcolumns + _read(dfields, _KEEP)
                dtaken = _exchange(dcolumns, partner) + _read(dfields, _TAKE)
                dcolumns = kept * dkept + taken * dtaken
                tl.store(dblock, dtaken - dkept)
        else:
            tl.store(block, columns - other)
            columns = keep * columns + take * other
    tl.debug_barrier()
    return columns


@triton.jit
def carry_back(
    adjoint: tl.tensor,
    network: tl.tuple,
    TRANSPOSED: tl.constexpr,
    LOGS: tl.constexpr,
    TANGENTS: tl.constexpr,
) -> None:
    """From the constant derivative by `carry`'s result, record each wire's part of that by its gap."""
    layers, dadjoint = network[2], tl.zeros_like(adjoint)
    for step in range(layers):
        layer = step if TRANSPOSED else layers - 1 - step
        partner = _partners(network, layer)
        fields, block = _records(network, layer, _VALUES)
        keep_rate = _read(fields, _KEEP_RATE)
        if LOGS:
            kept_share, taken_share, _odds = _shares(tl.load(block))
            take_rate = _read(fields, _TAKE_RATE)
            kept, taken = adjoint * kept_share, adjoint * taken_share
            adjoint, by_gap = kept + _exchange(taken, partner), kept * keep_rate + taken * take_rate
            if TANGENTS:
                dfields, dblock = _records(network, layer, _TANGENTS)
                moved = kept * taken_share * tl.load(dblock)
                dkept, dtaken = dadjoint * kept_share - moved, dadjoint * taken_share + moved
                dadjoint, dby_gap = dkept + _exchange(dtaken, partner), dkept * keep_rate + dtaken * take_rate
                dby_gap += kept * _read(dfields, _KEEP_RATE) + taken * _read(dfields, _TAKE_RATE)
                tl.store(dfields + _BY_GAP * fields.numel, tl.sum(dby_gap, 0, keep_dims=True))
        else:
            by_gap = adjoint * tl.load(block) * keep_rate
            adjoint = _read(fields, _KEEP) * adjoint + _read(fields, _TAKE) * _exchange(adjoint, partner)
        tl.store(fields + _BY_GAP * fields.numel, tl.sum(by_gap, 0, keep_dims=True))
    tl.debug_barrier()


@triton.jit
def pull_back(
    adjoint: tl.tensor, network: tl.tuple, CARRIED: tl.constexpr, TANGENTS: tl.constexpr
) -> tl.tensor:
    """The gradient by the scores, or its tangent, given that by the sorted values. Columns add theirs."""
    layers, dadjoint = network[2], tl.zeros_like(adjoint)
    for step in range(layers):
        layer = layers - 1 - step
        partner = _partners(network, layer)
        side, fields = _side(network, partner), _records(network, layer, _VALUES)[0]
        follow = _read(fields, _FOLLOW)
        if TANGENTS:
            dfields = _records(network, layer, _TANGENTS)[0]
            dmoved = follow * dadjoint + _read(dfields, _FOLLOW) * adjoint + side * _read(dfields, _BY_GAP)
            dadjoint += _exchange(dmoved, partner) - dmoved
        moved = follow * adjoint
        if CARRIED:
            moved += side * _read(fields, _BY_GAP)
        adjoint += _exchange(moved, partner) - moved
    tl.debug_barrier()
    return dadjoint if TANGENTS else adjoint
