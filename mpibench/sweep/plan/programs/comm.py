"""Points that measure links with `mpibench comm`."""

from typing import Any

from mpibench.config.comm import CommSettings
from mpibench.config.options import option_words
from mpibench.config.registry import GPU_DEVICES
from mpibench.errors import BadInput
from mpibench.schedulers.machine import Machine
from mpibench.schedulers.target import Target
from mpibench.sweep.experiment.keys import Values
from mpibench.sweep.plan.placement import device_of
from mpibench.sweep.plan.point import Point
from mpibench.sweep.plan.programs.program import Program


class NoLink(BadInput):
    """A point of `comm` has one rank, and so no link to measure."""


class Comm(Program):
    def settings(self, values: Values, target: Target, machine: Machine) -> tuple[Values, dict[str, Any]]:
        """It shares [run] and [sweep] with training points, and takes the settings that apply to it."""
        if "command" in values:
            raise BadInput("a point runs either comm or a command.")
        options = {key: value for key, value in values.items() if key in CommSettings.SETTINGS}
        gpus = None if device_of(options, target, machine) == "cpu" else machine.gpus
        if values["comm"] == "pairs" and not values.keys() & {"ranks", "ranks_per_node", "gpus"}:
            # Every GPU takes part, as each may have a card of its own. Of CPU nodes, one rank each is enough.
            cores = min(8, machine.usable_cores or 2) if values.get("nodes", 1) == 1 else 1
            values = {**values, "ranks_per_node": gpus or cores}
            options.setdefault("threads", 1)
            if options.get("device") in GPU_DEVICES:  # as points with a link are
                values, options = {"bind": "gpu", **values}, {"bind": "gpu", **options}
        if values["comm"] == "devices" and not values.keys() & {"ranks", "ranks_per_node", "gpus"}:
            values = {**values, "ranks_per_node": gpus or machine.sockets or 1}
        return values, options

    def completed(self, point: Point) -> Point:
        if point.ranks < 2 and point.values["comm"] != "devices":
            raise NoLink("comm needs two ranks or more. Give ranks or nodes.")
        return point

    def words(self, point: Point, output: str) -> list[str]:
        kind = {"pairs": ["--pairwise=auto"], "devices": ["--devices"]}.get(point.values["comm"], [])
        own = _own_options(point)
        if any(word.startswith("--expect=") for word in own):
            own.append("--expect-of-site")
        return ["mpibench", "comm", *kind, *own, *option_words(point.options), output]

    def identity(self, point: Point) -> dict[str, Any]:
        found = {"command": point.values["comm"], "files": ""}
        if options := _own_options(point):
            found["comm"] = options
        return found

    def name(self, point: Point) -> str:
        return "comm"


def _own_options(point: Point) -> list[str]:
    if point.values["comm"] == "devices":
        return []
    target = point.target
    expected = target.expected_node_bandwidth if point.nodes == 1 else target.expected_bandwidth
    options = {"max-bytes": point.values.get("max_bytes"), "expect": expected}
    return [f"--{name}={value}" for name, value in options.items() if value]
