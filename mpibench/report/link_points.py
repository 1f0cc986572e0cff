"""Groups launches of `mpibench comm` that measured the same thing."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from mpibench.base.formatting import count, listed
from mpibench.report.config_key import Differences, variables_of_run
from mpibench.results.comm import CommRun


@dataclass(frozen=True)
class LinkPoint:
    """Sets of GPUs with one link count as repeats of it."""

    label: str
    runs: tuple[CommRun, ...]

    @property
    def first(self) -> CommRun:
        return self.runs[0]

    def seconds(self, collective: str) -> dict[int, list[float]]:
        """For each size, each launch's time."""
        times = defaultdict(list)
        for run in self.runs:
            if sizes := run.collectives.get(collective):
                for size_bytes, seconds in zip(sizes.bytes.tolist(), sizes.seconds.tolist(), strict=True):
                    times[size_bytes].append(seconds)
        return dict(sorted(times.items()))


def link_name(run: CommRun) -> str:
    link = run.settings.get("link") or run.topology.get("link")
    return str(link or run.settings.get("program") or "unknown link")


def layout_of(run: CommRun) -> str:
    ranks = f"{run.world_size} ranks" if run.world_size > 1 else "an unknown number of ranks"
    return f"{ranks} on {count(run.nodes, 'node')}" if run.has_layout else ranks


def link_points(comms: Sequence[CommRun]) -> list[LinkPoint]:
    alike = defaultdict(list)
    for run in comms:
        if run.collectives and "wrong_values" not in run.flags:
            config: dict[str, object] = {
                "library": run.sync,
                "device": run.device,
                "hardware": run.hardware_name,
            }
            config |= {name: run.exchange.get(name) for name in ("interface", "staged_through_host")}
            config |= {"tuning": run.settings.get("tuning"), "mpi": run.software.get("mpi")}
            config |= variables_of_run(run)
            # Files that do not say where they ran are no repeats of each other.
            config["file"] = run.path.name if run.path and not run.has_layout else None
            known = frozenset((name, str(value)) for name, value in config.items() if value)
            alike[run.nodes, run.world_size, link_name(run), known].append(run)
    apart = Differences(key[-1] for key in alike)
    ordered = sorted(alike.items(), key=lambda item: (item[0][:3], sorted(item[0][3])))
    return [
        LinkPoint(listed(link, layout_of(runs[0]), *apart.of(config)), tuple(runs))
        for (_, _, link, config), runs in ordered
    ]
