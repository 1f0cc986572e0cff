"""The arrays of a result, with their units. docs/reference/results.md describes each."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np


def column(units: str, unknown: Any = math.nan) -> Any:
    return field(metadata={"units": units, "unknown": "" if units == "text" else unknown})


def per_rank(units: str) -> Any:
    """Declares a table of ranks by steps that only a user's own loop may have."""
    return field(default=None, metadata={"units": units, "is_per_rank": True})


@dataclass(frozen=True)
class Steps:
    seconds: np.ndarray = column("s")  # [ranks, steps], as are the four phases
    data: np.ndarray = column("s")
    compute: np.ndarray = column("s")
    sync: np.ndarray = column("s")
    update: np.ndarray = column("s")
    warmup: np.ndarray = column("boolean")  # [steps], as are the rest
    loss: np.ndarray = column("1")
    learning_rate: np.ndarray = column("1")
    # Of all ranks together, if they were counted. Otherwise each step had the global batch size.
    samples: np.ndarray | None = field(default=None, metadata={"units": "samples"})
    tokens: np.ndarray | None = field(default=None, metadata={"units": "tokens"})
    # The time of an evaluation or a checkpoint that was left out of the step, and that of the checkpoint.
    paused: np.ndarray | None = field(default=None, metadata={"units": "s"})
    checkpoints: np.ndarray | None = field(default=None, metadata={"units": "s"})
    # How often all ranks waited for a collective. Steps that send different things differ in it.
    waits: np.ndarray | None = field(default=None, metadata={"units": "1"})
    # What each rank's network was given, also if other ranks had the same.
    rank_tokens: np.ndarray | None = per_rank("tokens")
    rank_elements: np.ndarray | None = per_rank("1")
    own_code: np.ndarray | None = per_rank("s")  # the part of compute that lies between the passes
    garbage_collection: np.ndarray | None = per_rank("s")  # in any phase

    @classmethod
    def none(cls, ranks: int) -> "Steps":
        table, row = np.empty((ranks, 0), np.float32), np.empty(0)
        return cls(table, table, table, table, table, row.astype(bool), row, row)


@dataclass(frozen=True)
class Epochs:
    metric: np.ndarray = column("1")
    end_step: np.ndarray = column("steps")
    evaluation_seconds: np.ndarray = column("s")

    @classmethod
    def none(cls) -> "Epochs":
        return cls(np.empty(0), np.empty(0, int), np.empty(0))


@dataclass(frozen=True)
class GradientNorms:
    """The probes of --noise-scale. Each has the squared norm of the gradient at two batch sizes."""

    step: np.ndarray = column("steps")  # those that were taken before it
    small_batch_size: np.ndarray = column("samples")
    big_batch_size: np.ndarray = column("samples")
    small_squared_norm: np.ndarray = column("1")  # the mean over the parts of the big batch
    big_squared_norm: np.ndarray = column("1")
    seconds: np.ndarray = column("s")  # that it added to the run

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[float]]) -> "GradientNorms":
        return cls(*np.array(rows, float).reshape(-1, len(fields(cls))).T)

    def select(self, which: Any) -> "GradientNorms":
        return GradientNorms(*(getattr(self, each.name)[which] for each in fields(self)))


@dataclass(frozen=True)
class Ranks:
    host: np.ndarray = column("text")
    device: np.ndarray = column("text")
    processor: np.ndarray = column("text")
    gpu_uuid: np.ndarray = column("text")
    gpu_number: np.ndarray = column("1", -1)
    cpus: np.ndarray = column("text")
    threads: np.ndarray = column("threads", 1)
    links: np.ndarray = column("text")
    card: np.ndarray = column("text")  # the RDMA card that its GPU sends through
    card_path: np.ndarray = column("text")  # from the GPU to that card, such as PIX
    card_fault: np.ndarray = column("text")  # only `comm` between nodes looks for one
    data_rank: np.ndarray = column("1", -1)  # ranks with the same one work on the same samples
    stage: np.ndarray = column("1", 0)  # ranks with the same one do the same work
    model_part: np.ndarray = column("1", 0)  # ranks with the same one are replicas
    weights_checksum: np.ndarray = column("text")
    startup_seconds: np.ndarray = column("s")
    load_seconds: np.ndarray = column("s")
    process_seconds: np.ndarray = column("s")
    peak_memory_bytes: np.ndarray = column("bytes")
    first_step_memory_bytes: np.ndarray = column("bytes")  # the resident peak until then
    peak_device_bytes: np.ndarray = column("bytes")
    cpu_seconds: np.ndarray = column("s")  # this and the rest cover the measured window
    involuntary_switches: np.ndarray = column("1")
    cpus_busy_seconds: np.ndarray = column("s")
    sibling_busy_seconds: np.ndarray = column("s")
    gpu_utilisation: np.ndarray = column("1")
    gpu_clock_hertz: np.ndarray = column("Hz")
    gpu_power_watts: np.ndarray = column("W")
    gpu_energy_joules: np.ndarray = column("J")
    gpu_throttled: np.ndarray = column("1")
    gpu_throttle_reasons: np.ndarray = column("text")
    host_bound: np.ndarray = column("1")
    flops_per_second: np.ndarray = column("FLOP/s")  # this and the next are from `comm --devices`
    memory_bytes_per_second: np.ndarray = column("bytes/s")

    @classmethod
    def from_rows(cls, rows: Sequence[Mapping[str, Any]]) -> "Ranks":
        """What a row lacks is unknown."""
        return cls(*(np.array([r.get(c.name, c.metadata["unknown"]) for r in rows]) for c in fields(cls)))

    @classmethod
    def from_columns(cls, size: int, columns: Mapping[str, Any]) -> "Ranks":
        """A column may be one value for all ranks, or be missing."""
        return cls(*(np.broadcast_to(columns.get(c.name, c.metadata["unknown"]), size) for c in fields(cls)))
