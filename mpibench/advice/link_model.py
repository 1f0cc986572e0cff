"""The time of an allreduce on any number of ranks, from launches of `mpibench comm`."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mpibench.advice.question import Bandwidth
from mpibench.report.link_points import LinkPoint
from mpibench.results.comm import bus_factor
from mpibench.results.run import Run
from mpibench.wording import bandwidth, number


@dataclass(frozen=True)
class Link:
    """As measured on `ranks` ranks."""

    ranks: int
    nodes: int
    library: str
    sizes: np.ndarray
    seconds: np.ndarray
    error: float  # relative, between its launches

    @classmethod
    def of(cls, point: LinkPoint) -> "Link":
        times = point.seconds("allreduce")
        means = np.maximum.accumulate([statistics.fmean(each) for each in times.values()])
        largest = times[max(times)]
        error = statistics.stdev(largest) / statistics.fmean(largest) if len(largest) > 1 else 0
        return cls(
            point.first.world_size, point.first.nodes, point.first.sync, np.array(list(times)), means, error
        )

    @property
    def latency_seconds(self) -> float:
        """Unknown, and then left in the transfer, if no small message was measured."""
        return float(self.seconds[0]) if self.sizes[0] <= 4096 else 0.0

    @property
    def bus_bytes_per_second(self) -> float:
        return float(self.sizes[-1] / self.seconds[-1]) * bus_factor("allreduce", self.ranks)

    def describe(self) -> str:
        latency = f" and {number(1e6 * self.latency_seconds)} µs" * bool(self.latency_seconds)
        return f"{bandwidth(self.bus_bytes_per_second)}{latency} through {self.library} on {self.ranks} ranks"

    def latency(self, ranks: int) -> float:
        """Small messages go over a tree."""
        return self.latency_seconds * math.log2(ranks) / math.log2(self.ranks)

    def transfer(self, size_bytes: np.ndarray, ranks: int, changed: Bandwidth | None) -> np.ndarray:
        """Without the latency. Large messages go round a ring, whose bus bandwidth stays as it was."""
        beyond = np.maximum(1, size_bytes / self.sizes[-1])
        measured = (
            np.interp(size_bytes, [0, *self.sizes], [0, *(self.seconds - self.latency_seconds)]) * beyond
        )
        change = changed or Bandwidth()
        faster = (
            change.bytes_per_second / self.bus_bytes_per_second if change.bytes_per_second else change.factor
        )
        return np.asarray(
            measured * bus_factor("allreduce", ranks) / bus_factor("allreduce", self.ranks) / faster
        )


def find_link(points: Sequence[LinkPoint], run: Run, across_nodes: bool) -> Link | None:
    """On the run's hardware: through its own library if that was measured, and on the most ranks."""
    usable = [
        point
        for point in points
        if "allreduce" in point.first.collectives
        and point.first.collectives["allreduce"].bytes[-1] >= 2**20  # or it shows no bandwidth
        and (point.first.nodes > 1) == across_nodes
        and (point.first.device == "cuda") == run.on_gpus
        and point.first.ranks.processor[0] in run.processors
    ]

    def suitability(point: LinkPoint) -> tuple[object, ...]:
        first = point.first
        same = [
            first.settings.get(name) == run.settings.get(name) for name in ("hardware", "interface", "link")
        ]
        return *same, first.sync == run.sync, first.world_size, max(point.seconds("allreduce").items())

    return Link.of(max(usable, key=suitability)) if usable else None
