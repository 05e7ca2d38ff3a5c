"""Does the way of taking the matrix root change accuracy, or flatten the features' spectrum?"""

import argparse
import time
from functools import partial

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

from newton_losses.diagnostics import spectral_flatness
from newton_losses.nn import CovariancePooling

CHANNELS = 16
TRAINING_IMAGES = 1200
POOLINGS = {
    "eigh (default)": CovariancePooling,
    "Halley, converged": partial(CovariancePooling, "halley"),
    "Halley, 8 steps": partial(CovariancePooling, "halley", steps=8),
    "Newton-Schulz, converged": partial(CovariancePooling, "newton_schulz"),
    "Newton-Schulz, 5 steps": partial(CovariancePooling, "newton_schulz", steps=5),
    "DropCov": partial(CovariancePooling, "dropcov"),
}


def block(inputs: int) -> nn.Module:
    # GELU, because a channel that ReLU silences makes the covariance singular and its flatness zero.
    return nn.Sequential(nn.Conv2d(inputs, CHANNELS, 3, padding=1), nn.BatchNorm2d(CHANNELS), nn.GELU())


def median_flatness(triangles: Tensor) -> float:
    matrices = triangles.new_zeros(len(triangles), CHANNELS, CHANNELS)
    rows, columns = torch.triu_indices(CHANNELS, CHANNELS)
    matrices[:, rows, columns] = matrices[:, columns, rows] = triangles
    return spectral_flatness(matrices).median().item()


def train(pooling: nn.Module, images: Tensor, labels: Tensor, steps: int) -> list[float]:
    """Held-out accuracy in percent, flatness before and after the root, and CPU milliseconds a step."""
    trunk, head = nn.Sequential(block(1), block(CHANNELS)), nn.Linear(CHANNELS * (CHANNELS + 1) // 2, 10)
    model = nn.Sequential(trunk, pooling, head)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    start = time.process_time()
    for batch in torch.randint(TRAINING_IMAGES, (steps, 32), generator=torch.Generator().manual_seed(0)):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimiser.step()
        schedule.step()
    milliseconds = 1000 * (time.process_time() - start) / steps
    model.eval()
    with torch.no_grad():
        features = trunk(images[TRAINING_IMAGES:])
        pooled, covariances = pooling(features), CovariancePooling("dropcov").eval()(features)
        correct = head(pooled).argmax(1) == labels[TRAINING_IMAGES:]
    return [100 * correct.float().mean().item(), *map(median_flatness, (covariances, pooled)), milliseconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=400)
    options = parser.parse_args()
    torch.set_num_threads(1)  # so that CPU time is the time of one core
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32).view(-1, 1, 8, 8), torch.tensor(digits)

    print("| method | accuracy, % | flatness of the covariance | flatness of the output | ms a step |")
    print("| --- " * 5 + "|")
    for name, pooling in POOLINGS.items():
        runs = []
        for seed in range(options.seeds):
            torch.manual_seed(seed)
            runs.append(train(pooling(), images, labels, options.steps))
        results = torch.tensor(runs)
        accuracy, before, after, _ = results.mean(0)
        spread, milliseconds = results[:, 0].std(correction=0), results[:, 3].median()
        print(f"| {name} | {accuracy:.1f} ± {spread:.1f} | {before:.2f} | {after:.2f} | {milliseconds:.1f} |")


if __name__ == "__main__":
    main()
