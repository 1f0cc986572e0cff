"""Predicts a step from its parts: step = data + compute + stragglers + exposed communication + update.

The exposed communication comes from a replay of the step at the new size.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from mpibench.base.formatting import number
from mpibench.config.buckets import LARGE_BYTES
from mpibench.config.question import NO_CHANGE, WhatIf
from mpibench.config.registry import exchange_kind
from mpibench.config.shape import Shape
from mpibench.hardware.cores import parse_cpu_list
from mpibench.prediction import uncertainty
from mpibench.prediction.collectives import link_error
from mpibench.prediction.stragglers import Stragglers
from mpibench.replay.algorithms import Spread
from mpibench.replay.gradients import are_measured, gradient_bytes
from mpibench.replay.link_model import LinkModel, Links, algorithm_of, carrier_of
from mpibench.replay.projection import Projection, StepSource
from mpibench.results.comm import bus_factor
from mpibench.runs.points import Point

Parts = Mapping[str, float]


@dataclass(frozen=True)
class StepModel:
    curve: Sequence[tuple[Point, Parts]]  # the series' own points, by size
    batches: Sequence[tuple[Point, Parts]]  # one point for each batch size, which give compute against it
    inside: Links
    network: Links
    _known: dict[tuple[Shape, WhatIf], tuple[Parts, float]] = field(default_factory=dict, init=False)
    _projections: dict[object, Projection] = field(default_factory=dict, init=False)

    def describe(self) -> str:
        sizes, point = sorted(point.batch_size for point, _ in self.batches), self.curve[-1][0]
        run, ranks = point.first, ", ".join(str(point.ranks) for point, _ in self.curve)
        ready = "measured" if are_measured(run) else "estimated"
        words = [
            f"a rehearsal of {ranks} ranks" if run.is_rehearsal else f"phases on {ranks} ranks",
            f"compute time at batch size {', '.join(map(str, sizes))}",
            "its step log"
            if self._sources[id(point)].logged
            else f"{number(gradient_bytes(run) / 1e6)} MB of gradients, with {ready} ready times",
            *self.describe_links(),
            not (self.inside or self.network or run.is_rehearsal)
            and "no `mpibench comm` result, so the link is inferred from the training",
        ]
        return f"a replay of the step, built from {'; '.join(str(word) for word in words if word)}"

    def describe_links(self) -> list[str]:
        places = {"inside a node": self.inside, "between nodes": self.network}
        return [f"{_shown(links).describe()} {where}" for where, links in places.items() if links]

    def can_grow_to(self, shape: Shape) -> bool:
        """Returns whether the measured steps show what so many replicas would exchange."""
        point = self._anchor(shape)[0]
        return shape.data_ranks == point.shape.data_ranks or self._sources[id(point)].can_grow

    def knows(self, shape: Shape) -> bool:
        """Returns whether the link that this shape's exchange crosses was measured at all."""
        anchor = self._anchor(shape)[0]
        # On one rank, FSDP skips the copies into and out of its collectives, which a link does not show.
        modelled = not exchange_kind(anchor.first.sync).shards or anchor.ranks > 1
        return shape.ranks == 1 or _crosses_alike(anchor, shape) or bool(modelled and self._links(shape))

    def knows_inside(self, shape: Shape) -> bool:
        """Returns whether, on several nodes, anything was measured with more than one rank on each."""
        together = any(p.layout.ranks_per_node > 1 and not p.first.is_rehearsal for p, _ in self.curve)
        whole = any(link.has_whole_nodes for link in self.network)
        if self.curve[0][0].first.is_rehearsal and shape.nodes > 1:  # a group inside a node needs that link
            uses = self._projection(shape, NO_CHANGE).uses
            whole &= not any(use.spread.ranks > 1 and use.spread.nodes == 1 for use in uses)
        return shape.ranks_per_node == 1 or bool(together or self.inside or whole)

    def parts(self, shape: Shape, what_if: WhatIf) -> Parts:
        return self._predict(shape, what_if)[0]

    def errors(self, shape: Shape, what_if: WhatIf) -> dict[str, float]:
        """Standard deviations of the logarithm of the step, by their cause."""
        point, measured = self._anchor(shape)
        (parts, on_the_link), anchor, run = self._predict(shape, what_if), point.shape, point.first
        step = sum(parts.values())
        local = (parts["data"] + parts["compute"]) / step
        sizes = [each.batch_size for each, _ in self.batches]
        beyond = max(0, math.log2(shape.batch_size / max(sizes)), math.log2(min(sizes) / shape.batch_size))
        doublings = abs(math.log2(shape.ranks / anchor.ranks))
        added = abs(parts["communication"] - measured["communication"])
        of_crowding = uncertainty.CROWDING_ON_GPUS if run.on_gpus else uncertainty.CROWDING_ON_CPUS
        crowding = of_crowding * math.log2(
            shape.ranks_per_node / (1 if run.is_rehearsal else anchor.ranks_per_node)
        )
        is_new = doublings or what_if or run.is_rehearsal
        return {
            "size": uncertainty.PER_DOUBLING * doublings**uncertainty.DOUBLINGS_POWER,
            "rehearsal": uncertainty.REHEARSAL * run.is_rehearsal,
            "link": self._message_error(shape) * (on_the_link if is_new else added) / step,
            "cards": math.log(self._unmeasured_cards(shape)) / uncertainty.Z90 * on_the_link / step,
            "stragglers": uncertainty.OF_STRAGGLERS
            * abs(parts["stragglers"] - measured["stragglers"])
            / step,
            "crowding": local * max(0, crowding),
            "batch size": uncertainty.BATCH_SIZE * local * beyond,
            "device": uncertainty.OF_DEVICE_SPEED * local * abs(math.log(what_if.device_speed)),
        }

    def _predict(self, shape: Shape, what_if: WhatIf) -> tuple[Parts, float]:
        """The nearest measured point is given exactly, and the model says only what changes from there.

        Also returns how many seconds of the step are proportional to the messages' time.
        """
        if (shape, what_if) in self._known:
            return self._known[shape, what_if]
        point, measured = self._anchor(shape)
        parts = self._local(shape, what_if) | {
            part: measured[part] for part in ("stragglers", "communication")
        }
        on_the_link = 0.0
        if shape.ranks > 1:
            slowest, real_ranks = self._slowest(point, shape), 1 if point.first.is_rehearsal else point.ranks
            parts["stragglers"] += (parts["data"] + parts["compute"]) * (slowest.mean() - 1)
            if real_ranks > 1:
                there = self._slowest(point, point.shape)
                parts["stragglers"] -= (measured["data"] + measured["compute"]) * (there.mean() - 1)
            if point.first.sync != "none":
                projection, (stretch, overhead) = self._projection(shape, what_if), self._calibration(shape)
                exposed, longer = projection.exposed(slowest, stretch * np.array([1, 1.1]))
                parts["communication"], on_the_link = exposed + overhead, 10 * (longer - exposed)
                if not _crosses_alike(point, shape):
                    parts["compute"] += _taken_from_compute(point, projection, exposed)
            parts = {part: float(seconds) for part, seconds in parts.items()}
            parts |= {part: max(0.0, parts[part]) for part in ("stragglers", "communication")}
        return self._known.setdefault((shape, what_if), (parts, float(on_the_link)))

    def _slowest(self, point: Point, shape: Shape) -> np.ndarray:
        """Returns the time of the slowest rank of a stage, against their mean, in equally likely steps."""
        return Stragglers.of(point.runs).slowest(max(1, shape.ranks // len(point.first.stages)))

    def _local(self, shape: Shape, what_if: WhatIf) -> dict[str, float]:
        point, measured = self._anchor(shape)
        anchor, local = point.shape, {}
        for part in ("data", "compute", "update", "other"):
            alone, alone_there = (self._alone(part, each.batch_size) for each in (shape, anchor))
            crowding = measured[part] / alone_there if alone_there > 0 else 1
            if (
                crowding > 1 and anchor.ranks_per_node > 1 and not point.first.is_rehearsal
            ):  # neighbours share memory, caches and power
                crowding = 1 + (crowding - 1) * math.log(shape.ranks_per_node) / math.log(
                    anchor.ranks_per_node
                )
            local[part] = alone * (crowding if shape.ranks > 1 else 1)
        local["compute"] /= what_if.device_speed
        if exchange_kind(point.first.sync).shards:  # each rank updates its own shard
            hybrid = point.first.settings.sharding == "hybrid"
            local["update"] *= (
                anchor.ranks_per_node / shape.ranks_per_node if hybrid else anchor.ranks / shape.ranks
            )
        return local

    def _calibration(self, shape: Shape) -> tuple[float, float]:
        """Returns a factor on the messages' time and an overhead, with which the nearest point comes out
        right.

        Each takes the share of the difference that it is more likely to have caused.
        """
        point, measured = self._anchor(shape)
        if point.first.is_rehearsal:  # its waits are only the libraries' own work
            return 1, measured["communication"]
        if point.ranks == 1:
            return 1, 0
        projection, slowest = (
            self._projection(point.shape, NO_CHANGE, shape),
            self._slowest(point, point.shape),
        )
        logarithm = 0.0
        if _crosses_alike(point, shape):
            factor_error = self._message_error(point.shape) if self._links(shape) or _own_link(point) else 100
            overhead_error = uncertainty.OVERHEAD * sum(measured.values())
            # A training cannot send faster than its own library did with nothing else to do.
            least = 0 if self._measured_alike(shape) else -8
            for reach in (8, 0.5, 0.03):
                tried = np.maximum(least, logarithm + np.linspace(-reach, reach, 33))
                missed = measured["communication"] - projection.exposed(slowest[3::6], np.exp(tried))
                logarithm = tried[np.argmin((tried / factor_error) ** 2 + (missed / overhead_error) ** 2)]
        (exposed,) = projection.exposed(slowest, np.exp([logarithm]))
        return math.exp(logarithm), measured["communication"] - exposed

    def _projection(self, shape: Shape, what_if: WhatIf, target: Shape | None = None) -> Projection:
        """`target` is the shape that is being predicted, if this is only its anchor."""
        point, measured = self._anchor(target or shape)
        inside, network = self.inside, self.network
        if _crosses_alike(point, target or shape) and not self._links(shape):
            inferred = [
                _own_link(point) or _link_of(point, 0, measured["communication"] + measured["compute"] / 2)
            ]
            inside, network = (inside, inferred) if shape.nodes > 1 else (inferred, network)
        key = id(point), shape, what_if, inside is self.inside and network is self.network, target is None
        if key not in self._projections:
            local = measured if target else self._local(shape, what_if)
            self._projections[key] = self._sources[id(point)].projected(
                shape, local, inside, network, what_if
            )
        return self._projections[key]

    @cached_property
    def _sources(self) -> dict[int, StepSource]:
        return {id(point): StepSource(point.first, parts) for point, parts in self.curve}

    def _message_error(self, shape: Shape) -> float:
        """Each collective's error counts by its share of their time."""
        point = self._anchor(shape)[0]
        if not self._links(shape):
            doublings = abs(math.log2(shape.ranks / point.ranks))
            growing = uncertainty.NCCL.per_doubling if point.first.on_gpus else uncertainty.LINK_ON_CPUS
            inferred = 2 * uncertainty.SAME_LIBRARY if _own_link(point) else uncertainty.INFERRED_LINK
            return math.hypot(inferred, growing * doublings)
        projection = self._projection(shape, NO_CHANGE)
        weighted = sum(
            u.seconds * link_error(projection.network, u.operation, u.spread) for u in projection.uses
        )
        own = max(uncertainty.SAME_LIBRARY, weighted / (sum(use.seconds for use in projection.uses) or 1))
        return own if self._measured_alike(shape) else math.hypot(own, uncertainty.OTHER_LIBRARY)

    def _unmeasured_cards(self, shape: Shape) -> float:
        if _crosses_alike(self._anchor(shape)[0], shape) or not self._links(shape):
            return 1
        network = self._projection(shape, NO_CHANGE).network
        return network.unmeasured_cards("allreduce", Spread(shape.ranks, shape.nodes))

    def _measured_alike(self, shape: Shape) -> bool:
        run, links = self._anchor(shape)[0].first, self._links(shape)
        return bool(links) and links[0].carrier == carrier_of(run, run.on_gpus)

    def _links(self, shape: Shape) -> Links:
        return self.network if shape.nodes > 1 else self.inside

    def _anchor(self, shape: Shape) -> tuple[Point, Parts]:
        """Returns the nearest measured point, of those whose exchange is most like this one's."""

        def distance(pair: tuple[Point, Parts]) -> tuple[bool, bool, float]:
            point = pair[0]
            unlike = (point.nodes > 1) != (shape.nodes > 1), (point.ranks > 1) != (shape.ranks > 1)
            return *unlike, abs(math.log(point.ranks / shape.ranks))

        return min(self.curve, key=distance)

    def _alone(self, part: str, batch_size: float) -> float:
        """Straight between measured batch sizes, and on along the nearest stretch."""
        if part in ("update", "other"):
            return self.curve[0][1][part]
        sizes, seconds = zip(*sorted((p.batch_size, parts[part]) for p, parts in self.batches), strict=True)
        if sizes[0] <= batch_size <= sizes[-1]:
            return float(np.interp(batch_size, sizes, seconds))
        end, inner = (0, 1) if batch_size < sizes[0] else (-1, -2)
        slope = seconds[end] / sizes[end]
        if len(sizes) > 1:
            slope = min(slope, max(0, (seconds[end] - seconds[inner]) / (sizes[end] - sizes[inner])))
        return float(seconds[end] + slope * (batch_size - sizes[end]))


def _crosses_alike(point: Point, shape: Shape) -> bool:
    """Returns whether the point's exchange really crossed the kind of link that this shape's would."""
    return point.ranks > 1 and (point.nodes > 1) == (shape.nodes > 1) and not point.first.is_rehearsal


def _shown(links: Links) -> LinkModel:
    return max(links, key=lambda link: (link.operation == "allreduce", link.ranks))


def _taken_from_compute(point: Point, projection: Projection, exposed: float) -> float:
    """An exchange that overlaps with compute needs a CPU meanwhile, for as long as `comm` has measured."""
    run, cpus = point.first, point.first.ranks.cpus[0]
    mostly_waits = run.ranks.cpu_seconds[0] < 0.5 * run.measured_steps * run.phase_seconds()["compute"]
    has_spare_cpu = not cpus or len(parse_cpu_list(cpus)) > run.threads
    if run.on_gpus or has_spare_cpu or mostly_waits or "paced" in run.flags:
        return 0
    cpu_seconds = seconds = 0.0
    for use in projection.uses:
        if use.spread.ranks > 1 and (link := projection.network.link_for("allreduce", use.spread)):
            cpu_seconds += (
                use.size_bytes * bus_factor(use.operation, use.spread.ranks) * link.cpu_seconds_per_byte
            )
            seconds += use.seconds
    return cpu_seconds * max(0, 1 - exposed / (seconds or 1)) / run.threads


def _own_link(point: Point) -> LinkModel | None:
    """Returns the link as the training measured it, to choose its buckets."""
    latency, speed = point.first.exchange.latency_seconds or 0, point.first.exchange.bytes_per_second or 0
    if not (latency > 0 and speed > 0):
        return None
    link = _link_of(point, latency, 1)
    return replace(link, sizes=np.array([4, LARGE_BYTES]), seconds=np.array([latency, LARGE_BYTES / speed]))


def _link_of(point: Point, latency_seconds: float, seconds: float) -> LinkModel:
    """Returns a link on which all gradients take so long."""
    run = point.first
    carrier, sizes = carrier_of(run, run.on_gpus), np.array([4, max(LARGE_BYTES, gradient_bytes(run))])
    algorithm = algorithm_of(carrier, bool(run.tuning.knobs.get("ring")))
    times = np.array([latency_seconds, seconds])
    return LinkModel("allreduce", point.ranks, point.nodes, carrier, carrier, algorithm, sizes, times)
