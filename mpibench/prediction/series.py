"""A series is one curve, fitted by itself: its model, the error of that, and its back-test."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from mpibench.config.identity import Identity
from mpibench.config.question import NO_CHANGE, Question, WhatIf
from mpibench.config.shape import Shape
from mpibench.prediction import uncertainty
from mpibench.prediction.duration import drift
from mpibench.prediction.estimate import CLOSE, FURTHEST, Prediction
from mpibench.prediction.failed_sizes import Attempts, attempts_of
from mpibench.prediction.job_target import target_for
from mpibench.prediction.laws import LEAST_SIZES, Law
from mpibench.prediction.memory import Memory, memory_of
from mpibench.prediction.own_command import OwnCommand, is_own_program
from mpibench.prediction.step_model import Parts, StepModel
from mpibench.replay.link_model import Links
from mpibench.replay.measured_links import find_links, other_hardware
from mpibench.runs.context import Context
from mpibench.runs.curves import Curve
from mpibench.runs.link_points import link_points
from mpibench.runs.points import Point
from mpibench.runs.steps import parts_of
from mpibench.schedulers.site import Site
from mpibench.schedulers.target import Target

_USUAL_NODE = 8  # ranks, where a table does not say how many a node holds
_WORST_BACK_TEST = 1.5  # as a factor, either way


@dataclass(frozen=True)
class Series:
    curve: Curve
    # Of all points with the curve's configuration key; empty if it has no phases.
    phases: Sequence[tuple[Point, Parts]]
    inside: Links
    network: Links
    asked_per_node: int | None
    target: Target  # on which its jobs would run
    memory: Memory | None
    attempts: Attempts
    unused_links: Sequence[str] = ()  # the hardware of links that were given, but are not its own

    @property
    def largest(self) -> int:
        return self.curve.size(self.curve.points[-1])

    @property
    def weak(self) -> bool:
        return self.curve.scaling != "strong"

    @property
    def is_rehearsed(self) -> bool:
        return self.curve.baseline.first.is_rehearsal

    @property
    def has_baseline(self) -> bool:
        """A single point on several ranks does not show what it has already lost."""
        return len(self.curve.points) > 1 or self.curve.baseline.ranks == 1

    @property
    def on_gpus(self) -> bool:
        """A table that names no device is taken to be of the site's GPUs, if the site has any."""
        run = self.curve.baseline.first
        return run.on_gpus or bool(run.reported and run.settings.device is None and self.target.gpus_per_node)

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
        if self.asked_per_node:
            return self.asked_per_node
        if run.reported and not run.reported.nodes and last.ranks > (self.room or 0):
            return None
        measured = last.layout.ranks_per_node
        if self._site_devices and self.room and self.room < measured:
            return self.room
        if last.nodes > 1:
            return measured
        return max(measured, self.room or (_USUAL_NODE if run.reported else 1))

    @cached_property
    def room(self) -> int | None:
        """Returns the ranks that a node has GPUs or cores for, by the site or by the run's record."""
        per_rank = 1 if self.on_gpus else self.curve.points[-1].threads
        return (self._site_devices or self._recorded_devices) // per_rank or None

    @cached_property
    def node_devices(self) -> int:
        """Returns the GPUs of a node, or else its cores. If nothing says, it has as many as were used."""
        last = self.curve.points[-1]
        used = last.layout.ranks_per_node * (1 if self.on_gpus else last.threads)
        nodes_unknown = last.first.reported and not last.first.reported.nodes
        return self._site_devices or self._recorded_devices or (0 if nodes_unknown else used)

    @property
    def _site_devices(self) -> int | None:
        return self.target.gpus_per_node if self.on_gpus else self.target.cores_per_node

    @cached_property
    def _recorded_devices(self) -> int:
        run = self.curve.points[-1].first
        if self.on_gpus:
            return int(run.topology.of_node.get("gpus") or 0)
        return int(run.hardware.cores or 0)

    @property
    def node_cpus(self) -> int | None:
        return self.target.cores_per_node or self.curve.points[-1].first.hardware.logical_cpus

    @property
    def trusted(self) -> bool:
        """Returns whether a size that was not measured may be recommended."""
        return self._surprise < math.log(CLOSE if self.failed_back_test else _WORST_BACK_TEST)

    def global_batch_size(self, workers: int) -> int:
        baseline = self.curve.baseline
        if self.curve.over == "threads":
            return baseline.global_batch_size
        shape = self.shape(workers, baseline.global_batch_size)
        return (
            shape.with_batch_size(baseline.batch_size) if self.weak else shape.rounded_up()
        ).global_batch_size

    def shape(self, workers: int, batch: int) -> Shape:
        """Returns that of a size, whose ranks share their samples as those of the nearest point do."""
        return Shape(
            self.ranks_and_threads(workers)[0], 1, batch, self.nearest(workers).shape.ranks_per_sample
        )

    def ranks_and_threads(self, workers: int) -> tuple[int, int]:
        point = self.nearest(workers)
        return (workers, point.threads) if self.curve.over == "ranks" else (point.ranks, workers)

    def nearest(self, workers: int) -> Point:
        return min(self.curve.points, key=lambda point: abs(math.log(self.curve.size(point) / workers)))

    @cached_property
    def back_test(self) -> Prediction | None:
        """Returns the largest size, as the others predict it. None if too few would be left."""
        last = self.curve.points[-1]
        if len(self.curve.points) < 2:
            return None
        smaller = [pair for pair in self.phases if pair[0].ranks < last.ranks]
        rest = replace(self, curve=replace(self.curve, points=self.curve.points[:-1]), phases=smaller)
        if rest.step_model and not (
            rest.step_model.knows(last.shape) and rest.step_model.can_grow_to(last.shape)
        ):
            rest = replace(rest, phases=())
        if not rest.step_model and len(rest.curve.points) < 2:
            return None
        batch = self.global_batch_size(self.largest)
        return rest.extrapolate(self.largest, last.nodes, batch, NO_CHANGE, tested=False)

    @property
    def back_test_error(self) -> float | None:
        """Returns the relative error of the back-test's speed."""
        truth = statistics.fmean(self.curve.points[-1].seconds_per_sample)
        return truth / self.back_test.seconds_per_sample - 1 if self.back_test else None

    @property
    def back_test_held(self) -> bool | None:
        """Returns whether the measured speed is inside the back-test's interval."""
        if not self.back_test or self.back_test_error is None:
            return None
        slow, fast = self.back_test.spread
        return bool(slow <= 1 / (1 + self.back_test_error) <= fast)

    @property
    def failed_back_test(self) -> bool:
        return self.back_test_held is False and not self.back_test_was_blind

    @property
    def back_test_miss(self) -> str:
        """Returns the back-test's error in words."""
        error = self.back_test_error or 0
        return (
            f"the back-test predicted the speed on {self.largest} {self.curve.over} {abs(error):.0%} too "
            f"{'high' if error > 0 else 'low'}"
        )

    @property
    def _surprise(self) -> float:
        """Returns the back-test's error in the logarithm, if it says anything of the model."""
        return 0 if self.back_test_was_blind else abs(math.log1p(self.back_test_error or 0))

    @property
    def back_test_was_blind(self) -> bool:
        """It had to cross nodes with nothing measured across them, which a prediction would have declined."""
        nodes = [point.nodes for point in self.curve.points[-2:]]
        return len(nodes) == 2 and nodes[0] == 1 < nodes[1] and not (self.step_model and self.network)

    def extrapolate(
        self, workers: int, nodes: int | None, batch: int, what_if: WhatIf, tested: bool = True
    ) -> Prediction:
        curve, parts, skews = self.curve, None, {}
        if self.step_model:
            shape, skews = replace(self.shape(workers, batch), nodes=nodes or 1), {"cards": (0.0, 1.0)}
            parts = self.step_model.parts(shape, what_if)
            seconds, errors = sum(parts.values()) / batch, self.step_model.errors(shape, what_if)
        else:
            size = workers / curve.size(curve.baseline)
            seconds = statistics.fmean(curve.baseline.seconds_per_sample) * self.law.cost(workers) / size
            slower, faster = self.law.errors(workers)
            errors, skews = {"size": 1.0}, {"size": (slower, faster)}
        if tested and self._surprise:  # a series that surprised the model once may do so again
            last_step = math.log(self.largest / curve.size(curve.points[-2]))
            reach = min(9, math.log(workers / self.largest) / last_step)
            if self.failed_back_test:  # the interval must hold such a miss, in either direction
                errors["back-test"] = self._surprise * math.sqrt(max(1, reach)) / uncertainty.Z90
                skews["back-test"] = 1, 1
            elif reach > 0 and (self.step_model or curve.over == "threads"):
                # The calibrated laws over ranks have their own term for a rough curve.
                errors["back-test"] = uncertainty.OF_BACK_TEST * self._surprise * math.sqrt(reach)
        errors["launches"] = self.noise(self.nearest(workers))
        speculation = workers > FURTHEST * self._largest_real(nodes or 1)
        return Prediction(workers, nodes, batch, seconds, errors, False, speculation, parts, skews)

    def _largest_real(self, nodes: int) -> int:
        """Returns the largest size that really ran. Of a rehearsal, only the links did."""
        if not self.is_rehearsed:
            return self.largest
        links = self.network if nodes > 1 else self.inside
        return max((link.nodes * (self.per_node or 1) for link in links), default=1)

    def nodes_for(self, workers: int) -> int | None:
        if self.curve.over == "threads":
            return self.curve.baseline.nodes
        return self.per_node and math.ceil(workers / self.per_node)

    def noise(self, point: Point) -> float:
        """Returns the error of the next launch, and not only of the mean of the last ones."""
        repeated = [each.seconds_per_sample for each in self.curve.points if len(each.runs) > 1]
        variances = [statistics.variance(map(math.log, each)) for each in repeated]
        # Two or three launches may agree by chance, so what one launch suggests counts as one more.
        alone = max(uncertainty.LAUNCH / (1 + len(variances)), statistics.fmean(map(drift, point.runs)))
        noise = math.sqrt(statistics.fmean([*variances, alone**2]))
        return noise * math.sqrt(1 + 1 / len(point.runs))

    @cached_property
    def step_model(self) -> StepModel | None:
        own = {id(point) for point in self.curve.points}
        curve = sorted((pair for pair in self.phases if id(pair[0]) in own), key=lambda pair: pair[0].ranks)
        if len(curve) < len(own) or len({point.shape.ranks_per_sample for point, _ in curve}) > 1:
            return None
        # On more ranks compute also holds their contention, so those count only where nothing else does.
        fewest = [pair for pair in self.phases if pair[0].ranks == curve[0][0].ranks]
        fewest = fewest if self.weak or len({point.batch_size for point, _ in fewest}) > 1 else []
        batches = {point.batch_size: (point, parts) for point, parts in [*fewest, *reversed(curve)]}
        return StepModel(curve, list(batches.values()), self.inside, self.network)

    @cached_property
    def own_command(self) -> OwnCommand | None:
        return OwnCommand(self.curve.points) if is_own_program(self.curve.baseline.first) else None

    @cached_property
    def law(self) -> Law:
        curve = self.curve
        costs = [curve.resources(point) / curve.speedup(point).value for point in curve.points]
        across = next((point.ranks for point in curve.points if point.nodes > 1), None)
        kind = "threads" if curve.over == "threads" else curve.scaling or "weak"
        return Law(list(map(curve.size, curve.points)), costs, kind, self.per_node is not None, across)


def series_of(context: Context, question: Question, site: Site) -> list[Series]:
    """Returns a series for each curve in steady state. A single point counts as the start of weak scaling."""
    curves, links = context.curves("steady"), link_points(context.comms)
    phases: dict[Identity, list[tuple[Point, Parts]]] = defaultdict(list)
    for point in {id(point): point for curve in curves for point in curve.points}.values():
        phases[point.identity] += _with_parts(point)
    attempts = attempts_of(context)

    def series(
        curve: Curve, own_phases: Sequence[tuple[Point, Parts]], largest: Point, memory: Memory | None
    ) -> Series:
        run = curve.baseline.first
        return Series(
            curve,
            own_phases,
            find_links(links, run, across_nodes=False),
            find_links(links, run, across_nodes=True),
            question.ranks_per_node,
            target_for(largest.first, site, question),
            memory,
            attempts[curve.baseline.training],
            other_hardware(links, run),
        )

    rehearsed = [
        series(curve, _with_parts(curve.baseline), curve.baseline, Memory(curve.name, curve.points, []))
        for curve in context.rehearsed_curves
    ]
    measured = [
        series(
            curve,
            phases[curve.baseline.identity] if curve.over == "ranks" else (),
            curve.points[-1],
            memory_of(curve.baseline, context),
        )
        for curve in curves
        if curve.scaling or curve.baseline.first.settings.link is None  # more ranks would have another link
    ]
    return measured + rehearsed


def _with_parts(point: Point) -> list[tuple[Point, Parts]]:
    """Returns nothing if its step cannot be replayed."""
    parts = parts_of(point) if point.first.is_data_parallel or point.first.log else None
    if not (parts and parts["compute"] > 0) or math.isnan(parts["communication"]):
        return []
    return [(point, {part: 0 if math.isnan(seconds) else seconds for part, seconds in parts.items()})]
