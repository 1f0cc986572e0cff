"""Measures gradient norms for --noise-scale, in pauses between steps, on batches of their own."""

import math
import time
from collections.abc import Iterable

import numpy as np

from mpibench.backends import Setup, Trainer
from mpibench.data.feed import Feed
from mpibench.errors import BadInput
from mpibench.runtime.watchdog import heartbeat
from mpibench.workload.tasks import Adversarial

_MOST_PROBES = 400  # a shorter run has one for each step
_GAP_WITH_LOADERS = 100  # steps. Loaders read ahead in a pause, which hides the next few waits for data


def check_probing(setup: Setup) -> None:
    if isinstance(setup.workload.task, Adversarial):
        raise BadInput("--noise-scale needs one loss, and a GAN has two that work against each other.")
    if setup.sync == "none" and setup.world.size > 1:
        raise BadInput("--noise-scale compares the ranks' gradients, so it cannot go with --sync none.")


class NoiseProbes:
    def __init__(
        self,
        setup: Setup,
        trainer: Trainer,
        feed: Feed,
        total_steps: int,
        earlier: Iterable[tuple[float, ...]],
    ) -> None:
        self._setup, self._trainer, self._feed, self._total_steps = setup, trainer, feed, total_steps
        self.rows = list(earlier)  # of GradientNorms
        self._probes = min(total_steps, _MOST_PROBES)
        self._pauses = max(1, min(self._probes, total_steps // (_GAP_WITH_LOADERS if feed.loaders else 1)))

    def is_due(self, steps: int) -> bool:
        """The pauses are spread evenly, and the last follows the last step."""
        return self._pauses_until(steps) > self._pauses_until(steps - 1)

    def take(self, steps: int) -> None:
        """Collective."""
        pause = self._pauses_until(steps)
        for probe in range(*(each * self._probes // self._pauses for each in (pause - 1, pause))):
            self.rows.append((steps, *self._probe(probe)))
            heartbeat.advance()

    def _pauses_until(self, steps: int) -> int:
        return steps * self._pauses // self._total_steps

    def _probe(self, probe: int) -> tuple[float, ...]:
        """Its passes have the size of the training's, so batch normalisation acts as it does there."""
        setup, world, feed, began = self._setup, self._setup.world, self._feed, time.perf_counter()
        size, group = setup.recipe.batch_size // feed.passes, setup.shard_group
        # FSDP never shows the gradient of one rank's own samples.
        apart = 1 if group else world.size
        passes = max(feed.passes, math.ceil(2 / apart))
        # With replacement, or the parts would not be independent.
        random = np.random.default_rng([setup.settings.seed, probe, world.rank, 1])
        indices = random.integers(len(feed.dataset.train), size=(passes, size))
        batches = [feed.task.batch(feed.dataset.train.take(each), 0, 0) for each in indices]
        norms = world.comm.allreduce(np.array(self._trainer.squared_gradient_norms(batches)))
        replicas = world.size // group.size if group else world.size
        sizes = size * world.size // apart, size * world.size * passes
        return *sizes, *(norms / replicas).tolist(), time.perf_counter() - began
