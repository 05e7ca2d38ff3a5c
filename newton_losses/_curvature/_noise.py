"""Finds the weak directions in which a Newton step would fit only the noise in the data."""

import torch
from torch import Tensor

_LEAST_DIRECTIONS = 8
_RESOLUTION = 1e-6
_MARGIN = 4.0
# A direction with up to this many times the noise's energy counts as noise.
_NOISE_LEVELS = 3.0


def noise_curvature(curvatures: Tensor, energies: Tensor, errors: Tensor) -> Tensor | float:
    """The curvature up to which noise outweighs the signal; zero if the data show no noise.

    A direction's energy is its curvature times the mean square of the full Newton step's target there. For
    ‖Ay − b‖² that is the energy of b. Under a smoothing A it falls with the curvature, until white noise
    holds it level (the discrete Picard condition). Under a differential A it lies in the weak directions.

    Args:
        errors: How much of each energy may be due to samples whose curvature differs from the mean.
    """
    order = curvatures.argsort()
    order = order[curvatures[order] > _RESOLUTION * curvatures.max()]
    if len(order) < _LEAST_DIRECTIONS:
        return 0.0
    weakest, weak, _, stiff = order.tensor_split(4)
    noise = energies[weakest].median()
    is_level = (energies[weak].median() / noise) ** 2 < curvatures[weak].median() / curvatures[
        weakest
    ].median()
    signal = (energies - _MARGIN * errors)[stiff].mean()
    if not (is_level and signal > _MARGIN * energies[torch.cat([weakest, weak])].mean()):
        return 0.0
    return curvatures[order[(energies[order] <= _NOISE_LEVELS * noise).sum() - 1]]
