"""Independent trainings side by side on one node: what each costs when there are n of them."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

from mpibench.report.content import CLOCK_NAMES, Column, Context, Row, Section, Table, whole_column
from mpibench.report.points import Point, differences, points_of
from mpibench.results.run import Clock, Run
from mpibench.wording import number

ORDER = 20
_PER_COUNT = {"jobs", "threads", "gpus"}  # these follow from the number of jobs
_COLUMNS = (
    whole_column("jobs", "jobs"),
    whole_column("threads", "threads each"),
    whole_column("repeats", "repeats"),
    Column("slowest_seconds", "slowest job (s)"),
    Column("amortised_seconds", "amortised (s)"),
    Column("peak_memory_bytes", "largest job (GB)", lambda size: number(size / 1e9)),
)


def study(runs: Sequence[Run], context: Context) -> Section | None:
    series = defaultdict(list)
    runs_by_length = defaultdict(list)  # times are compared, so the work must be the same
    for run in runs:
        if "jobs" in run.settings:
            runs_by_length[len(run.steps.warmup), run.measured_steps].append(run)
    for length, alike in runs_by_length.items():
        for point in points_of(alike, context.clock):
            traits = point.without(*_PER_COUNT)
            series[traits | {("batch", str(point.batch_size)), ("steps", str(length[0]))}].append(point)
    tables = []
    for traits, points in series.items():
        first = points[0].runs[0]
        clock: Clock = "process" if first.is_command else context.clock
        label = ", ".join([first.hardware_name, *differences(traits, list(series))])
        rows = [
            _row(point, clock) for point in sorted(points, key=lambda point: (point.ranks, point.threads))
        ]
        title = f"{first.model}: jobs per node, {label}; {CLOCK_NAMES[clock]}"
        tables.append(
            Table("jobs", title, _COLUMNS, rows, ["Amortised time is the slowest job's time / jobs."])
        )
    return Section("Jobs per node", tables=tables) if tables else None


def _row(point: Point, clock: Clock) -> Row:
    slowest = statistics.fmean(run.seconds(clock) for run in point.runs)
    return {
        "model": point.runs[0].model,
        "hardware": point.runs[0].hardware_name,
        "clock": clock,
        "jobs": point.ranks,
        "threads": point.threads,
        "repeats": len(point.runs),
        "slowest_seconds": slowest,
        "amortised_seconds": slowest / point.ranks,
        "peak_memory_bytes": max(int(run.ranks.peak_memory_bytes.max()) for run in point.runs),
    }
