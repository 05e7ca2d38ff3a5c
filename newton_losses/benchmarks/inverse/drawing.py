"""Draws test instances: the solution, each model's prediction, and its error."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..figures import figure
from .problem import InverseProblem

_CURVES = 3


def draw_solutions(path: Path, title: str, problem: InverseProblem, models: Mapping[str, nn.Module]) -> None:
    """A row for each model, on the first test instances, whether it gets them right or not."""
    inputs, solutions = problem.instances("test")[0][:_CURVES], problem.solutions("test")[:_CURVES]
    with figure(path, title, len(models), 3, panel=(3.6, 2.7)) as axes:
        for panels, (label, model) in zip(axes, models.items(), strict=True):
            with torch.no_grad():
                predictions = model.eval()(inputs)
            fields = {"solution": solutions, "prediction": predictions, "error": predictions - solutions}
            for panel, (name, field) in zip(panels, fields.items(), strict=True):
                _draw(panel, field, like=field if name == "error" else solutions)
                panel.set_title(name)
            panels[0].set_ylabel(label)


def _draw(panel: Any, fields: Tensor, like: Tensor) -> None:
    """Curves, or the first field as an image, on a scale that suits `like`."""
    if fields.ndim == 2:
        limit = 1.05 * like.nan_to_num().abs().max().item() or 1.0
        panel.plot(fields.T.numpy())
        panel.set(ylim=(-limit, limit), xticks=[])
        return
    limit = like[0].nan_to_num().abs().max().item() or 1.0
    panel.figure.colorbar(panel.imshow(fields[0].numpy(), cmap="RdBu_r", vmin=-limit, vmax=limit), shrink=0.8)
    panel.set(xticks=[], yticks=[])
