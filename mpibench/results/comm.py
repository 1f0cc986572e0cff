"""One launch of `mpibench comm`, as it is stored, and the figures that follow from it."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from mpibench.config.links import has_one_speed
from mpibench.config.registry import HOST_EXCHANGE
from mpibench.results.arrays import column
from mpibench.results.run import Result, attribute

SLOW = 0.6  # of the bandwidth of the good links of its class


def bus_factor(collective: str, ranks: int) -> float:
    """Bus over algorithm bandwidth, as doc/PERFORMANCE.md of NVIDIA's nccl-tests derives it."""
    if collective in ("broadcast", "reduce", "sendrecv"):
        return 1
    return (2 if collective == "allreduce" else 1) * (ranks - 1) / ranks


def bandwidths(collective: str, ranks: int, size_bytes: float, seconds: float) -> dict[str, float]:
    algorithm = size_bytes / seconds
    return {"algbw": algorithm, "busbw": algorithm * bus_factor(collective, ranks)}


@dataclass(frozen=True)
class Sizes:
    """One collective over message sizes. The size of a sharded one is that of all its parts together."""

    bytes: np.ndarray = column("bytes")
    seconds: np.ndarray = column("s")  # the median of the trials, each the slowest rank's time for one call
    trial_seconds: np.ndarray = column("s")  # [sizes, trials]
    calls: np.ndarray = column("1")  # in each trial
    correct: np.ndarray = column("boolean")


@dataclass(frozen=True)
class Pairs:
    """An allreduce between two ranks, in which each sends and receives `bytes`."""

    first: np.ndarray = column("rank")
    second: np.ndarray = column("rank")
    link: np.ndarray = column("text")
    bytes: np.ndarray = column("bytes")
    seconds: np.ndarray = column("s")
    latency_seconds: np.ndarray = column("s")
    outcome: np.ndarray = column("text")  # ok, timed out or wrong values
    control_seconds: np.ndarray = column("s")  # of a good pair right after it, if it was measured again

    def slow(self) -> np.ndarray:
        """Returns which pairs fall well short of their class.

        Half of all pairs may touch one bad node of four, so the yardstick is the class's upper decile, and
        not its median.
        """
        return np.asarray(self.relative_bandwidth() < SLOW)

    def comparable(self) -> np.ndarray:
        """Tells which pairs have a label that says how fast they should be, relative to others."""
        return np.isin(self.link, list(filter(has_one_speed, set(self.link))))

    def relative_bandwidth(self) -> np.ndarray:
        """Returns each pair's share of the bandwidth of its class, or NaN if it cannot be compared."""
        relative = np.full(len(self.seconds), math.nan)
        for link in set(self.link):
            if (alike := (self.link == link) & (self.outcome == "ok")).any():
                relative[alike] = np.quantile(self.seconds[alike], 0.1, method="lower") / self.seconds[alike]
        relative = np.where(np.isnan(self.control_seconds), relative, self.control_seconds / self.seconds)
        return np.where(self.comparable(), relative, math.nan)

    def suspects(self) -> list[int]:
        """Returns the ranks with more than one pair, nearly all of them bad, where other pairs are good."""
        failed = self.outcome != "ok"
        judged = self.comparable() | failed
        bad = (self.slow() | failed)[judged]
        ends = np.stack([self.first, self.second])[:, judged]
        pairs, bad_pairs = Counter(ends.ravel().tolist()), Counter(ends[:, bad].ravel().tolist())
        return [] if bad.all() else sorted(r for r, n in bad_pairs.items() if n > 1 and n > 0.8 * pairs[r])


@dataclass(frozen=True, kw_only=True)
class CommRun(Result):
    """Its `sync` is the library that was measured: mpi, horovod or ddp."""

    device: str = attribute()
    collectives: Mapping[str, Sizes] = field(default_factory=dict)
    pairs: Pairs | None = None

    @property
    def is_imported(self) -> bool:
        """Returns whether it was read from the output of another program."""
        return self.settings.program is not None

    @property
    def has_layout(self) -> bool:
        """Such output may not say on how many nodes it ran. If it gives no ranks either, there is one."""
        return bool(self.ranks.host[0])

    @cached_property
    def ends_are_nodes(self) -> bool:
        """Tells whether pairs of nodes were measured with one rank of each, rather than on several rails."""
        if not self.pairs or self.settings.pairwise != "nodes":
            return False
        return len(np.union1d(self.pairs.first, self.pairs.second)) <= self.nodes

    def device_name(self, rank: int) -> str:
        number = self.ranks.gpu_number[rank]
        return f"{self.ranks.host[rank]} {f'GPU{number}' if number >= 0 else f'rank {rank}'}"

    def end_name(self, rank: int) -> str:
        """Names one end of a pair: its node, or its GPU or rank within it."""
        return str(self.ranks.host[rank]) if self.ends_are_nodes else self.device_name(rank)

    def end_card(self, rank: int) -> str | None:
        """Returns the card through which a pair of nodes was measured, if it is known."""
        if self.settings.pairwise != "nodes" or self.sync == HOST_EXCHANGE:  # MPI chooses its own way
            return None
        return str(self.ranks.card[rank]) or None
