import runpy
from pathlib import Path

from newton_algorithms import NDCGLoss, TopKLoss


def test_default_losses_reach_the_recall_of_tuned_cross_entropy():
    compare = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "two_tower.py"))["compare"]
    losses = {"top 1": TopKLoss(1), "top 10": TopKLoss(10), "NDCG": NDCGLoss()}
    tuned, *recalls = (metrics[0] for metrics in compare(losses, 1, 300, (5, 10, 20)).values())
    assert tuned > 0.5
    assert len(recalls) == 6
    assert min(recalls) >= 0.95 * tuned
