"""Shares a node's cores among its ranks."""

import itertools
import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple


class Core(NamedTuple):
    socket: int
    numa_node: int
    first_cpu: int


@dataclass(frozen=True)
class CoreShare:
    cpus: frozenset[int]  # to bind to
    threads: int
    oversubscribed: bool

    def claim(self) -> None:
        """Threads and programs started from here on inherit it."""
        os.sched_setaffinity(0, self.cpus)
        os.environ["OMP_NUM_THREADS"] = str(self.threads)

    def warnings(self, host: str) -> dict[str, str]:
        warning = (
            f"the ranks on {host} have more threads than CPUs, so they compete; start fewer ranks, or "
            "ask for more cores (--cpus-per-task)"
        )
        return {"oversubscribed_cores": warning} if self.oversubscribed else {}


def read_cores(cpus: Iterable[int], sysfs: Path = Path("/sys")) -> dict[int, Core]:
    """The physical core of each logical CPU."""
    cores = {}
    for cpu in cpus:
        folder = sysfs / f"devices/system/cpu/cpu{cpu}"
        try:
            socket = int((folder / "topology/physical_package_id").read_text())
            siblings = parse_cpu_list((folder / "topology/thread_siblings_list").read_text())
        except FileNotFoundError:  # some sandboxes hide it
            socket, siblings = 0, frozenset([cpu])
        numa_node = next((int(link.name.removeprefix("node")) for link in folder.glob("node[0-9]*")), 0)
        cores[cpu] = Core(socket, numa_node, min(siblings))
    return cores


def share_cores(
    masks: Sequence[frozenset[int]], rank: int, cores: Mapping[int, Core], threads: int | None, bind: bool
) -> CoreShare:
    """`masks` holds the CPUs that each rank of the node may use."""
    mine = masks[rank]
    physical = sorted({cores[cpu] for cpu in mine})
    core_users = Counter(core for mask in masks for core in {cores[cpu] for cpu in mask})
    cpu_users = Counter(cpu for mask in masks for cpu in mask)
    threads = threads or max(1, math.floor(sum(Fraction(1, core_users[core]) for core in physical)))
    oversubscribed = threads > sum(Fraction(1, cpu_users[cpu]) for cpu in mine)

    # Ranks that the launcher left on one set of CPUs get equal runs of whole cores from it.
    peers = [other for other, mask in enumerate(masks) if mask == mine]
    each = len(physical) // len(peers)
    if bind and each and all(cpu_users[cpu] == len(peers) for cpu in mine):
        own = physical[peers.index(rank) * each :][:each]
        cpus = frozenset(cpu for cpu in mine if cores[cpu] in own)
        if threads <= len(cpus):
            return CoreShare(cpus, threads, oversubscribed)
    return CoreShare(mine, threads, oversubscribed)


def format_cpu_list(cpus: Iterable[int]) -> str:
    """Formats the CPUs as Linux does, such as 0-3,8."""
    runs = [
        [cpu for _, cpu in run]
        for _, run in itertools.groupby(enumerate(sorted(cpus)), lambda p: p[1] - p[0])
    ]
    return ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)


def parse_cpu_list(text: str) -> frozenset[int]:
    bounds = [part.split("-") for part in text.strip().split(",")]
    return frozenset(cpu for ends in bounds for cpu in range(int(ends[0]), int(ends[-1]) + 1))
