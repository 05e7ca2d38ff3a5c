"""Draws test maps, the costs that a model sees in them, and the true and predicted paths."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from newton_algorithms import shortest_path

from ..figures import figure
from .data import Split, as_images
from .path_task import is_optimal

_MAPS = 4


def draw_maps(path: Path, title: str, maps: Split, model: nn.Module) -> None:
    """The split's first maps, whether the model gets them right or not."""
    chosen = torch.arange(min(_MAPS, len(maps.paths)))
    tiles = maps.tiles(chosen)
    with torch.no_grad():
        learned = model.eval()(tiles)
    predicted = shortest_path(learned)
    optimal = is_optimal(predicted, maps.costs[chosen])
    side = tiles.shape[1]
    extent = (-0.5, side - 0.5, side - 0.5, -0.5)
    with figure(path, title, 3, len(chosen), panel=(3.2, 2.6)) as axes:
        for index, (top, middle, bottom) in enumerate(axes.T):
            top.imshow(as_images(tiles)[index].numpy(), extent=extent)
            top.set_title("optimal" if optimal[index] else "not optimal")
            for panel, costs in ((middle, maps.costs[index]), (bottom, learned[index])):
                panel.figure.colorbar(panel.imshow(costs.numpy(), cmap="Greys", vmin=0), shrink=0.8)
            for panel in (top, middle):
                _mark(
                    panel, maps.paths[index], "true path", s=900 / side, facecolors="none", edgecolors="cyan"
                )
            for panel in (top, bottom):
                _mark(panel, predicted[index], "predicted path", s=200 / side, color="orangered")
        for panel in axes.flat:
            panel.set(xticks=[], yticks=[], frame_on=False)
        for panel, name in zip(axes[:, 0], ("map", "true costs", "learned costs"), strict=True):
            panel.set_ylabel(name)
        axes[0, 0].figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=2)


def _mark(panel: Any, path: Tensor, label: str, **style: Any) -> None:
    rows, columns = path.nonzero().T.numpy()
    panel.scatter(columns, rows, label=label, **style)
