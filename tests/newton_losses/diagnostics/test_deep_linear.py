from functools import reduce

import numpy as np
import pytest
import scipy.stats
import torch
from torch.testing import assert_close

from newton_losses.diagnostics import (
    balancing_gap,
    deep_linear_spectrum,
    oscillating_modes,
    sharpness,
    two_step_orbit,
)


def descend(layers, target, lr, steps):
    """Plain gradient descent on ½‖W_L ⋯ W₁ − M‖²."""
    eye = np.eye(len(target))
    for _ in range(steps):
        below = [eye]
        for W in layers:
            below.append(W @ below[-1])
        error, layers = below.pop() - target, list(layers)
        for index in reversed(range(len(layers))):
            layers[index], error = layers[index] - lr * error @ below[index].T, layers[index].T @ error
    return layers


def last_two_spectra(layers, target, lr):
    layers = descend(layers, target, lr, 3000)
    pair = layers, descend(layers, target, lr, 1)
    return np.sort([np.linalg.svd(layers[0], compute_uv=False) for layers in pair], axis=0)


@pytest.mark.parametrize("depth", [2, 3, 4])
def test_spectrum_matches_the_dense_hessian_and_sharpness(depth):
    sigma = torch.tensor([10, 6, 0], dtype=torch.float64)
    W = (sigma ** (1 / depth)).diag().repeat(depth, 1, 1).requires_grad_()

    def loss(W):
        return (reduce(torch.matmul, W) - sigma.diag()).square().sum() / 2

    dense = torch.linalg.eigvalsh(torch.autograd.functional.hessian(loss, W).view(W.numel(), -1)).flip(0)
    predicted = deep_linear_spectrum(sigma, depth).flatten().sort(descending=True).values
    assert_close(dense, torch.cat([predicted, predicted.new_zeros(W.numel() - 9)]))
    assert_close(sharpness(lambda: loss(W), [W], k=6, tolerance=1e-8), predicted[:6])


@pytest.mark.parametrize(
    ("depth", "low", "high"), [(2, 2.575838, 3.529301), (3, 1.940526, 2.285663), (4, 1.657718, 1.851702)]
)
def test_descent_settles_on_the_predicted_orbit(depth, low, high):
    lr = 2.2 / deep_linear_spectrum([10.0], depth).item()
    assert two_step_orbit(10, depth, lr) == pytest.approx((low, high, True), abs=1e-6)
    spectra = last_two_spectra([0.3 * np.eye(1)] * depth, 10 * np.eye(1), lr)
    assert spectra[:, 0] == pytest.approx([low, high], abs=1e-6)


def test_the_orbit_opens_at_the_edge_and_repels_past_the_golden_limit():
    assert two_step_orbit(4, 2, 0.249) == (2, 2, True)
    assert two_step_orbit(4, 2, 0.25 + 1e-12)[:2] == pytest.approx((2, 2), abs=1e-5)
    for margin, attracts in [(-0.01, True), (0.01, False)]:
        lr = (5**0.5 - 1 + margin) / 4
        orbit = two_step_orbit(4, 2, lr)
        spectra = last_two_spectra([0.3 * np.eye(1)] * 2, 4 * np.eye(1), lr)
        assert orbit.attracts == np.allclose(spectra[:, 0], orbit[:2]) == attracts


@pytest.mark.parametrize(
    ("lr", "count", "rotated"),
    [(0.030, 0, True), (0.0315, 1, True), (0.034, 2, True), (0.034, 2, False), (0.0365, 3, False)],
)
def test_the_predicted_modes_oscillate(lr, count, rotated):
    sigma = [10, 9.5, 9, 0, 0]
    Q = scipy.stats.ortho_group.rvs(5, random_state=0) if rotated else np.eye(5)
    spectra = last_two_spectra([0.01 * np.eye(5)] * 3, Q @ np.diag(sigma) @ Q.T, lr)
    modes = oscillating_modes(sigma, 3, lr)
    assert [i for i, j in modes if i == j] == list(range(count))
    predicted = np.sort([two_step_orbit(s, 3, lr)[:2] for s in sigma[:3]], axis=None)
    on_orbit = np.allclose(np.sort(spectra[:, :3], axis=None), predicted, atol=1e-6)
    assert on_orbit == (not rotated or (0, 1) not in modes)


@pytest.mark.parametrize(
    ("lr", "gap", "within"), [(0.18, 2.3775, 1e-4), (0.1997, 0.3874, 1e-4), (0.21, 0, 1e-12)]
)
def test_the_gap_closes_only_beyond_the_edge(lr, gap, within):
    layers = descend([1.5 * np.eye(1), 2.25 * np.eye(1)], 5 * np.eye(1), lr, 5000)
    assert balancing_gap(map(torch.from_numpy, layers)).item() == pytest.approx(gap, abs=within)


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda: deep_linear_spectrum([-1.0], 2), "singular_values"),
        (lambda: two_step_orbit(1.0, 1, 0.1), "depth"),
        (lambda: oscillating_modes([1.0], 2, 0.0), "lr"),
        (lambda: balancing_gap([torch.ones(2, 3), torch.ones(2, 3)]), "matrices"),
    ],
)
def test_bad_input_is_named(attempt, cause):
    with pytest.raises(ValueError, match=cause):
        attempt()
