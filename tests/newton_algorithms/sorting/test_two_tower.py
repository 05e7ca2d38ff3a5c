import runpy
from pathlib import Path

from newton_algorithms import NDCGLoss, TopKLoss


def test_default_losses_reach_the_recall_of_tuned_cross_entropy():
    """The manual's table, with the scale that its tuning chose. One seed's recall is only good to 0.01."""
    compare = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "two_tower.py"))["compare"]
    losses = {"top 10": TopKLoss(10), "NDCG": NDCGLoss()}
    tuned, *recalls = (metrics[0] for metrics in compare(losses, 3, 500, (7,)).values())
    assert tuned > 0.6
    assert len(recalls) == 4
    assert min(recalls) >= 0.95 * tuned
