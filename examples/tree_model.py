"""A network described once, which runs in both frameworks."""

from mpibench.workload import Classification, Recipe, Workload
from mpibench.workload.layers import Activation, Conv, Dense, Flatten, MaxPool, Sequence


def workload(width: int = 16) -> Workload:  # parameters are sizes: --size width=64
    network = Sequence(Conv(width, 3), Activation("relu"), MaxPool(2, 2), Flatten(), Dense(10))
    return Workload(Classification(shape=(28, 28, 1), classes=10), network, Recipe(lr=0.01))
