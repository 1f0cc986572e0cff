"""What a study is given: the runs, their points and curves, and the user's choices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from mpibench.base.formatting import count, listed, period
from mpibench.config.question import Question
from mpibench.results.comm import CommRun
from mpibench.results.failure import Failure
from mpibench.results.nccl_logs import NcclLog
from mpibench.results.run import Clock, Run
from mpibench.results.stored_prediction import StoredPrediction
from mpibench.results.traces.trace import Trace
from mpibench.runs.curves import Curve, labelled_curves, with_labels
from mpibench.runs.points import Point, grouped, points_of

T = TypeVar("T")
CLOCK_NAMES = {"steady": "steady-state time", "process": "whole-process time", "reported": "time as reported"}


@dataclass(frozen=True)
class Context:
    """Points and curves are built once for each clock, and all studies share them."""

    clock: Clock = "steady"
    runs: Sequence[Run] = ()
    rehearsals: Sequence[Run] = ()
    failures: Sequence[Failure] = ()
    comms: Sequence[CommRun] = ()
    traces: Sequence[Trace] = ()
    nccl_logs: Sequence[NcclLog] = ()
    baseline: tuple[str, str] | None = None  # a key and its value
    cutoff: float = 0.6  # the lowest useful efficiency
    target: float | None = None  # a quality; by default one that most runs reach
    question: Question | None = None  # set under `mpibench advise`
    predictions: Sequence[StoredPrediction] = ()
    site: str | None = None  # the profile for advice that nobody asked for
    _points: dict[Clock, list[Point]] = field(default_factory=dict, init=False)
    _curves: dict[Clock, list[Curve]] = field(default_factory=dict, init=False)
    _shared: dict[object, Any] = field(default_factory=dict, init=False)

    def with_runs(self, runs: Sequence[Run]) -> "Context":
        """Keeps the rehearsals apart, as they lie on no measured curve."""
        real = [run for run in runs if not run.is_rehearsal]
        return replace(self, runs=real, rehearsals=[run for run in runs if run.is_rehearsal])

    @property
    def subject(self) -> str:
        """Returns the cluster and the date, for a page's title."""
        results = [*self.runs, *self.rehearsals, *self.comms]
        names = {each.scheduler.cluster for each in results if each.scheduler.cluster}
        if not names and len(hosts := {str(host) for each in results for host in each.ranks.host}) == 1:
            names = hosts - {""}
        return listed(*sorted(names)[:3], period(each.started for each in results))

    def points(self, clock: Clock) -> list[Point]:
        if clock not in self._points:
            self._points[clock] = points_of(self.runs, clock)
        return self._points[clock]

    def parallel_points(self, clock: Clock) -> list[Point]:
        """Returns the points without those of independent jobs, which are not one parallel training."""
        return [point for point in self.points(clock) if point.first.settings.jobs is None]

    def shared(self, compute: "Callable[[Context], T]") -> T:
        """Returns what that function makes of this context. It is called once, however many studies ask."""
        if compute not in self._shared:
            self._shared[compute] = compute(self)
        return self._shared[compute]

    @cached_property
    def main_curve(self) -> Curve | None:
        """Returns the curve that reaches furthest, which the first screen is about."""
        curves = [curve for curve in self.curves(self.clock) if curve.scaling]
        return max(curves, key=lambda c: (c.resources(c.points[-1]), len(c.points)), default=None)

    @cached_property
    def rehearsed_curves(self) -> list[Curve]:
        """Returns a curve of one point for each size and setting that was rehearsed."""
        whole = (run for run in self.rehearsals if run.status == "complete" and run.measured_steps)
        curves = [Curve(None, (point,)) for point in grouped(whole, "steady")]
        return [
            replace(curve, label=listed(curve.label, f"rehearsed as {count(curve.baseline.ranks, 'rank')}"))
            for curve in with_labels(curves)
        ]

    def curves(self, clock: Clock) -> list[Curve]:
        if clock not in self._curves:
            self._curves[clock] = labelled_curves(self.parallel_points(clock))
        return self._curves[clock]
