"""Strong and weak scaling over ranks and threads: speedup and efficiency against the smallest run."""

import statistics
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from mpibench.report.content import CLOCK_NAMES, Column, Context, Figure, Row, Section, Table, whole_column
from mpibench.report.curves import Curve, curves_of
from mpibench.report.points import Point, differences, points_of
from mpibench.report.statistics import Estimate, rate, ratio_of_means
from mpibench.results.run import Clock, Run
from mpibench.wording import count, number

ORDER = 10
_LINES_PER_FIGURE = 6
_EFFICIENCY = Column("efficiency", "efficiency", "{:.0%}".format)


@dataclass(frozen=True)
class _Line:
    curve: Curve
    model: str
    label: str  # what tells it from the model's other curves
    rows: list[Row]


def study(runs: Sequence[Run], context: Context) -> Section:
    by_model = defaultdict(list)
    for curve in curves_of(points_of([run for run in runs if "jobs" not in run.settings], context.clock)):
        by_model[curve.baseline.runs[0].model].append(curve)
    lines = []
    for model, curves in sorted(by_model.items()):
        for curve in curves:
            others = list({other.traits for other in curves if other.over == curve.over})
            label = ", ".join(filter(None, [*_held_fixed(curve), *differences(curve.traits, others)]))
            clock: Clock = "process" if curve.baseline.runs[0].is_command else context.clock
            rows = [_row(point, curve, f"{model}, {label}", clock) for point in curve.points]
            lines.append(_Line(curve, model, label, rows))
    tables = [_table(line) for line in lines] or [Table("scaling", "", (), [])]
    return Section("Scaling", _findings(lines), tables, _figures(lines))


def _held_fixed(curve: Curve) -> list[str]:
    baseline = curve.baseline
    work = f"global batch {baseline.global_batch_size}" if baseline.global_batch_size else "the same command"
    if curve.scaling == "weak":
        work = f"batch {baseline.batch_size} a rank"
    return [work, count(baseline.ranks, "rank") if curve.over == "threads" else curve.layout]


def _row(point: Point, curve: Curve, name: str, clock: Clock) -> Row:
    baseline, run = curve.baseline, point.runs[0]
    speedup = Estimate(1.0)
    if point is not baseline:
        speedup = ratio_of_means(baseline.seconds_per_sample, point.seconds_per_sample)
    throughput, known = rate(point.seconds_per_sample), not run.is_command
    return {
        "curve": name,
        "scaling": curve.scaling,
        "over": curve.over,
        "clock": clock,
        "model": run.model,
        "dataset": run.settings.get("dataset"),
        "framework": run.framework,
        "sync": run.sync,
        "hardware": run.hardware_name,
        "ranks": point.ranks,
        "nodes": point.nodes,
        "threads": point.threads,
        "batch_size": point.batch_size or None,
        "global_batch_size": point.global_batch_size or None,
        "repeats": len(point.runs),
        "seconds": statistics.fmean(each.seconds(clock) for each in point.runs),
        "step_seconds": point.global_batch_size / throughput.value if known else None,
        **{key: value if known else None for key, value in throughput.fields("samples_per_second").items()},
        **speedup.fields("speedup"),
        **speedup.times(getattr(baseline, curve.over) / getattr(point, curve.over)).fields("efficiency"),
        "baseline_ranks": baseline.ranks,
        "baseline_threads": baseline.threads,
        "baseline_samples_per_second": rate(baseline.seconds_per_sample).value if known else None,
        "flags": sorted({flag for each in point.runs for flag in each.flags}),
    }


def _table(line: _Line) -> Table:
    curve, first, over = line.curve, line.rows[0], line.curve.over
    columns = [whole_column(over, over), whole_column("nodes", "nodes"), whole_column("repeats", "repeats")]
    setup = [first["hardware"], *[f"{count(first['threads'], 'thread')} a rank"] * (over == "ranks")]
    if first["samples_per_second"] is None:
        columns.append(Column("seconds", "time (s)"))
        speed = f"{number(first['seconds'])} s"
    else:
        columns += [
            whole_column("global_batch_size", "global batch"),
            Column("samples_per_second", "samples/s"),
        ]
        speed = f"{number(first['samples_per_second'])} samples/s"
        setup = [first["framework"], f"sync {first['sync']}", f"{first['dataset']} data", *setup]
    smallest = f", the smallest run, as none has one {over[:-1]}" if first[over] > 1 and curve.scaling else ""
    notes = [f"{', '.join(setup)}.", f"Baseline: {count(first[over], over[:-1])} at {speed}{smallest}."]
    if any(row["repeats"] > 1 for row in line.rows):
        notes.append("In brackets: 95% intervals over launches.")
    if any(row["repeats"] == 1 for row in line.rows):
        notes.append("One launch gives no interval; repeat it to get one.")
    for row in line.rows:
        if curve.scaling == "strong" and row["global_batch_size"] != first["global_batch_size"]:
            notes.append(f"{row['ranks']} × {row['batch_size']} stands in for {first['global_batch_size']}.")
    for flag in sorted({flag for row in line.rows for flag in row["flags"]}):
        where = ", ".join(str(row[over]) for row in line.rows if flag in row["flags"])
        notes.append(f"Warning: {flag.replace('_', ' ')} ({over}: {where}).")
    kind = (
        f"{curve.scaling} scaling{' over threads' * (over == 'threads')}"
        if curve.scaling
        else "a single point"
    )
    title = f"{line.model}: {kind}, {line.label}; {CLOCK_NAMES[first['clock']]}"
    columns += [Column("speedup", "speedup", "{:.2f}".format), _EFFICIENCY]
    return Table("scaling", title, columns, line.rows, notes)


def _findings(lines: Sequence[_Line]) -> list[str]:
    findings = []
    for line in lines:
        if line.curve.scaling:
            first, last, over = line.rows[0], line.rows[-1], line.curve.over
            findings.append(
                f"{line.model}, {line.curve.scaling} scaling ({line.label}): {last[over]} {over} run at "
                f"{last['speedup']:.2f} times the speed of {first[over]}, "
                f"an efficiency of {_EFFICIENCY.cell(last)}."
            )
    if alone := sum(line.curve.scaling is None for line in lines):
        findings.append(
            f"On no curve: {count(alone, 'point')}. A curve needs runs that differ only in ranks, "
            "at one --threads and one --batch-size or --global-batch-size; or only in threads."
        )
    return findings


def _figures(lines: Sequence[_Line]) -> list[Figure]:
    panels = defaultdict(list)  # lines share a figure only if they share the ideal
    for line in lines:
        if line.curve.scaling:
            first, over = line.rows[0], line.curve.over
            panels[line.model, line.curve.scaling, count(first[over], over[:-1]), first["clock"]].append(line)
    return [
        Figure(
            f"{model}, {scaling} scaling against {baseline}, by {CLOCK_NAMES[clock]}. "
            "Bars are 95% intervals, where a point and its baseline were repeated.",
            partial(_draw, group[start : start + _LINES_PER_FIGURE]),
        )
        for (model, scaling, baseline, clock), group in panels.items()
        for start in range(0, len(group), _LINES_PER_FIGURE)
    ]


def _draw(lines: Sequence[_Line], figure: Any) -> None:
    from matplotlib.ticker import LogLocator  # only a page needs matplotlib

    speedup, efficiency = figure.subplots(1, 2)
    over = lines[0].curve.over
    sizes = sorted({row[over] for line in lines for row in line.rows})
    ideal = {"color": "#777777", "linestyle": "--", "marker": "", "linewidth": 1}
    handles = speedup.plot(sizes, [n / sizes[0] for n in sizes], **ideal)
    efficiency.plot(sizes, [100] * len(sizes), **ideal)
    for line in lines:
        for axes, key, scale in ((speedup, "speedup", 1), (efficiency, "efficiency", 100)):
            (drawn,) = axes.plot([row[over] for row in line.rows], [scale * row[key] for row in line.rows])
            for row in line.rows:
                if row[f"{key}_low"] is not None:
                    ends = scale * row[f"{key}_low"], scale * row[f"{key}_high"]
                    axes.vlines(row[over], *ends, color=drawn.get_color(), linewidth=1)
        handles.append(drawn)

    # Doubling ranks is the usual step, and on two logarithmic axes the ideal is a straight line.
    speedup.set_yscale("log", base=2)
    speedup.yaxis.set_major_formatter("{x:g}")
    if max(speedup.get_ylim()) < 8 * min(speedup.get_ylim()):
        speedup.yaxis.set_minor_locator(LogLocator(2, subs=(1.25, 1.5, 1.75)))
        speedup.yaxis.set_minor_formatter("{x:.3g}")
    ticks = sizes[:1]
    for n in sizes[1:]:
        if n / ticks[-1] > (sizes[-1] / sizes[0]) ** (1 / 12):  # closer labels would overlap
            ticks.append(n)
    for axes in (speedup, efficiency):
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, [str(n) for n in ticks])
        axes.set_xticks([], minor=True)
        axes.set_xlabel(over)
    speedup.set_ylabel("speedup (× the baseline)")
    efficiency.set_ylabel("efficiency (%)")
    efficiency.set_ylim(bottom=0, top=max(110, efficiency.get_ylim()[1]))
    labels = ["ideal", *(textwrap.fill(line.label, 120) for line in lines)]
    figure.set_figheight(3.4 + 0.22 * sum(1 + label.count("\n") for label in labels))
    figure.legend(handles, labels, loc="outside lower left")
