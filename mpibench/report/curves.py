"""Finds the strong- and weak-scaling curves among points."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from mpibench.report.points import Point, Traits
from mpibench.settings import ROUNDING

Scaling = Literal["strong", "weak"]


@dataclass(frozen=True)
class Curve:
    scaling: Scaling | None  # None: a point with nothing to compare it with
    points: tuple[Point, ...]  # by size; the first is the baseline
    layout: str = ""  # set where the same ranks were measured in different places
    over: Literal["ranks", "threads"] = "ranks"

    @property
    def traits(self) -> Traits:
        """What all its points have in common."""
        return self.baseline.without(self.over)

    @property
    def baseline(self) -> Point:
        return self.points[0]


def curves_of(points: Sequence[Point]) -> list[Curve]:
    """A point may lie on several curves: one rank is the baseline of both kinds of scaling."""
    alike = defaultdict(list)
    for point in points:
        alike[point.traits].append(point)
    curves = []
    for group in alike.values():
        group.sort(key=lambda point: (point.ranks, point.nodes, point.global_batch_size))
        kinds: dict[Scaling, list[list[Point]]] = {
            "strong": _same_global_batch(group),
            "weak": _same_batch(group),
        }
        curves += [
            Curve(scaling, tuple(members), layout)
            for scaling, families in kinds.items()
            for family in families
            for layout, members in _layouts(family)
            if len(members) > 1
        ]
    curves += _over_threads(points)
    placed = {id(point) for curve in curves for point in curve.points}
    return curves + [
        Curve(None, (point,), _chosen_gpus(point)) for point in points if id(point) not in placed
    ]


def _over_threads(points: Sequence[Point]) -> list[Curve]:
    alike = defaultdict(list)
    for point in sorted(points, key=lambda point: point.threads):
        alike[
            point.without("threads"), point.ranks, point.nodes, point.global_batch_size, point.layout
        ].append(point)
    return [Curve("strong", tuple(group), over="threads") for group in alike.values() if len(group) > 1]


def _same_batch(points: list[Point]) -> list[list[Point]]:
    sizes = sorted({point.batch_size for point in points} - {0})  # 0 is a command's: unknown
    return [[point for point in points if point.batch_size == size] for size in sizes]


def _same_global_batch(points: list[Point]) -> list[list[Point]]:
    """A family takes its global batch from its smallest point; 3 × 342 joins 1024."""
    measured = {(point.ranks, point.global_batch_size) for point in points}
    families: dict[int, list[Point]] = {}
    for point in points:
        own = point.global_batch_size
        near = [
            size
            for size, family in families.items()
            if abs(size - own) < min(point.ranks, ROUNDING * size)
            and (point.ranks, size) not in measured
            and (family[-1].ranks, family[-1].nodes) != (point.ranks, point.nodes)
        ]
        size = own if own in families or not near else min(near, key=lambda size: abs(size - own))
        families.setdefault(size, []).append(point)
    return [families[size] for size in sorted(families)]


def _layouts(family: list[Point]) -> Iterator[tuple[str, list[Point]]]:
    """Where a size was measured in several places, each way of growing gets its own curve."""
    links = {point.layout.link for point in family if point.nodes > 1}
    if len({point.ranks for point in family}) == len(family) and len(links) <= 1:
        yield "", family
        return
    for end in family:
        if not any(_grows_into(end, other) for other in family):
            per_node = f"{end.layout.ranks_per_node} per node" if end.nodes > 1 else "one node"
            label = ", ".join(filter(None, [_chosen_gpus(end), end.layout.link * (len(links) > 1), per_node]))
            yield label, [point for point in family if _grows_into(point, end)] + [end]


def _grows_into(small: Point, large: Point) -> bool:
    """By adding ranks to its node, and then more nodes like it."""
    if small.ranks >= large.ranks or small.layout.gpus != large.layout.gpus[: len(small.layout.gpus)]:
        return False
    return small.ranks <= large.layout.ranks_per_node if small.nodes == 1 else small.layout == large.layout


def _chosen_gpus(point: Point) -> str:
    gpus = point.layout.gpus
    return "" if gpus == tuple(range(len(gpus))) else f"GPUs {','.join(map(str, gpus))}"
