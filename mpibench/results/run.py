"""One launch, as it is stored. docs/results.md describes each field."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

Clock = Literal["steady", "process"]
Tree = Mapping[str, Any]  # numbers, text, lists of them, and further trees

RECORD_VARIABLE = "MPIBENCH_RECORD"  # names further variables to record, which then tell runs apart

# These keep a run off the curves. Every other flag is a warning.
INVALIDATING = ("diverged_replicas", "non_finite_loss")


@dataclass(frozen=True)
class Steps:
    seconds: np.ndarray = field(metadata={"units": "s"})  # [ranks, steps], as are the four phases
    data: np.ndarray = field(metadata={"units": "s"})
    compute: np.ndarray = field(metadata={"units": "s"})
    sync: np.ndarray = field(metadata={"units": "s"})
    update: np.ndarray = field(metadata={"units": "s"})
    warmup: np.ndarray = field(metadata={"units": "boolean"})  # [steps], as are the rest
    loss: np.ndarray = field(metadata={"units": "1"})
    learning_rate: np.ndarray = field(metadata={"units": "1"})


@dataclass(frozen=True)
class Epochs:
    metric: np.ndarray = field(metadata={"units": "1"})
    end_step: np.ndarray = field(metadata={"units": "steps"})
    evaluation_seconds: np.ndarray = field(metadata={"units": "s"})


@dataclass(frozen=True)
class Ranks:
    host: np.ndarray = field(metadata={"units": "text"})
    device: np.ndarray = field(metadata={"units": "text"})
    processor: np.ndarray = field(metadata={"units": "text"})
    gpu_uuid: np.ndarray = field(metadata={"units": "text"})
    cpus: np.ndarray = field(metadata={"units": "text"})
    threads: np.ndarray = field(metadata={"units": "threads"})
    weights_checksum: np.ndarray = field(metadata={"units": "text"})
    startup_seconds: np.ndarray = field(metadata={"units": "s"})
    load_seconds: np.ndarray = field(metadata={"units": "s"})
    process_seconds: np.ndarray = field(metadata={"units": "s"})
    peak_memory_bytes: np.ndarray = field(metadata={"units": "bytes"})
    peak_device_bytes: np.ndarray = field(metadata={"units": "bytes"})


@dataclass(frozen=True)
class Run:
    status: str
    model: str
    framework: str
    sync: str
    world_size: int
    global_batch_size: int
    learning_rate: float
    parameters: int
    started: str
    command: str

    steps: Steps
    epochs: Epochs
    ranks: Ranks
    metric: str  # the name of epochs.metric
    higher_is_better: bool

    settings: Tree
    workload: Tree
    data: Tree
    exchange: Tree
    tuning: Tree
    software: Tree
    hardware: Tree
    scheduler: Tree
    environment: Tree
    flags: Mapping[str, str]  # name: explanation

    samples: np.ndarray | None = None  # a generator's images, as bytes
    path: Path | None = None  # set when it is read

    @property
    def batch_size(self) -> int:
        return self.global_batch_size // self.world_size

    @property
    def nodes(self) -> int:
        return len(set(self.ranks.host))

    @property
    def threads(self) -> int:
        return int(self.ranks.threads.min())

    @property
    def measured_steps(self) -> int:
        return int(np.count_nonzero(~self.steps.warmup))

    @property
    def is_command(self) -> bool:
        """Another program, timed as a whole. It has no steps, and its work counts as one sample."""
        return self.framework == "command"

    @property
    def hardware_name(self) -> str:
        return str(self.settings.get("hardware") or self.processors)

    @property
    def processors(self) -> str:
        return " + ".join(sorted(set(self.ranks.processor)))

    @property
    def valid(self) -> bool:
        invalidated = any(name in self.flags for name in INVALIDATING)
        return self.status == "complete" and (self.is_command or self.measured_steps > 0) and not invalidated

    def seconds(self, clock: Clock = "steady") -> float:
        """The slowest rank's."""
        if clock == "process" or self.is_command:
            return float(self.ranks.process_seconds.max())
        return float(self._measured_totals(self.steps.seconds).max())

    def samples_trained(self, clock: Clock = "steady") -> int:
        if self.is_command:
            return 1
        return self.global_batch_size * (
            len(self.steps.warmup) if clock == "process" else self.measured_steps
        )

    def samples_per_second(self, clock: Clock = "steady") -> float:
        return self.samples_trained(clock) / self.seconds(clock)

    def phase_seconds(self) -> dict[str, float]:
        """The mean over ranks and measured steps."""
        return {
            phase: float(self._measured_totals(getattr(self.steps, phase)).mean()) / self.measured_steps
            for phase in ("data", "compute", "sync", "update")
        }

    def _measured_totals(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(values.sum(axis=1, dtype=np.float64, where=~self.steps.warmup))
