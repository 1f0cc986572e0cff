"""A native PyTorch network."""

from torch import nn

from mpibench.workload import Classification, Recipe, Workload


def workload(width: int = 16) -> Workload:
    def network() -> nn.Module:  # takes (batch, channels, height, width), and returns logits
        return nn.Sequential(nn.Conv2d(1, width, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(169 * width, 10))

    return Workload(Classification(shape=(28, 28, 1), classes=10), network, Recipe(lr=0.01))
