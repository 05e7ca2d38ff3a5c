"""Retrieval with in-batch negatives: the ranking losses at their defaults, beside a tuned cross-entropy.

A query and its document are two noisy views of one hidden vector. Each loss gets the batch's matrix of
similarities and the indices of its diagonal, as cross-entropy does.
"""

import argparse

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from newton_algorithms import NDCGLoss, ReciprocalRankLoss, TopKLoss

BATCH, CORPUS, HIDDEN, FEATURES = 128, 2000, 12, 48
SCALES = (3, 5, 7, 10, 14, 20, 40)  # for cross-entropy to choose from


class TwoTowers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.towers = nn.ModuleList(
            nn.Sequential(nn.Linear(FEATURES, 64), nn.ReLU(), nn.Linear(64, 32)) for _ in range(2)
        )

    def forward(self, pairs: Tensor) -> Tensor:
        """The cosine of every query and every document."""
        queries, documents = (normalize(tower(x)) for tower, x in zip(self.towers, pairs, strict=True))
        return queries @ documents.T


def draw_pairs(views: Tensor, count: int) -> Tensor:
    return torch.tanh(torch.randn(count, HIDDEN) @ views) + 0.7 * torch.randn(2, count, FEATURES)


def train_and_test(loss, scale: float, seed: int, steps: int) -> Tensor:
    """Recall at 10, NDCG and the reciprocal rank, of new queries against all their documents."""
    torch.manual_seed(seed)
    views, model = torch.randn(2, HIDDEN, FEATURES) / 3, TwoTowers()
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(scale * model(draw_pairs(views, BATCH)), torch.arange(BATCH)).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        cosines = model(draw_pairs(views, CORPUS))
    places = (cosines >= cosines.diagonal()[:, None]).sum(1)
    return torch.stack([places <= 10, 1 / torch.log2(1 + places), 1 / places]).mean(1)


def compare(
    losses: dict[str, nn.Module], seeds: int, steps: int, scales=SCALES
) -> dict[tuple[str, float], Tensor]:
    """Cross-entropy's scale is chosen on seed 0. The results are means over the seeds from 1."""
    best = max(scales, key=lambda scale: train_and_test(cross_entropy, scale, 0, steps)[0])
    runs = [("cross-entropy", cross_entropy, best)]
    runs += [(name, loss, scale) for name, loss in losses.items() for scale in (1, 20)]
    return {
        (name, scale): sum(train_and_test(loss, scale, 1 + seed, steps) for seed in range(seeds)) / seeds
        for name, loss, scale in runs
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=500)
    losses = {
        "TopKLoss(1)": TopKLoss(1),
        "TopKLoss(10)": TopKLoss(10),
        "NDCGLoss()": NDCGLoss(),
        "ReciprocalRankLoss()": ReciprocalRankLoss(),
    }
    print("| Loss | Cosines times | Recall at 10 | NDCG | Reciprocal rank |\n" + "| --- " * 5 + "|")
    for (name, scale), metrics in compare(losses, **vars(parser.parse_args())).items():
        print(f"| {name} | {scale} |", *(f"{metric:.3f} |" for metric in metrics))
