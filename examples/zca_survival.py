"""Which gradients let a network train with ZCA whitening after its first convolution?

A 3×3 convolution of one channel has rank 9, so in larger groups the covariance's small eigenvalues tie.
"""

import argparse
import statistics
from functools import partial

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

from newton_losses.nn import ZCAWhitening

CHANNELS = 64
GROUP_SIZES = (4, 8, 16, 32, 64)
TRAINING_IMAGES = 1200


class AutogradZCA(ZCAWhitening):
    def whitening_matrix(self, covariance: Tensor) -> Tensor:
        U, S, _ = torch.linalg.svd(covariance + self.eps * torch.eye(self.group_size))
        return (U * S.rsqrt().unsqueeze(-2)) @ U.mT


LAYERS = {
    "autograd through SVD": AutogradZCA,
    "power iteration": partial(ZCAWhitening, backward="power_iteration"),
    "exact (default)": ZCAWhitening,
}


def accuracy(whitening: nn.Module, images: Tensor, labels: Tensor, steps: int) -> float | None:
    """Held-out accuracy after training, or None if a gradient stopped being finite."""
    head = nn.ReLU(), nn.Flatten(), nn.Linear(CHANNELS * 36, 10)
    model = nn.Sequential(nn.Conv2d(1, CHANNELS, 3), whitening, *head)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    for batch in torch.randint(TRAINING_IMAGES, (steps, 32)):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        if not nn.utils.get_total_norm([p.grad for p in model.parameters()]).isfinite():
            return None
        optimiser.step()
    with torch.no_grad():
        predictions = model.eval()(images[TRAINING_IMAGES:]).argmax(1)
    return (predictions == labels[TRAINING_IMAGES:]).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--steps", type=int, default=150)
    options = parser.parse_args()
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32).view(-1, 1, 8, 8), torch.tensor(digits)

    print("Runs that survive, and their mean held-out accuracy, by group size\n")
    print("| ridge | backward |", " | ".join(map(str, GROUP_SIZES)), "|")
    print("| --- " * (2 + len(GROUP_SIZES)) + "|")
    for ridge in (1e-4, 1e-12):
        for name, layer in LAYERS.items():
            cells = []
            for size in GROUP_SIZES:
                results = []
                for seed in range(options.seeds):
                    torch.manual_seed(seed)
                    whitening = layer(CHANNELS, group_size=size, eps=ridge)
                    results.append(accuracy(whitening, images, labels, options.steps))
                survivors = [result for result in results if result is not None]
                mean = f", {statistics.mean(survivors):.1%}" if survivors else ""
                cells.append(f"{len(survivors)}/{options.seeds}{mean}")
            print(f"| {ridge:.0e} | {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
