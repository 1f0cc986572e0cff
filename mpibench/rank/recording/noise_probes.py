"""Measures a script's gradient norms for --noise-scale. Steps that are probed are not measured."""

import math

import numpy as np

from mpibench.backends.watcher import ProbedStep, Watcher
from mpibench.errors import BadInput
from mpibench.results.arrays import GradientNorms
from mpibench.runtime.world import World


class NoiseProbes:
    """After the warm-up, every second step is probed."""

    def __init__(self) -> None:
        self.steps: list[int] = []
        self._under_way = False
        self._unread: ProbedStep | None = None
        self._read: dict[int, tuple[float, ...]] = {}

    def step_done(self, steps: int, watcher: Watcher, ranks: int) -> None:
        if self._under_way:
            self._unread = watcher.squared_gradient_norms()
            if self._unread.parts * ranks < 2 and len(self.steps) == 1:
                raise BadInput(
                    "--noise-scale compares the gradients of parts of a batch. Run the script on two ranks "
                    "or more, or let it accumulate gradients."
                )
        else:
            self.read()
            self.steps.append(steps)
            watcher.probe_gradients()
        self._under_way = not self._under_way

    def read(self) -> None:
        """It waits for a GPU, so no measured step may follow."""
        if self._unread:
            self._read[self.steps[-1]], self._unread = tuple(map(float, self._unread)), None

    def gather(self, world: World, samples: np.ndarray) -> GradientNorms:
        """Collective. `samples` are those of each step, on all ranks together."""
        own = np.array([self._read.get(step, (math.nan,) * 4) for step in range(len(samples))])
        rows = []
        for step, (small, big, parts, distinct) in enumerate(world.comm.allreduce(own)):
            if parts > 1 and samples[step]:
                whole = samples[step] * distinct / world.size
                rows.append((step, whole / parts, whole, small / world.size, big / world.size, 0))
        return GradientNorms.from_rows(rows)
