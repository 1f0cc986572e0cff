"""A series is one curve, fitted by itself: its model, the error of that, and its back-test."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from mpibench.advice.duration import drift
from mpibench.advice.exchange_model import Shape
from mpibench.advice.law import LEAST_SIZES, Law
from mpibench.advice.link_model import Links, find_links
from mpibench.advice.prediction import FURTHEST, Prediction
from mpibench.advice.step_model import Parts, StepModel, shape_of
from mpibench.config.question import NO_CHANGE, Question, WhatIf
from mpibench.report.context import Context
from mpibench.report.curves import Curve
from mpibench.report.link_points import link_points
from mpibench.report.memory import Memory
from mpibench.report.points import Point
from mpibench.report.step_parts import parts_of
from mpibench.schedulers.target import Target
from mpibench.sweep.site import Site

_USUAL_NODE = 8  # ranks, where a table does not say how many a node holds
_WORST_BACK_TEST = 1.5  # as a factor, either way
_LAUNCH_NOISE = 0.02  # where no repeats tell


@dataclass(frozen=True)
class Series:
    curve: Curve
    # Of all points with the curve's configuration key; empty if it has no phases.
    phases: Sequence[tuple[Point, Parts]]
    inside: Links
    network: Links
    asked_per_node: int | None
    target: Target  # from the site profile
    memory: Memory | None = None

    @property
    def largest(self) -> int:
        return self.curve.size(self.curve.points[-1])

    @property
    def weak(self) -> bool:
        return self.curve.scaling != "strong"

    @property
    def method(self) -> str:
        if self.step_model:
            return self.step_model.describe()
        sizes = ", ".join(str(self.curve.size(point)) for point in self.curve.points)
        if len(self.curve.points) < LEAST_SIZES:
            return f"none, because only {sizes} {self.curve.over} were measured"
        return f"{self.law.name}, from end-to-end times at {sizes} {self.curve.over}"

    @cached_property
    def per_node(self) -> int | None:
        """Ranks on a full node. None if the source says nothing of nodes."""
        last = self.curve.points[-1]
        run = last.first
        if self.asked_per_node or last.nodes > 1:
            return self.asked_per_node or last.layout.ranks_per_node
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

    @cached_property
    def back_test(self) -> Prediction | None:
        """The largest size, as the others predict it. None if too few would be left."""
        last = self.curve.points[-1]
        if len(self.curve.points) < 2:
            return None
        smaller = [pair for pair in self.phases if pair[0].ranks < last.ranks]
        rest = replace(self, curve=replace(self.curve, points=self.curve.points[:-1]), phases=smaller)
        if rest.step_model and not rest.step_model.knows(shape_of(last)):
            rest = replace(rest, phases=())
        if not rest.step_model and len(rest.curve.points) < 2:
            return None
        return rest.extrapolate(self.largest, last.nodes, NO_CHANGE, tested=False)

    @property
    def back_test_error(self) -> float | None:
        """Of its speed."""
        truth = statistics.fmean(self.curve.points[-1].seconds_per_sample)
        return truth / self.back_test.seconds_per_sample - 1 if self.back_test else None

    @property
    def back_test_was_blind(self) -> bool:
        """It had to cross nodes with nothing measured across them, which a prediction would have declined."""
        nodes = [point.nodes for point in self.curve.points[-2:]]
        return len(nodes) == 2 and nodes[0] == 1 < nodes[1] and not (self.step_model and self.network)

    def extrapolate(
        self, workers: int, nodes: int | None, what_if: WhatIf, tested: bool = True
    ) -> Prediction:
        curve, parts, skews = self.curve, None, {}
        if self.step_model:
            batch = self.global_batch_size(workers)
            shape = Shape(workers, nodes or 1, batch / workers)
            parts = self.step_model.parts(shape, what_if)
            seconds, errors = sum(parts.values()) / batch, self.step_model.errors(shape, what_if)
        else:
            size = workers / curve.size(curve.baseline)
            seconds = statistics.fmean(curve.baseline.seconds_per_sample) * self.law.cost(workers) / size
            slower, faster = self.law.errors(workers)
            errors, skews = {"size": 1.0}, {"size": (slower, faster)}
        surprise = 0 if self.back_test_was_blind or not tested else self.back_test_error
        # The calibrated laws over ranks have their own term for a rough curve.
        if surprise and workers > self.largest and (self.step_model or curve.over == "threads"):
            # A series that surprised the model once may do so again.
            reach = math.log(workers / self.largest) / math.log(self.largest / curve.size(curve.points[-2]))
            errors["back-test"] = 0.5 * abs(math.log1p(surprise)) * math.sqrt(min(reach, 9))
        errors["launches"] = self.noise(self.nearest(workers))
        speculation = workers > FURTHEST * self.largest
        return Prediction(workers, nodes, seconds, errors, False, speculation, parts, skews)

    def nodes_for(self, workers: int) -> int | None:
        if self.curve.over == "threads":
            return self.curve.baseline.nodes
        return self.per_node and math.ceil(workers / self.per_node)

    def noise(self, point: Point) -> float:
        """Of the next launch, and not only of the mean of the last ones."""
        repeated = [each.seconds_per_sample for each in self.curve.points if len(each.runs) > 1]
        variances = [statistics.variance(map(math.log, each)) for each in repeated]
        # Two or three launches may agree by chance, so what one launch suggests counts as one more.
        alone = max(_LAUNCH_NOISE / (1 + len(variances)), statistics.fmean(map(drift, point.runs)))
        noise = math.sqrt(statistics.fmean([*variances, alone**2]))
        return noise * math.sqrt(1 + 1 / len(point.runs))

    @cached_property
    def step_model(self) -> StepModel | None:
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
    def law(self) -> Law:
        curve = self.curve
        costs = [curve.resources(point) / curve.speedup(point).value for point in curve.points]
        across = next((point.ranks for point in curve.points if point.nodes > 1), None)
        kind = "threads" if curve.over == "threads" else curve.scaling or "weak"
        return Law(list(map(curve.size, curve.points)), costs, kind, self.per_node is not None, across)


def series_of(context: Context, question: Question, site: Site) -> list[Series]:
    """In steady state: start-up is added later, and is not scaled. A single point is weak scaling from it."""
    curves, links = context.curves("steady"), link_points(context.comms)
    phases = defaultdict(list)
    for point in {id(point): point for curve in curves for point in curve.points}.values():
        if (parts := parts_of(point)) and parts["compute"] > 0 and not math.isnan(parts["communication"]):
            phases[point.config].append(
                (point, {part: 0 if math.isnan(s) else s for part, s in parts.items()})
            )
    return [
        Series(
            curve,
            phases[curve.baseline.config] if curve.over == "ranks" else (),
            find_links(links, curve.baseline.first, across_nodes=False),
            find_links(links, curve.baseline.first, across_nodes=True),
            question.ranks_per_node,
            site.targets.get(curve.baseline.first.hardware_name, site.default),
            context.memory_of(curve.baseline),
        )
        for curve in curves
        if curve.scaling or "link" not in curve.baseline.first.settings  # more ranks would have another link
    ]
