"""A series is one curve, fitted by itself: what it predicts, what it declines to, and its back-test."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from mpibench.advice.law import LEAST_SIZES, Law
from mpibench.advice.link_model import Link, find_link
from mpibench.advice.question import AS_IT_IS, Question, WhatIf
from mpibench.advice.step_model import Parts, Shape, StepModel
from mpibench.report.content import Context
from mpibench.report.curves import Curve, labelled_curves
from mpibench.report.link_points import link_points
from mpibench.report.points import Point
from mpibench.report.step_parts import parts_of
from mpibench.results.run import Run
from mpibench.sweep.site import Site, Target
from mpibench.wording import count

Z90 = 1.645
FURTHEST = 8  # times the largest measured size; beyond it is speculation
_USUAL_NODE = 8  # ranks, where a table does not say how many a node holds
_WORST_BACK_TEST = 1.5  # as a factor, either way
_LAUNCH_NOISE = 0.02  # where no repeats tell


@dataclass(frozen=True)
class Prediction:
    workers: int
    nodes: int | None
    seconds_per_sample: float
    error: float  # the standard deviation of its logarithm
    measured: bool
    speculation: bool
    parts: Parts | None = None

    @property
    def spread(self) -> tuple[float, float]:
        """The factors from its speed to the ends of a 90% interval. Surprises are more often slow ones."""
        skew = 0 if self.measured else 0.15
        return math.exp(-Z90 * self.error * (1 + skew)), math.exp(Z90 * self.error * (1 - skew))


@dataclass(frozen=True)
class Declined:
    workers: int
    reason: str
    settles: str | None = None  # the cheapest run that would answer it


@dataclass(frozen=True)
class Series:
    curve: Curve
    phases: Sequence[tuple[Point, Parts]]  # of all points with the curve's traits; empty if it has none
    inside: Link | None
    network: Link | None
    asked_per_node: int | None
    target: Target  # from the site profile

    @property
    def largest(self) -> int:
        return self.curve.size(self.curve.points[-1])

    @property
    def weak(self) -> bool:
        return self.curve.scaling != "strong"

    @property
    def method(self) -> str:
        if self._steps:
            return self._steps.describe()
        sizes = ", ".join(str(self.curve.size(point)) for point in self.curve.points)
        if len(self.curve.points) < LEAST_SIZES:
            return f"nothing, as only {sizes} {self.curve.over} were measured"
        return f"{self._law.name}, from end-to-end times at {sizes} {self.curve.over}"

    @cached_property
    def per_node(self) -> int | None:
        """Ranks on a full node. None if the source says nothing of nodes."""
        last = self.curve.points[-1]
        run = last.first
        if self.asked_per_node or last.nodes > 1:
            return self.asked_per_node or last.layout.ranks_per_node
        if self.network and not self.inside and last.ranks == 1:  # the only way of growing that was measured
            return math.ceil(self.network.ranks / self.network.nodes)
        if run.reported and not self.room:
            return max(_USUAL_NODE, last.ranks) if run.reported.nodes else None
        return max(last.ranks, self.room or 1)

    @cached_property
    def room(self) -> int | None:
        """The ranks that a node has GPUs or cores for, by the site profile or by the run's record."""
        last = self.curve.points[-1]
        run = last.first
        if run.on_gpus or (run.reported and "device" not in run.settings and self.target.gpus_per_node):
            return self.target.gpus_per_node or json.loads(run.topology.get("node", "{}")).get("gpus") or None
        return (self.target.cores_per_node or run.hardware.get("cores", 0)) // last.threads or None

    @property
    def node_cpus(self) -> int | None:
        return self.target.cores_per_node or self.curve.points[-1].first.hardware.get("logical_cpus")

    @property
    def trusted(self) -> bool:
        """Whether a size that was not measured may be recommended."""
        error = self.back_test_error
        return (
            error is None or self.back_test_was_blind or abs(math.log1p(error)) < math.log(_WORST_BACK_TEST)
        )

    def global_batch_size(self, workers: int) -> int:
        baseline = self.curve.baseline
        if self.curve.over == "threads":
            return baseline.global_batch_size
        return workers * (
            baseline.batch_size if self.weak else math.ceil(baseline.global_batch_size / workers)
        )

    def nearest(self, workers: int) -> Point:
        return min(self.curve.points, key=lambda point: abs(math.log(self.curve.size(point) / workers)))

    def predict(self, workers: int, what_if: WhatIf = AS_IT_IS) -> Prediction | Declined:
        point = self.nearest(workers)
        nodes = self._nodes(workers)
        as_measured = self.curve.size(point) == workers and (point.nodes == nodes or not self.asked_per_node)
        if as_measured and not what_if:
            known = None if point.first.reported and not point.first.reported.nodes else point.nodes
            return Prediction(
                workers, known, statistics.fmean(point.seconds_per_sample), self._noise(point), True, False
            )
        nodes = point.nodes if as_measured else nodes
        return self._refusal(workers, nodes, what_if) or self._extrapolate(workers, nodes, what_if)

    @cached_property
    def back_test(self) -> Prediction | None:
        """The largest size, as the others predict it. None if too few would be left."""
        last = self.curve.points[-1]
        if len(self.curve.points) < 2:
            return None
        smaller = [pair for pair in self.phases if pair[0].ranks < last.ranks]
        rest = replace(self, curve=replace(self.curve, points=self.curve.points[:-1]), phases=smaller)
        if rest._steps and not rest._steps.knows(Shape.of(last)):
            rest = replace(rest, phases=())
        if not rest._steps and len(rest.curve.points) < 2:
            return None
        return rest._extrapolate(self.largest, last.nodes, AS_IT_IS, tested=False)

    @property
    def back_test_error(self) -> float | None:
        """Of its speed."""
        truth = statistics.fmean(self.curve.points[-1].seconds_per_sample)
        return truth / self.back_test.seconds_per_sample - 1 if self.back_test else None

    @property
    def back_test_was_blind(self) -> bool:
        """It had to cross nodes with nothing measured across them, which a prediction would have declined."""
        nodes = [point.nodes for point in self.curve.points[-2:]]
        return len(nodes) == 2 and nodes[0] == 1 < nodes[1] and not (self._steps and self.network)

    def _extrapolate(
        self, workers: int, nodes: int | None, what_if: WhatIf, tested: bool = True
    ) -> Prediction:
        curve, parts = self.curve, None
        if self._steps:
            batch = self.global_batch_size(workers)
            shape = Shape(workers, nodes or 1, batch / workers)
            parts = self._steps.parts(shape, what_if)
            seconds, error = sum(parts.values()) / batch, self._steps.error(shape, what_if)
        else:
            size = workers / curve.size(curve.baseline)
            seconds = statistics.fmean(curve.baseline.seconds_per_sample) * self._law.cost(size) / size
            error = self._law.error(size)
        if tested and self.back_test_error and workers > self.largest and not self.back_test_was_blind:
            # A series that surprised the model once may do so again.
            reach = math.log(workers / self.largest) / math.log(self.largest / curve.size(curve.points[-2]))
            error = math.hypot(error, 0.5 * math.log1p(self.back_test_error) * math.sqrt(min(reach, 9)))
        error = math.hypot(error, self._noise(self.nearest(workers)))
        return Prediction(workers, nodes, seconds, error, False, workers > FURTHEST * self.largest, parts)

    def _refusal(self, workers: int, nodes: int | None, what_if: WhatIf) -> Declined | None:
        curve, last = self.curve, self.curve.points[-1]
        over, missing = curve.over, LEAST_SIZES - len(curve.points)
        if not self._steps and missing > 0:
            reason = f"end-to-end times need {LEAST_SIZES} sizes, and it has {len(curve.points)}"
            more = " and one on ".join(str(self.largest * 2**n) for n in range(1, missing + 1))
            return Declined(workers, reason, f"a run on {more} {over}")
        if not self._steps and what_if:
            return Declined(workers, "a what-if needs the phases of a step, and it has only end-to-end times")
        if workers < curve.size(curve.baseline):
            return Declined(workers, "that is below its smallest run", f"a run on {workers} {over}")
        if over == "threads":
            cpus = self.node_cpus
            too_many = cpus and workers > max(self.largest, cpus // last.layout.ranks_per_node)
            return Declined(workers, f"a node has only {cpus} CPUs") if too_many else None
        if not self.weak and 0 < curve.baseline.global_batch_size < workers:
            return Declined(workers, "the global batch has fewer samples than that")
        if self.weak and workers > self.largest and self._is_falling:
            reason = f"its throughput already falls at {self.largest} ranks, which the model cannot explain"
            return Declined(workers, reason)
        return self._refusal_of_layout(Shape(workers, nodes or 1, 1), what_if)

    def _refusal_of_layout(self, shape: Shape, what_if: WhatIf) -> Declined | None:
        workers, across, last = shape.ranks, shape.nodes > 1, self.curve.points[-1]
        comm = [f"`srun -N {nodes} -n 2 mpibench comm`, which takes seconds" for nodes in (1, 2)]
        measured = last.layout.ranks_per_node
        if self.asked_per_node and self.room and shape.per_node > max(self.room, measured):
            return Declined(workers, f"a node has room for only {count(self.room, 'rank')}")
        if not self._steps and last.nodes > 1 and self.per_node != measured:
            return Declined(workers, f"its times hold only for {count(measured, 'rank')} a node")
        if not (self._steps.knows(shape) if self._steps else not across or last.nodes > 1):
            where = "across nodes" if across else "between the ranks of a node"
            full = f", and a node is taken to hold {self.per_node} (--ranks-per-node)" * across
            plain = f"a run of {2 * (self.per_node or 1)} ranks on two nodes"
            return Declined(
                workers, f"nothing was measured {where}{full}", comm[across] if self._steps else plain
            )
        if self._steps and not self._steps.knows_inside(shape):
            return Declined(workers, "nothing was measured between the ranks of a node", comm[0])
        if across and what_if.within_node and shape.per_node > 1 and not (self.inside and self.network):
            reason = "the link inside a node cannot be told apart from the network"
            return Declined(
                workers, reason, "`mpibench comm` inside a node, and with one rank on each of two"
            )
        change = what_if.network if across else what_if.within_node
        if (
            change
            and change.bytes_per_second
            and workers > 1
            and not (self.network if across else self.inside)
        ):
            reason = "a rate can only replace one that was measured; a factor such as 2x would do"
            return Declined(workers, reason, comm[across])
        return None

    @property
    def _is_falling(self) -> bool:
        """A first exchange, or the first over a network, may cost more than it gains, but only once."""
        if len(self.curve.points) < 2:
            return False
        before, last = self.curve.points[-2:]
        explained = before.ranks == 1 or before.nodes == 1 < last.nodes
        return not explained and self.curve.speedup(last).value < self.curve.speedup(before).value

    def _nodes(self, workers: int) -> int | None:
        if self.curve.over == "threads":
            return self.curve.baseline.nodes
        return self.per_node and math.ceil(workers / self.per_node)

    def _noise(self, point: Point) -> float:
        """Of the next launch, and not only of the mean of the last ones."""
        repeated = [each.seconds_per_sample for each in self.curve.points if len(each.runs) > 1]
        variances = [statistics.variance(map(math.log, each)) for each in repeated]
        noise = max(0.005, math.sqrt(statistics.fmean(variances))) if variances else _LAUNCH_NOISE
        return noise * math.sqrt(1 + 1 / len(point.runs))

    @cached_property
    def _steps(self) -> StepModel | None:
        own = {id(point) for point in self.curve.points}
        curve = sorted((pair for pair in self.phases if id(pair[0]) in own), key=lambda pair: pair[0].ranks)
        if len(curve) < len(own):
            return None
        # On more ranks compute also holds their contention, so those count only where nothing else does.
        fewest = [pair for pair in self.phases if pair[0].ranks == curve[0][0].ranks]
        fewest = fewest if self.weak or len({point.batch_size for point, _ in fewest}) > 1 else []
        batches = {point.batch_size: (point, parts) for point, parts in [*fewest, *reversed(curve)]}
        return StepModel(curve, list(batches.values()), self.inside, self.network)

    @cached_property
    def _law(self) -> Law:
        curve = self.curve
        sizes = [curve.resources(point) for point in curve.points]
        costs = [size / curve.speedup(point).value for size, point in zip(sizes, curve.points, strict=True)]
        across = [size for size, point in zip(sizes, curve.points, strict=True) if point.nodes > 1]
        return Law(sizes, costs, not self.weak, self.per_node is not None, across[0] if across else None)


def series_of(runs: Sequence[Run], context: Context, question: Question, site: Site) -> list[Series]:
    """In steady state: start-up is added later, and is not scaled. A single point is weak scaling from it."""
    curves, links = labelled_curves(runs, "steady"), link_points(context.comms)
    phases = defaultdict(list)
    for point in {id(point): point for curve in curves for point in curve.points}.values():
        if (parts := parts_of(point)) and parts["compute"] > 0 and not math.isnan(parts["communication"]):
            phases[point.traits].append(
                (point, {part: 0 if math.isnan(s) else s for part, s in parts.items()})
            )
    return [
        Series(
            curve,
            phases[curve.baseline.traits] if curve.over == "ranks" else (),
            find_link(links, curve.baseline.first, across_nodes=False),
            find_link(links, curve.baseline.first, across_nodes=True),
            question.ranks_per_node,
            site.targets.get(curve.baseline.first.hardware_name, site.default),
        )
        for curve in curves
        if curve.scaling or "link" not in curve.baseline.first.settings  # more ranks would have another link
    ]
