"""Chooses the measurements of `comm`, nccl-tests or OSU that are of a run's own links."""

import re
from collections.abc import Sequence

from mpibench.config.registry import exchange_kind
from mpibench.replay.link_model import LinkModel, Links, carrier_of
from mpibench.results.expectation import LEAST_BYTES
from mpibench.results.run import Run
from mpibench.runs.identity import variables_of_run
from mpibench.runs.link_points import LinkPoint, fabric_of


def models_of(points: Sequence[LinkPoint]) -> Links:
    """Returns a model of each collective at each size. Of points with the same ranks, the last one counts."""
    latest = {
        (operation, point.first.world_size, point.first.nodes): point
        for point in points
        for operation in _operations(point)
    }
    return [LinkModel.of(latest[key], key[0]) for key in sorted(latest)]


def find_links(points: Sequence[LinkPoint], run: Run, across_nodes: bool) -> Links:
    """Returns the links on the run's hardware, through its own library if that was measured."""
    usable = [
        point
        for point in points
        if _operations(point) and (point.first.nodes > 1) == across_nodes and _same_hardware(point, run)
    ]

    def likeness(point: LinkPoint) -> tuple[bool, ...]:
        first = point.first
        names = () if first.is_imported else ("hardware", "interface", "link")
        same = [first.settings.get(name) == run.settings.get(name) for name in names] or [True] * 3
        same.append(first.is_imported or variables_of_run(first) == variables_of_run(run))
        return *same, carrier_of(first, run.on_gpus) == carrier_of(run, run.on_gpus)

    def detail(point: LinkPoint) -> tuple[object, ...]:
        first = point.first
        tuned_alike = (first.settings.tuning == "tuned") == (run.settings.tuning == "tuned")
        return tuned_alike, not exchange_kind(first.sync).negotiates, _largest(point)

    if not usable:
        return []
    # Of several networks, the run's own counts. If that is not known, the slowest does.
    chosen = max(
        usable,
        key=lambda p: (len(fabric_of(p.first).items() & fabric_of(run).items()), likeness(p), _slowness(p)),
    )
    usable = [point for point in usable if fabric_of(point.first) == fabric_of(chosen.first)]
    return models_of([point for point in sorted(usable, key=detail) if likeness(point) == likeness(chosen)])


def other_hardware(points: Sequence[LinkPoint], run: Run) -> list[str]:
    """Returns the hardware of the measurements that say nothing of this run's links."""
    firsts = [point.first for point in points if not _same_hardware(point, run)]
    return sorted({first.processors or ("CPUs" if first.device == "cpu" else "GPUs") for first in firsts})


def _operations(point: LinkPoint) -> list[str]:
    """Returns the collectives whose measurements can be used."""
    if not point.first.has_layout:
        return []
    found = {name: None for run in point.runs for name in run.collectives}
    return [name for name in found if max(point.seconds(name)) >= LEAST_BYTES]


def _largest(point: LinkPoint) -> tuple[int, list[float]]:
    """Returns the largest size with its times, of the allreduce if there is one."""
    operations = _operations(point)
    return max(point.seconds("allreduce" if "allreduce" in operations else operations[0]).items())


def _slowness(point: LinkPoint) -> float:
    largest, seconds = _largest(point)
    return min(seconds) / largest


def _same_hardware(point: LinkPoint, run: Run) -> bool:
    """Older drivers leave the vendor out of a GPU's name, and OSU gives no name."""
    name = re.sub("^NVIDIA ", "", point.first.ranks.processor[0])
    return (point.first.device != "cpu") == run.on_gpus and name in run.processors
