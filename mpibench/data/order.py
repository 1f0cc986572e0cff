"""The one seeded order of samples, and each rank's part of it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mpibench.config.shape import shared_by


@dataclass(frozen=True)
class Order:
    """Does not depend on the ranks: N ranks with batch b see what one rank sees with batch N·b."""

    samples: int
    global_batch_size: int
    steps_per_epoch: int  # what does not fill a batch is left out, so that all ranks take equal steps
    seed: int
    # Goes round the first epoch's order, as a shuffle would cost a throughput run more with every rank.
    endless: bool = False

    def shares(self, rank: int, ranks: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yields, for each step, the position of this rank's first sample in the order, and its samples."""
        batch_size = shared_by(ranks, self.global_batch_size).batch_size
        length = self.steps_per_epoch * self.global_batch_size
        if self.endless:
            order, offsets = self._shuffled(0, length) % self.samples, np.arange(batch_size)
            for position in itertools.count(rank * batch_size, self.global_batch_size):
                yield position, order[(position + offsets) % len(order)]
        for epoch in itertools.count():
            order = self._shuffled(epoch, length)
            for start in range(rank * batch_size, length, self.global_batch_size):
                yield epoch * length + start, order[start : start + batch_size] % self.samples

    def _shuffled(self, epoch: int, length: int) -> np.ndarray:
        return np.random.default_rng([self.seed, epoch]).permutation(max(self.samples, length))


def held_out_shares(samples: int, batch_size: int, rank: int, ranks: int) -> Iterator[tuple[int, np.ndarray]]:
    """Every sample goes to exactly one rank; padding a short share would count some twice."""
    first, end = samples * rank // ranks, samples * (rank + 1) // ranks
    for start in range(first, end, batch_size):
        yield start, np.arange(start, min(start + batch_size, end))
