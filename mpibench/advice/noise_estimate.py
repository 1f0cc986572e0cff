"""Stands in for a sweep over batch sizes: the samples that each batch size needs, from the noise scale."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from mpibench.advice.prediction import Z90
from mpibench.report.learning import steps_to
from mpibench.results.noise_scale import critical_batch_size
from mpibench.results.run import Run

# Real sweeps have found this many times the estimate; see docs/large_batches.md.
AGREEMENT = 2, 6


@dataclass(frozen=True)
class NoiseEstimate:
    run: Run  # that measured it
    critical: float
    batch_size: int  # the global one at which the work is known
    target: float | None = None
    samples: float | None = None  # that reached the target at that batch size

    def factor(self, batch: int, critical: float | None = None) -> float:
        """On the samples: samples = fewest × (1 + B / B_crit) (McCandlish et al., arXiv:1812.06162)."""
        critical = critical or self.critical
        return (batch + critical) / (self.batch_size + critical)

    def error(self, batch: int) -> float:
        """Of the factor's logarithm."""
        ends = self.factor(batch, self.critical), self.factor(batch, self.critical * AGREEMENT[1])
        return abs(math.log(ends[0] / ends[1])) / Z90


def noise_estimate(
    runs: Sequence[Run], smallest_batch_size: int, target: float | None
) -> NoiseEstimate | None:
    """From the runs that trained on the most samples, as the noise scale grows with training."""
    found = []
    for run in runs:
        if not run.gradient_norms or run.invalidating_flags:
            continue
        goal = target and target / (100 if run.metric == "accuracy" and target > 1 else 1)
        steps = steps_to(goal, run) if goal else len(run.steps.warmup)
        if steps and (
            critical := critical_batch_size(run.gradient_norms.select(run.gradient_norms.step <= steps))
        ):
            found.append((run.samples_trained("process"), critical, steps * run.global_batch_size, goal, run))
    if not found:
        return None
    length, *_, goal, run = max(found, key=lambda each: each[0])
    alike = [
        each for each in found if each[0] == length and each[-1].global_batch_size == run.global_batch_size
    ]
    critical, samples = (statistics.geometric_mean(each[n] for each in alike) for n in (1, 2))  # type: ignore[misc]
    if goal:
        return NoiseEstimate(run, critical, run.global_batch_size, goal, samples)
    return NoiseEstimate(run, critical, smallest_batch_size)
