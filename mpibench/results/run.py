"""One launch, as it is stored. docs/reference/results.md describes each field."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from mpibench.base.formatting import valid_text
from mpibench.config.registry import GPU_DEVICES
from mpibench.config.settings import RankCount
from mpibench.config.shape import Shape
from mpibench.hardware.accelerators.peaks import peak_flops
from mpibench.results.arrays import Epochs, GradientNorms, Ranks, Steps
from mpibench.results.groups import (
    Data,
    Exchange,
    Group,
    Hardware,
    Job,
    StoredSettings,
    StoredTopology,
    StoredWorkload,
    Tuning,
    Whole,
    texts_in,
)
from mpibench.results.step_log import StepLog

Clock = Literal["steady", "process"]

PHASES = ("data", "compute", "sync", "update")
RECORD_VARIABLE = "MPIBENCH_RECORD"  # names further variables to record, which then tell runs apart
UNSEEN_LOSS = "not seen"  # in /workload, where a loss of NaN does not mean that training diverged

# Training went wrong. See `Run.invalidating_flags` for when that keeps a run off the curves.
DIVERGENCE = ("diverged_replicas", "non_finite_loss")


def attribute(default: Any = MISSING) -> Any:
    """Declares an attribute of the file's root. A file may lack it only if it has a default."""
    return field(default=default, metadata={"stored": "attribute"})


def group(empty: Any) -> Any:
    """Declares a group of attributes, by the type that holds them."""
    return field(default_factory=empty, metadata={"stored": "group"})


class Assumption(NamedTuple):
    """About a timing table. Each becomes a warning."""

    flag: str
    column: str | None
    explanation: str


@dataclass(frozen=True)
class Reported:
    """All that a row of a timing table says of speed. What it does not give is None."""

    line: int
    seconds: float | None
    samples_per_second: float | None
    nodes: int | None
    threads: int | None
    clock: str
    # The rest is about its whole table.
    assumptions: tuple[Assumption, ...] = ()
    headers: tuple[str, ...] = ()
    constants: tuple[str, ...] = ()  # settings with one value, which describe the table and not a row
    confirmed: frozenset[str] = frozenset()  # "speed" and "size", if --column has named their columns


@dataclass(frozen=True, kw_only=True)
class Result:
    """What every launch stores, whether it trained or measured links."""

    status: str = attribute()
    sync: str = attribute()
    world_size: RankCount = attribute()
    started: str = attribute("")
    command: str = attribute("")
    ranks: Ranks = field(default_factory=lambda: Ranks.from_columns(1, {}))

    settings: StoredSettings = group(StoredSettings)
    exchange: Exchange = group(Exchange)
    tuning: Tuning = group(Tuning)
    hardware: Hardware = group(Hardware)
    scheduler: Job = group(Job)
    topology: StoredTopology = group(StoredTopology)
    software: Mapping[str, Any] = group(dict)
    environment: Mapping[str, str] = group(dict)
    flags: Mapping[str, str] = group(dict)  # each with its explanation

    path: Path | None = None  # set when it is read

    def __post_init__(self) -> None:
        """A group may be given as a dictionary."""
        for each in fields(self):
            if isinstance(each.type, type) and issubclass(each.type, Group):
                object.__setattr__(self, each.name, each.type.of(getattr(self, each.name)))

    @cached_property
    def nodes(self) -> int:
        return len(set(self.ranks.host))

    @cached_property
    def shape(self) -> Shape:
        return Shape(self.world_size, self.nodes)

    @property
    def hardware_name(self) -> str:
        return str(self.settings.hardware or self.processors)

    @cached_property
    def processors(self) -> str:
        return " + ".join(sorted(set(self.ranks.processor)))

    @property
    def link(self) -> str | None:
        """Returns the link that was asked for, or else the furthest one between two ranks."""
        return self.settings.link or self.topology.link

    @cached_property
    def swept_variables(self) -> list[str]:
        """Returns the names of the environment variables that its sweep set."""
        return self.environment.get(RECORD_VARIABLE, "").split(",")


@dataclass(frozen=True, kw_only=True)
class Run(Result):
    model: str = attribute()
    framework: str = attribute()
    global_batch_size: Whole = attribute()
    learning_rate: float = attribute(math.nan)
    parameters: Whole = attribute(0)
    workload: StoredWorkload = group(StoredWorkload)
    data: Data = group(Data)

    steps: Steps = field(default_factory=lambda: Steps.none(1))
    epochs: Epochs = field(default_factory=Epochs.none)
    metric: str = ""  # the name of epochs.metric
    higher_is_better: bool = False
    gradient_norms: GradientNorms | None = None
    log: StepLog | None = None
    samples: np.ndarray | None = None  # a generator's images, as bytes

    reported: Reported | None = None  # set for a row of a timing table, which has no steps
    # What tells it from runs that look the same. Only all runs together show this, so it is not stored.
    distinctions: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def shape(self) -> Shape:
        is_known = not self.reported and self.ranks.data_rank.min() >= 0
        data_ranks = len(set(self.ranks.data_rank.tolist())) if is_known else self.world_size
        return Shape.of(self.world_size, self.nodes, self.global_batch_size, data_ranks)

    @property
    def is_data_parallel(self) -> bool:
        """Returns whether each rank has samples of its own, and the whole model or FSDP's shard of it."""
        return self.shape.ranks_per_sample == 1 and not self.ranks.model_part.any()

    @cached_property
    def stages(self) -> list[np.ndarray]:
        """Returns the groups of ranks that do the same work."""
        return [np.flatnonzero(self.ranks.stage == stage) for stage in np.unique(self.ranks.stage)]

    @property
    def batch_size(self) -> int:
        return self.shape.batch_size

    @cached_property
    def nodes(self) -> int:
        if self.reported:
            return self.reported.nodes or 1
        return len(set(self.ranks.host))

    @cached_property
    def threads(self) -> int:
        return int(self.ranks.threads.min())

    @cached_property
    def measured_steps(self) -> int:
        return int(np.count_nonzero(~self.steps.warmup))

    @property
    def is_command(self) -> bool:
        """Returns whether it is another program, which is timed as a whole and counts as one sample."""
        return self.framework == "command" and not self.reported

    @property
    def is_watched(self) -> bool:
        """Returns whether it is a user's own loop, whose code between the phases is part of its steps."""
        return self.workload.loop is not None

    @property
    def is_script(self) -> bool:
        return self.workload.loop == "script"

    @property
    def counts_samples(self) -> bool:
        """Returns whether its throughput is in samples, and not in units of its whole work."""
        return self.reported.samples_per_second is not None if self.reported else not self.is_command

    @property
    def has_step_time(self) -> bool:
        """A table's throughput may count tokens, and its batch size sequences."""
        return self.counts_samples and bool(self.global_batch_size) and not self.settings.unit

    @property
    def on_gpus(self) -> bool:
        return str(self.settings.device or self.ranks.device[0]).startswith(GPU_DEVICES)

    @property
    def name(self) -> str:
        name = valid_text(self.path.name) if self.path else self.started
        return f"{name}, line {self.reported.line}" if self.reported else name

    @property
    def precision(self) -> str | None:
        """Returns the precision that was seen in a user's loop, or else the one that was asked for."""
        return self.workload.precision or self.settings.precision

    @property
    def measures_quality(self) -> bool:
        """Returns False for a throughput run: one of so many steps, or a user's loop that never evaluated."""
        own_loop = self.settings.steps is None
        return bool(self.settings.epochs or (own_loop and len(self.epochs.metric)))

    @property
    def invalidating_flags(self) -> list[str]:
        """Returns the flags that keep it off the curves. A throughput run's loss gives only a warning."""
        found = (name for name in DIVERGENCE if name in self.flags)
        return [name for name in found if self.measures_quality or name != "non_finite_loss"]

    @property
    def valid(self) -> bool:
        is_whole = self.status == "complete" and not self.invalidating_flags and self.samples_per_second() > 0
        return is_whole and not self.is_rehearsal

    @property
    def is_rehearsal(self) -> bool:
        """Returns whether only one of its ranks ran. Its steps then lack all communication."""
        return bool(self.settings.rehearse)

    def clock(self, asked: Clock) -> str:
        """Returns the clock that its times are on. Only training has a choice."""
        if self.reported:
            return self.reported.clock
        return "process" if self.is_command else asked

    def seconds(self, clock: Clock = "steady") -> float:
        """Returns the time of the slowest rank."""
        if self.reported:
            return self.reported.seconds or math.nan
        if self.clock(clock) == "process":
            return float(self.ranks.process_seconds.max())
        return self._window_seconds

    def samples_trained(self, clock: Clock = "steady") -> int:
        if self.is_command or self.reported:
            return 1
        if (counted := self.steps.samples) is not None:
            return int(counted.sum() if clock == "process" else counted[~self.steps.warmup].sum())
        steps = len(self.steps.warmup) if clock == "process" else self.measured_steps
        return self.global_batch_size * steps

    def samples_per_second(self, clock: Clock = "steady") -> float:
        """Returns the throughput, or NaN if nothing was timed."""
        if self.reported and self.reported.samples_per_second:
            return self.reported.samples_per_second
        return self.samples_trained(clock) / (self.seconds(clock) or math.nan)

    @property
    def inputs(self) -> dict[str, str]:
        """Returns the fingerprints of the files and folders that it was made from."""
        return texts_in(self.workload.inputs) | texts_in(self.data.inputs)

    @property
    def script_variables(self) -> dict[str, str]:
        """Returns the environment variables that its script asks for, with their values."""
        return texts_in(self.workload.variables)

    @property
    def tokens_per_sample(self) -> float | None:
        if self.steps.tokens is not None:
            return float(self.steps.tokens[~self.steps.warmup].sum() / (self.samples_trained() or math.nan))
        return self.workload.tokens_per_sample

    @property
    def peak_flops(self) -> float | None:
        """Returns the peak FLOP/s of all its devices together, at its precision."""
        stated, precision = self.settings.peak_flops, str(self.precision)
        names = zip(self.ranks.gpu_uuid, self.ranks.processor, strict=True)
        devices = {uuid or rank: name for rank, (uuid, name) in enumerate(names)}
        peaks = {name: stated or peak_flops(name, precision) for name in set(devices.values())}
        return sum(peaks[name] or 0 for name in devices.values()) if all(peaks.values()) else None

    @property
    def peak_memory_bytes(self) -> int | None:
        """Returns the peak of the largest rank: device memory on GPUs, and else resident memory."""
        peak = (self.ranks.peak_device_bytes if self.on_gpus else self.ranks.peak_memory_bytes).max()
        return int(peak) if 0 < peak < math.inf else None

    def phase_seconds(self) -> dict[str, float]:
        """Returns each phase's mean over the ranks and the measured steps."""
        return {phase: float(means.mean()) for phase, means in self.rank_phase_seconds.items()}

    @cached_property
    def rank_phase_seconds(self) -> dict[str, np.ndarray]:
        """Returns, for each phase, each rank's mean over the measured steps."""
        steps = self.measured_steps or math.nan
        return {
            p: self.measured(getattr(self.steps, p)).sum(axis=1, dtype=np.float64) / steps for p in PHASES
        }

    def joules(self) -> float:
        """Returns the energy that its GPUs used in the measured window. A shared GPU counts once."""
        return float(sum(dict(zip(self.ranks.gpu_uuid, self.ranks.gpu_energy_joules, strict=True)).values()))

    def measured(self, values: np.ndarray) -> np.ndarray:
        """Returns the measured steps of a [ranks, steps] array, as a view if the warm-up came first."""
        first = len(self.steps.warmup) - self.measured_steps
        return values[:, ~self.steps.warmup] if self.steps.warmup[first:].any() else values[:, first:]

    @cached_property
    def _window_seconds(self) -> float:
        return float(self.measured(self.steps.seconds).sum(axis=1, dtype=np.float64).max())


def stored_fields(kind: type[Result], stored: Literal["attribute", "group"]) -> dict[str, Any]:
    """Returns the fields that a file of this kind has as root attributes, or as groups, by name."""
    return {each.name: each for each in fields(kind) if each.metadata.get("stored") == stored}
