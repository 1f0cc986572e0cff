"""When each of a step's messages can leave, and how much of their time the backward pass hides."""

from dataclasses import dataclass

import numpy as np

from mpibench.hardware.cores import parse_cpu_list
from mpibench.results.run import Run

_FORWARD_SHARE = 1 / 3  # of compute, as a backward pass costs two forward ones
_DDP_BUCKET_BYTES = (2**20, 25 * 2**20)  # the first, and the rest
_MPI_PIECE_BYTES = 2**20


@dataclass(frozen=True)
class Messages:
    """In the order in which they are sent."""

    size_bytes: np.ndarray
    ready: np.ndarray  # the share of compute that has passed

    def exposed(self, seconds: np.ndarray, compute_seconds: float) -> float:
        """They queue for one link, so the last arrives when the worst backlog has drained."""
        backlog = np.cumsum(seconds[::-1])[::-1]
        return float((self.ready * compute_seconds + backlog).max() - compute_seconds)


def messages_of(run: Run) -> Messages:
    total = run.workload.get("gradient_bytes") or 4 * run.parameters
    # Of a network that is not a layer tree, the gradients are taken to come evenly through the backward pass.
    elements = np.atleast_1d(run.workload.get("gradient_elements", np.ones(16)))
    through = np.atleast_1d(run.workload.get("gradient_ready", np.arange(1, 17) / 16))
    sizes = total * elements / elements.sum()
    passes = run.settings.get("accumulate", 1)  # only the last one sends
    ready = (passes - 1 + _FORWARD_SHARE + (1 - _FORWARD_SHARE) * through) / passes
    if run.sync == "ddp":
        return _in_buckets(sizes, ready)
    # MPI moves nothing unless Horovod's thread is running, and without a CPU of its own it hardly does.
    cpus = run.ranks.cpus[0]
    if run.sync == "horovod" and (run.on_gpus or not cpus or len(parse_cpu_list(cpus)) > run.threads):
        return Messages(sizes, ready)
    if "mpi_allreduce" in run.tuning:
        pieces = np.ceil(sizes / _MPI_PIECE_BYTES).astype(int)
        sizes = np.repeat(sizes / np.maximum(1, pieces), pieces)
    return Messages(sizes, np.ones(len(sizes)))


def _in_buckets(sizes: np.ndarray, ready: np.ndarray) -> Messages:
    buckets: list[tuple[float, float]] = []
    held = 0.0
    for n, (size_bytes, when) in enumerate(zip(sizes, ready, strict=True), 1):
        held += size_bytes
        if held >= _DDP_BUCKET_BYTES[bool(buckets)] or n == len(sizes):
            buckets.append((held, when))
            held = 0
    return Messages(*map(np.array, zip(*buckets, strict=True)))
