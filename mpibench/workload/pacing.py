"""The waits of paced layers, which stand in for a GPU's work."""

import random
import secrets
import time

FORWARD_SHARE = 1 / 3  # a backward pass costs two forward ones
_SEED = secrets.randbits(64)  # each rank has its own, and all its layers share it


class Pacer:
    """All layers of a rank are slower or faster in the same passes, as they are on a GPU."""

    def __init__(self, seconds: float, jitter: float) -> None:
        self._usual, self._jitter, self._random = seconds, jitter, random.Random(_SEED)
        self._seconds = 0.0

    def forward(self, samples: int) -> None:
        self._seconds = samples * self._usual * max(0, self._random.gauss(1, self._jitter))
        time.sleep(FORWARD_SHARE * self._seconds)

    def backward(self) -> None:
        time.sleep((1 - FORWARD_SHARE) * self._seconds)
