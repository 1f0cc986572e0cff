"""Turns what one rank measured in a rehearsal into the result of all its pretended ranks."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from mpibench.backends.watcher import Holdings
from mpibench.results.arrays import Epochs, Ranks, Steps
from mpibench.results.run import UNSEEN_LOSS, Run
from mpibench.runtime.timeline.traffic import REDUCTIONS, Traffic

_OF_REAL_RUNS = ("non_finite_loss", "short_window", "same_batches", "shared_nodes")  # these warnings
_OF_THE_LINK = ("transport", "interface", "bits_per_second", "latency_seconds", "bytes_per_second", "rdma")


def ranks_per_sample(ranks: int, replicas: int, holdings: Holdings, traffic: Sequence[Traffic]) -> int:
    """A sampler says among how many replicas the data is shared. Without one, tensor parallelism shows it.

    `replicas` is 0 if no sampler was seen.
    """
    if replicas and ranks % replicas == 0:
        return ranks // replicas
    reducing = {group for step in traffic for operation, group in step.forward if operation in REDUCTIONS}
    sharing = reducing & holdings.weights.split_over
    if not (sharing or holdings.weights.split_over):  # it may be written by hand
        has_replicas = any(step.gradient_bytes for step in traffic)
        sharing = {group for group in reducing if group.size < ranks or not has_replicas}
    return math.gcd(ranks, math.prod(group.size for group in sharing))


def as_rehearsal(run: Run, batch_size: int, sharing: int = 1) -> Run:
    """Takes the result of one rank, whose samples `sharing` ranks would work on. Its log stays as it is."""
    ranks = run.settings.rehearse
    assert ranks
    replicas, per_node = ranks // sharing, min(ranks, run.settings.rehearsed_per_node or 1)
    columns = {each.name: getattr(run.ranks, each.name) for each in dataclasses.fields(Ranks)}
    columns["host"] = np.array([f"pretended node {rank // per_node}" for rank in range(ranks)])
    columns |= {"data_rank": np.arange(ranks) // sharing, "model_part": np.arange(ranks) % sharing}
    columns |= {"gpu_uuid": "", "weights_checksum": ""}

    steps = {name: values for name, values in vars(run.steps).items() if values is not None}
    steps |= {
        name: np.broadcast_to(own, (ranks, own.shape[1])) for name, own in steps.items() if own.ndim == 2
    }
    steps |= {name: steps[name] * replicas for name in steps.keys() & {"samples", "tokens"}}
    steps["loss"] = np.full_like(run.steps.loss, np.nan)
    flags = {name: words for name, words in run.flags.items() if name not in _OF_REAL_RUNS}
    workload = run.workload.replace(loss=UNSEEN_LOSS)
    if sharing > 1:  # what the ranks compute alike cannot be told from one of them
        workload = workload.replace(flops_per_sample=None, flops_source=None)
    return dataclasses.replace(
        run,
        world_size=ranks,
        global_batch_size=batch_size * replicas,
        ranks=Ranks.from_columns(ranks, columns),
        steps=Steps(**steps),
        epochs=Epochs.none(),
        samples=None,
        workload=workload,
        exchange=run.exchange.replace(**dict.fromkeys(_OF_THE_LINK)),
        flags=flags,
    )
