import math

import pytest
import torch

from newton_losses.benchmarks.inverse.blur import Blur
from newton_losses.benchmarks.inverse.diffusion import Diffusion
from newton_losses.benchmarks.inverse.inverse_task import InverseTask
from newton_losses.benchmarks.task import ERROR, Training
from newton_losses.benchmarks.training import train


def error(task, curvature, steps=1500):
    return train(task, Training(steps, 1e-2, curvature, evaluations=1, anneal=True, keep="last"))[0].test[
        ERROR
    ]


@pytest.mark.parametrize("dims", [1, 2])
@pytest.mark.parametrize("darcy", [False, True])
def test_the_solutions_have_no_residual(dims, darcy):
    problem = Diffusion(7, dims, darcy=darcy)
    _, source, *fields = problem.instances("test")
    assert problem.residual(problem.solutions("test"), source, *fields).norm() < 1e-5 * source.norm()


@pytest.mark.parametrize("dims", [1, 2])
def test_poisson_tends_to_its_closed_form(dims):
    problem, frequencies = Diffusion(63, dims, darcy=False), torch.arange(1, 7)
    weights = problem.instances("validation")[0]
    point = (15, 7)[:dims]  # at x = 1/4 and y = 1/8
    sines = math.prod(torch.sin(frequencies * math.pi * (index + 1) / 64) for index in point)
    found = problem.solutions("validation")[:, *point]
    torch.testing.assert_close(found, weights @ (sines / frequencies**2), atol=2e-3, rtol=0)


def test_the_blur_leaves_only_its_noise():
    problem = Blur(None, 0.01)
    residuals = problem.residual(problem.solutions("test"), problem.instances("test")[1])
    assert residuals.std() == pytest.approx(0.01, rel=0.02)


def test_training_never_sees_the_solutions(monkeypatch):
    task = InverseTask("darcy", size=5)
    monkeypatch.setattr(task.problem, "solutions", None)
    inputs, *arguments = task.sample(torch.Generator())
    assert task.build_loss()(task.build_model()(inputs), *arguments) > 0


@pytest.mark.parametrize(("problem", "gain"), [("poisson", 100), ("darcy", 40)])
def test_the_hessian_pays_on_differential_equations(problem, gain):
    task = InverseTask(problem)
    assert error(task, "hessian") < error(task, "none") / gain


@pytest.mark.parametrize("noise", [0.01, 0.05])
def test_the_hessian_does_not_fit_noise(noise):
    task = InverseTask("deblur", noise=noise)
    assert error(task, "hessian") < error(task, "none")
