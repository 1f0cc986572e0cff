"""Layers that wait instead of computing, to rehearse a GPU model's communication on CPU nodes."""

from mpibench.errors import BadInput
from mpibench.workload import Classification, Recipe, Workload
from mpibench.workload.layers import Paced, Sequence

BATCH_SIZE, CLASSES = 32, 64


def workload(
    layers: int = 12, mib: float = 4.0, seconds: float = 0.42, growth: float = 1.0, jitter: float = 0.0
) -> Workload:
    """`mib` and `seconds` are for a whole step. The last layer is `growth` times as large as the first."""
    if growth <= 0:
        raise BadInput("--size growth takes a number above 0.")
    shares = [growth ** (n / max(1, layers - 1)) for n in range(layers)]
    paced = [
        Paced(mib * 2**20 * each / sum(shares), seconds / layers / BATCH_SIZE, jitter) for each in shares
    ]
    return Workload(Classification((CLASSES,), CLASSES), Sequence(*paced), Recipe(batch_size=BATCH_SIZE))
