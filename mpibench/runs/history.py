"""Turns launches into series over time: one for each check, and one for each node in it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mpibench.base.formatting import count, listed
from mpibench.base.grouping import group_by
from mpibench.base.units import size
from mpibench.config.identity import Differences, Identity
from mpibench.results.comm import CommRun, bandwidths
from mpibench.results.device_speeds import SPEEDS, speeds_of
from mpibench.results.rounds import point_of
from mpibench.results.run import Run
from mpibench.runs.changes import Change, changes_in

Speed = tuple[str, str, float, dict[str, float]]  # the check, its unit, its speed, and that of each node

_FEWEST_HOSTS = 3  # with fewer, a node cannot be told from the cluster
# Among hundreds of nodes, some always have a few weak nights. A smaller gain or brief loss is not reported.
_NOTABLE, _BRIEF = 0.1, 5
_OF_THE_WORK = (
    "size",
    "dataset",
    "arguments",
    "precision",
    "accumulate",
    "tuning",
    "link",
    "jobs",
    "hardware",
)


class Observation(NamedTuple):
    """What one launch says of one check."""

    name: str
    identity: Identity  # tells checks with one name apart. It has no software, whose changes are to be found
    unit: str
    started: str
    path: Path | None
    speed: float
    hosts: Mapping[str, float]  # each node's own speed, in any unit

    @property
    def time(self) -> datetime:
        found = datetime.fromisoformat(self.started)
        return found if found.tzinfo else found.replace(tzinfo=UTC)


class Found(NamedTuple):
    host: str | None
    change: Change


@dataclass(frozen=True)
class Check:
    """The repeats of one sweep are one night. Any other launch is a night of its own."""

    name: str
    nights: Sequence[Sequence[Observation]]

    @cached_property
    def speeds(self) -> np.ndarray:
        return np.array([np.median([each.speed for each in night]) for night in self.nights])

    @cached_property
    def hosts(self) -> list[str]:
        names = {host for night in self.nights for each in night for host in each.hosts}
        return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(9), name))

    @cached_property
    def relative(self) -> np.ndarray:
        """Returns [hosts, nights]: each node against the median node of that night, or NaN."""
        found, row = (
            np.full((len(self.hosts), len(self.nights)), np.nan),
            {h: n for n, h in enumerate(self.hosts)},
        )
        for number, night in enumerate(self.nights):
            names = list(night[0].hosts)
            if len(names) >= _FEWEST_HOSTS:
                alike = [
                    [each.hosts[name] for name in names] for each in night if each.hosts.keys() == set(names)
                ]
                own = np.median(alike, axis=0)
                found[[row[name] for name in names], number] = own / (np.median(own) or np.nan)
        return found

    def changes(self, checks: int = 1) -> list[Found]:
        """Returns those of the whole, and those of single nodes against the others."""
        found = [Found(None, each) for each in changes_in(self.speeds.tolist(), checks)]
        for host, speeds in zip(self.hosts, self.relative, strict=True):
            (nights,) = np.nonzero(np.isfinite(speeds))
            for each in changes_in(speeds[nights].tolist(), checks * len(self.hosts)):
                is_brief = (each.recovered or len(speeds) + _BRIEF) - each.since < _BRIEF
                if abs(each.change) < _NOTABLE and (is_brief or each.change > 0):
                    continue
                recovered = None if each.recovered is None else int(nights[each.recovered])
                found.append(Found(host, each._replace(since=int(nights[each.since]), recovered=recovered)))
        return found


def checks_of(observations: Sequence[Observation]) -> list[Check]:
    in_order, found = sorted(observations, key=lambda each: each.time), []
    for name, namesakes in sorted(group_by(in_order, lambda each: each.name).items()):
        kinds = group_by(namesakes, lambda each: each.identity)
        apart = Differences(kinds)
        for identity, own in kinds.items():
            found.append(Check(listed(name, *apart.of(identity)), list(group_by(own, _night_of).values())))
    return found


def observations_of(result: Run | CommRun) -> list[Observation]:
    """A result without a time of its start has none."""
    try:
        datetime.fromisoformat(result.started)
    except ValueError:
        return []
    where = {
        "cluster": result.scheduler.cluster,
        "sync": result.sync,
        "processor": str(result.ranks.processor[0]),
    }
    if isinstance(result, CommRun):
        identity, speeds = Identity(where, {"device": result.device}), list(_of_links(result))
    else:
        settings = {name: result.settings.get(name) for name in _OF_THE_WORK}
        own = {
            "framework": result.framework,
            "batch size": result.global_batch_size,
            "threads": result.threads,
        }
        identity, speeds = Identity(where, own, settings), list(_of_training(result))
    return [
        Observation(name, identity, unit, result.started, result.path, speed, hosts)
        for name, unit, speed, hosts in speeds
    ]


def _of_links(run: CommRun) -> Iterator[Speed]:
    if pairs := run.pairs:
        speeds = np.where(pairs.outcome == "ok", pairs.bytes / pairs.seconds, 0)
        ends, both = np.concatenate([pairs.first, pairs.second]), np.tile(speeds, 2)
        ranks, starts, counts = np.unique(np.sort(ends), return_index=True, return_counts=True)
        # A slow node spoils one pair of each other node, so the upper median of a rank's pairs is its own.
        own = both[np.lexsort((both, ends))][starts + counts // 2]
        hosts = _slowest_of_each(run.ranks.host[ranks], own)
        where = "between nodes" if run.settings.pairwise == "nodes" else "inside nodes"
        yield f"pairs {where}, {size(pairs.bytes[0])}", "B/s", float(np.median(list(hosts.values()))), hosts
    if "wrong_values" not in run.flags:
        for name, table in run.collectives.items():
            busbw = bandwidths(name, max(2, run.world_size), table.bytes[-1], table.seconds[-1])["busbw"]
            yield f"{name} of {size(table.bytes[-1])} on {_size(run)}", "B/s", float(busbw), {}
    if (devices := speeds_of(run)) is not None:
        for kind, unit, column in zip(SPEEDS.values(), ("FLOP/s", "B/s"), devices.T, strict=True):
            hosts = _slowest_of_each(run.ranks.host, column)
            name = f"{kind} speed" + (" of one node" if run.nodes == 1 else "")
            yield name, unit, float(np.median(list(hosts.values()))), hosts


def _of_training(run: Run) -> Iterator[Speed]:
    if run.valid and not run.reported:
        hosts = {}
        if (
            run.measured_steps
            and len(run.stages) == 1
            and ((compute := run.rank_phase_seconds["compute"]) > 0).all()
        ):
            hosts = _slowest_of_each(run.ranks.host, 1 / compute)
        unit = "samples/s" if run.counts_samples else "runs/s"
        yield f"{run.model} on {_size(run)}", unit, run.samples_per_second(), hosts


def _size(result: Run | CommRun) -> str:
    return count(result.world_size, "rank") + (f" of {result.nodes} nodes" if result.nodes > 1 else "")


def _slowest_of_each(hosts: np.ndarray, speeds: np.ndarray) -> dict[str, float]:
    found: dict[str, float] = {}
    for host, speed in zip(hosts.tolist(), speeds.tolist(), strict=True):
        found[host] = min(speed, found.get(host, speed))
    return found


def _night_of(observation: Observation) -> object:
    path = observation.path
    if path and (point := point_of(path.name)):
        return path.parent, point
    return id(observation)
