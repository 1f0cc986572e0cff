"""The interface for watching a user's own training. Each framework has its watcher in `watching`."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, SupportsFloat

import numpy as np

from mpibench.results.step_log import Group
from mpibench.runtime.timeline.timeline import Timeline


@dataclass(frozen=True)
class Training:
    """What a watcher has seen of it. What it has not is None or 0."""

    framework: str
    threads: int = 0
    sync: str | None = None  # the gradient exchange
    library: str | None = None  # that carries it
    ranks: int = 1  # that its libraries know of
    gradient_bytes: int = 0
    optimizer_bytes_per_parameter: float | None = None
    ready_times: dict[str, list[float]] = field(default_factory=dict)  # of the gradients
    skipped_steps: int = 0  # by a loss scaler, after an overflow
    peak_device_bytes: int | None = None
    device_memory_bytes: int | None = None
    versions: dict[str, str] = field(default_factory=dict)
    obstacle: str | None = None  # why its steps cannot be measured


class Weight(NamedTuple):
    elements: int  # of the whole tensor, if a library shards it
    is_trained: bool
    digest: int | None = None  # of its content. None for a shard, and where all its elements are equal


class SeenWeights(NamedTuple):
    weights: tuple[Weight, ...] = ()
    are_gathered: bool = False  # from shards for each pass, as FSDP does
    split_over: frozenset[Group] = frozenset()  # by a device mesh, also while they compute


class SeenData(NamedTuple):
    inputs: tuple[int, ...] = ()  # a digest of each of the first inputs that came from no other network
    whole: int | None = None  # of their batches, if the inputs hold only a slice of each sample
    has_loader: bool = False


class Holdings(NamedTuple):
    """What a rank trains, and on what. Those of all ranks together show the layout."""

    data: SeenData = SeenData()
    weights: SeenWeights = SeenWeights()


class ProbedStep(NamedTuple):
    """One rank's squared gradient norms in one step. Reading them waits for a GPU."""

    of_part: SupportsFloat  # the mean over the parts of this rank's batch
    of_whole: SupportsFloat  # of the exchanged mean
    parts: int
    distinct: float  # the share of the counted samples that differ from each other


class Watcher(Protocol):
    """Making one wraps parts of its framework. They do nothing while `timeline` is None."""

    timeline: Timeline | None

    def watch(self, timeline: Timeline) -> None: ...

    def training(self) -> Training | None:
        """None if it has seen none."""

    def holdings(self) -> Holdings:
        """Waits for a GPU."""

    def padding(self) -> tuple[int, int]:
        """Returns the padding among the first tokens and their number, or zeros. Waits for a GPU."""

    def end_warmup(self) -> None:
        """The search for kernels is over, and its scratch space must not count as the peak memory."""

    def time_gradients(self, more: bool) -> None:
        """Is called after each warm-up step. `more` says whether another follows."""

    def probe_gradients(self) -> None:
        """In the step that begins now. Raises BadInput if this training does not allow it."""

    def squared_gradient_norms(self) -> ProbedStep:
        """Ends the probe of the step that has just ended."""

    def replicated_weights(self) -> Iterable[np.ndarray] | None:
        """Those that all ranks should have alike. None if they are sharded."""

    def leave_exchange(self) -> None:
        """The script has ended. Ranks that still wait for this one must not be stuck beyond our reach."""
