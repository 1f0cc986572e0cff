"""How hard the GPUs worked, and the energy that it took."""

import statistics
from collections.abc import Sequence

import numpy as np

from mpibench.report.content import (
    Column,
    Context,
    Row,
    Section,
    Table,
    filled,
    percent_column,
    text_column,
    whole_column,
)
from mpibench.report.curves import labelled_curves
from mpibench.report.points import Point
from mpibench.results.run import Run
from mpibench.wording import number

ORDER = 40
_COLUMNS = (
    text_column("curve", "setting"),
    whole_column("ranks", "ranks"),
    percent_column("utilisation", "busy"),
    Column("clock_hertz", "clock (MHz)", lambda hertz: number(hertz / 1e6)),
    percent_column("throttled", "throttled"),
    Column("power_watts", "power a GPU (W)"),
    Column("joules_per_sample", "energy a sample (J)"),
    Column("peak_device_bytes", "peak memory (GB)", lambda size: number(size / 1e9)),
)


def study(runs: Sequence[Run], context: Context) -> Section | None:
    curves = labelled_curves([run for run in runs if run.on_gpus and run.measured_steps], "steady")
    rows = list({id(p): {"curve": curve.name, **_row(p)} for curve in curves for p in curve.points}.values())
    note = "Means over ranks and the measured window. Energy is that of the GPUs alone."
    table = Table("gpus", "The GPUs in steady state", filled(_COLUMNS, rows), rows, [note])
    return Section("GPUs", tables=[table]) if rows else None


def _row(point: Point) -> Row:
    names = ("utilisation", "clock_hertz", "throttled", "power_watts")
    return {
        "model": point.first.model,
        "ranks": point.ranks,
        **{n: float(np.mean([getattr(run.ranks, f"gpu_{n}") for run in point.runs])) for n in names},
        "joules_per_sample": statistics.fmean(run.joules() / run.samples_trained() for run in point.runs),
        "peak_device_bytes": float(np.max([run.ranks.peak_device_bytes for run in point.runs])),
    }
