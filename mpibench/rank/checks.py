"""A run's checks on itself. Each finding is a flag: a name and an explanation."""

import hashlib
from collections.abc import Iterable

import numpy as np

from mpibench.results.run import Run
from mpibench.wording import count

SHORT_SECONDS, SHORT_STEPS = 1.0, 10
_THROTTLED = 0.1  # of the samples


def checksum(weights: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in weights:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]


def check_run(run: Run) -> dict[str, str]:
    flags = {}
    if len(bad := np.flatnonzero(~np.isfinite(run.steps.loss))):
        flags["non_finite_loss"] = (
            f"the loss became {run.steps.loss[bad[0]]} at step {bad[0] + 1}; "
            "lower --lr, or choose a gentler --lr-scaling"
        )
    elif run.sync != "none" and len(
        others := np.flatnonzero(run.ranks.weights_checksum != run.ranks.weights_checksum[0])
    ):
        flags["diverged_replicas"] = (
            f"{len(others)} of {run.world_size} ranks, first rank {others[0]} on "
            f"{run.ranks.host[others[0]]}, ended with other weights than rank 0; gradients were not "
            "exchanged alike, or the nodes' processors or libraries round differently"
        )
    if run.seconds() < SHORT_SECONDS or run.measured_steps < SHORT_STEPS:
        flags["short_window"] = (
            f"only {count(run.measured_steps, 'step')} and {run.seconds():.2g} s were measured; "
            f"a steady rate takes at least {SHORT_STEPS} steps and {SHORT_SECONDS:g} s"
        )
    gpus = [uuid for uuid in run.ranks.gpu_uuid if uuid]
    if len(set(gpus)) < len(gpus):
        flags["shared_gpus"] = f"{len(gpus)} ranks shared {len(set(gpus))} GPUs"
    if len(processors := set(run.ranks.processor)) > 1:
        flags["mixed_hardware"] = f"the ranks ran on different processors: {', '.join(sorted(processors))}"
    if len(slowed := np.flatnonzero(run.ranks.gpu_throttled > _THROTTLED)):
        flags["throttled_gpus"] = (
            f"{count(len(slowed), 'GPU')} ran throttled, first that of rank {slowed[0]} on "
            f"{run.ranks.host[slowed[0]]} ({run.ranks.gpu_throttle_reasons[slowed[0]]})"
        )
    if run.exchange.get("staged_through_host") and run.world_size > 1:
        flags["staged_through_host"] = "gradients went through host memory, which hides the GPUs' own links"
    return flags
