"""Compares the compute and memory speed of each GPU, or each rank's cores, with that of its like."""

import numpy as np

from mpibench.base.grouping import group_by
from mpibench.results.arrays import Ranks
from mpibench.results.comm import CommRun

SPEEDS = {"flops_per_second": "compute", "memory_bytes_per_second": "memory"}  # the columns of `Ranks`
SLOW_DEVICE = 0.8  # of the median of its like


def speeds_of(run: CommRun) -> np.ndarray | None:
    """Returns [ranks, speeds], or None if the launch did not measure them."""
    speeds = np.stack([getattr(run.ranks, name) for name in SPEEDS], axis=1)
    return speeds if (speeds > 0).all() else None


def relative_speeds(ranks: Ranks, speeds: np.ndarray) -> np.ndarray:
    """Of two devices, the faster is the yardstick. One without a like gets NaN."""
    relative = np.full(speeds.shape, np.nan)
    for alike in group_by(range(len(speeds)), lambda n: (ranks.processor[n], ranks.threads[n])).values():
        if len(alike) > 1:
            relative[alike] = speeds[alike] / np.quantile(speeds[alike], 0.5, axis=0, method="higher")
    return relative


def slow_ranks(relative: np.ndarray) -> list[int]:
    """Returns the slowest first."""
    worst = relative.min(axis=1)
    return sorted(np.flatnonzero(worst < SLOW_DEVICE).tolist(), key=worst.__getitem__)


def device_problems(run: CommRun) -> list[str]:
    if (speeds := speeds_of(run)) is None:
        return []
    relative, problems = relative_speeds(run.ranks, speeds), []
    for rank in slow_ranks(relative):
        cpus = f" (CPUs {run.ranks.cpus[rank]})" if run.device == "cpu" and run.ranks.cpus[rank] else ""
        kind = list(SPEEDS.values())[relative[rank].argmin()]
        problems.append(
            f"{run.device_name(rank)}{cpus} is slow: it has {relative[rank].min():.0%} of the {kind} speed "
            "of the others."
        )
    return problems
