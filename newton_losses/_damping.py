"""The rules of automatic damping. Each is unchanged by scaling the loss."""

import math

import torch
from torch import Tensor

from ._scalars import TINY, Scalar, is_finite, maximum, minimum, read, where
from ._state import State

# A row whose ‖g‖² exceeds the running mean by this factor is a spike. An event of probability p exceeds it
# by 1/p, so events of one in a thousand stay well inside.
_SPIKE_FACTOR = 1e4
_MEMORY_STEPS = 2000.0
_WARM_UP_STEPS = 4
# A batch with an ordinary loss counts as at most this many times the running mean.
_LEEWAY = 4.0

_NOISE_RATE = 0.02
_NOISE_FACTOR = 30.0
# Past this, as for sampled Hessians, even a tilt of three degrees costs accuracy.
_MOSTLY_NOISE = 1 / 3
_LEAST_DAMPING = 1e-4
_TRUST_RADIUS = 1.0


def warm_up(state: State, squares: Tensor) -> State:
    """Start the running mean from the least median of the first batches, which no spike can raise."""
    warming = state.steps < _WARM_UP_STEPS
    if warming is False:
        return state
    median = read(torch.where(squares > 0, squares, math.nan).nanmedian().nan_to_num())
    lower = (state.steps == 0) | (median < state.mean_square)
    return state._replace(mean_square=where(warming & lower & (median > 0), median, state.mean_square))


def spike_bound(state: State) -> Scalar:
    return _SPIKE_FACTOR * state.mean_square + TINY


def _running_mean(state: State, mean: Scalar, value: Scalar) -> Scalar:
    return mean + (value - mean) / minimum(state.steps + 1, _MEMORY_STEPS)


def advance(state: State, squares: Tensor, total: Scalar, loss: Scalar) -> State:
    """Take in a batch's squared gradient norms, whose sum is `total`, and its mean loss (NaN if unknown).

    Frequent spikes must not lift the bound until they pass, and yet rare events must. An event brings a loss
    as unusual as its gradient, and a numerical spike does not. So a batch counts only as far as its loss
    vouches for it, or as the batches before it were as large.
    """
    bound = spike_bound(state)
    capped = total if (total <= bound) is True else read(squares.clamp(max=bound).sum())
    level = capped / squares.shape[0]
    surprise, state = _surprise(state, loss)
    credible = state.mean_square * maximum(_LEEWAY * 2**state.streak, surprise * surprise)
    mean = _running_mean(state, state.mean_square, minimum(level, credible))
    return state._replace(
        steps=state.steps + 1,
        mean_square=where(state.steps < _WARM_UP_STEPS, state.mean_square, mean),
        streak=where(level > credible, state.streak + 1, 0.0),
    )


def _surprise(state: State, loss: Scalar) -> tuple[Scalar, State]:
    """How many times further than usual the loss lies above its least value. Unlimited, if it is unknown."""
    known = is_finite(loss)
    least = where(known, minimum(loss, state.least_loss), state.least_loss)
    excess = where(known, loss - least, 0.0)
    surprise = where(known, minimum(excess / (state.excess_loss + TINY), _SPIKE_FACTOR), _SPIKE_FACTOR)
    excess = minimum(excess, _SPIKE_FACTOR * (state.excess_loss + abs(least)))
    usual = _running_mean(state, state.excess_loss, excess)
    return surprise, state._replace(least_loss=least, excess_loss=usual)


def noise_damping(state: State, unit_curvature: Tensor) -> tuple[Scalar, State]:
    """λ as a multiple of the typical eigenvalue: large unless the curvature repeats from batch to batch."""
    noise = state.noise
    latest: Scalar = 1.0
    if state.previous is not None and state.previous.shape == unit_curvature.shape:
        distance = read(torch.dist(unit_curvature, state.previous)) / math.sqrt(2)
        known = is_finite(distance)
        latest = where(known, distance, latest)
        noise = where(known, noise + _NOISE_RATE * (distance - noise), noise)
    worst = maximum(noise, latest)
    damping = _NOISE_FACTOR * worst * (1 + (worst / _MOSTLY_NOISE) ** 4) + _LEAST_DAMPING
    return damping, state._replace(noise=noise, previous=unit_curvature)


def trusted_share(state: State, correction: Scalar) -> tuple[Scalar, State]:
    """How much of the way from g to the Newton step to go, given this batch's mean ‖d − g‖².

    The trust region holds on average over many steps. One that held for each batch would cut short the
    steps of rare events alone, and so move the minimiser.
    """
    mean = _running_mean(state, state.correction, correction)
    share = minimum(1.0, _TRUST_RADIUS * (state.mean_square / (mean + TINY)) ** 0.5)
    return share, state._replace(correction=mean)
