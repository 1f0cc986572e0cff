"""Strong and weak scaling over ranks: throughput, speedup and efficiency against the smallest run."""

import textwrap
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from mpibench.report.content import CLOCK_NAMES, Column, Figure, Options, Row, Section, Table, whole_column
from mpibench.report.curves import Curve, curves_of
from mpibench.report.points import Point, differences, hardware_of, points_of
from mpibench.report.statistics import Estimate, rate, ratio_of_means
from mpibench.results.run import Clock, Run
from mpibench.wording import count, number

ORDER = 10
_LINES_PER_FIGURE = 6
_COLUMNS = (
    whole_column("ranks", "ranks"),
    whole_column("nodes", "nodes"),
    whole_column("global_batch_size", "global batch"),
    whole_column("repeats", "repeats"),
    Column("samples_per_second", "samples/s"),
    Column("speedup", "speedup", "{:.2f}".format),
    Column("efficiency", "efficiency", "{:.0%}".format),
)


@dataclass(frozen=True)
class _Line:
    curve: Curve
    model: str
    label: str  # what tells it from the model's other curves
    rows: list[Row]


def study(runs: Sequence[Run], options: Options) -> Section:
    by_model = defaultdict(list)
    for curve in curves_of(points_of(runs, options.clock)):
        by_model[curve.baseline.runs[0].model].append(curve)
    lines = []
    for model, curves in sorted(by_model.items()):
        traits = list({curve.baseline.traits for curve in curves})
        for curve in curves:
            label = ", ".join(
                filter(None, [_batch(curve), curve.layout, *differences(curve.baseline.traits, traits)])
            )
            rows = [_row(point, curve, f"{model}, {label}", options.clock) for point in curve.points]
            lines.append(_Line(curve, model, label, rows))
    tables = [_table(line, options.clock) for line in lines] or [Table("scaling", "", _COLUMNS, [])]
    return Section("Scaling", _findings(lines), tables, _figures(lines, options.clock))


def _batch(curve: Curve) -> str:
    if curve.scaling == "weak":
        return f"batch {curve.baseline.batch_size} a rank"
    return f"global batch {curve.baseline.global_batch_size}"


def _row(point: Point, curve: Curve, name: str, clock: Clock) -> Row:
    baseline, run = curve.baseline, point.runs[0]
    speedup = Estimate(1.0)
    if point is not baseline:
        speedup = ratio_of_means(baseline.seconds_per_sample, point.seconds_per_sample)
    throughput = rate(point.seconds_per_sample)
    return {
        "curve": name,
        "scaling": curve.scaling,
        "clock": clock,
        "model": run.model,
        "dataset": run.settings.get("dataset"),
        "framework": run.framework,
        "sync": run.sync,
        "hardware": hardware_of(run),
        "ranks": point.ranks,
        "nodes": point.nodes,
        "threads": run.threads,
        "batch_size": point.batch_size,
        "global_batch_size": point.global_batch_size,
        "repeats": len(point.runs),
        "step_seconds": point.global_batch_size / throughput.value,
        **throughput.fields("samples_per_second"),
        **speedup.fields("speedup"),
        **speedup.times(baseline.ranks / point.ranks).fields("efficiency"),
        "baseline_ranks": baseline.ranks,
        "baseline_samples_per_second": rate(baseline.seconds_per_sample).value,
        "flags": sorted({flag for each in point.runs for flag in each.flags}),
    }


def _table(line: _Line, clock: Clock) -> Table:
    curve, first = line.curve, line.rows[0]
    notes = [
        f"{first['framework']}, sync {first['sync']}, {first['dataset']} data, {first['hardware']}, "
        f"{count(first['threads'], 'thread')} a rank.",
        f"Baseline: {count(first['ranks'], 'rank')} at {number(first['samples_per_second'])} samples/s"
        + (", the smallest run, as none has one rank." if first["ranks"] > 1 and curve.scaling else "."),
    ]
    if any(row["repeats"] > 1 for row in line.rows):
        notes.append("In brackets: 95% intervals over launches.")
    if any(row["repeats"] == 1 for row in line.rows):
        notes.append("One launch gives no interval; repeat it to get one.")
    for row in line.rows:
        if curve.scaling == "strong" and row["global_batch_size"] != first["global_batch_size"]:
            notes.append(f"{row['ranks']} × {row['batch_size']} stands in for {first['global_batch_size']}.")
    for flag in sorted({flag for row in line.rows for flag in row["flags"]}):
        where = ", ".join(str(row["ranks"]) for row in line.rows if flag in row["flags"])
        notes.append(f"Warning: {flag.replace('_', ' ')} (ranks: {where}).")
    kind = f"{curve.scaling} scaling" if curve.scaling else "a single point"
    return Table(
        "scaling", f"{line.model}: {kind}, {line.label}; {CLOCK_NAMES[clock]}", _COLUMNS, line.rows, notes
    )


def _findings(lines: Sequence[_Line]) -> list[str]:
    findings = []
    for line in lines:
        if line.curve.scaling:
            last = line.rows[-1]
            findings.append(
                f"{line.model}, {line.curve.scaling} scaling ({line.label}): {last['ranks']} ranks train at "
                f"{last['speedup']:.2f} times the speed of {last['baseline_ranks']}, "
                f"an efficiency of {_COLUMNS[-1].cell(last)}."
            )
    if alone := sum(line.curve.scaling is None for line in lines):
        findings.append(
            f"No curve holds {count(alone, 'point')}. A curve needs runs on different numbers of ranks "
            "that are otherwise alike: the same --threads, and the same --batch-size or --global-batch-size."
        )
    return findings if lines else ["No run is valid, so there is no curve."]


def _figures(lines: Sequence[_Line], clock: Clock) -> list[Figure]:
    panels = defaultdict(list)  # lines share a figure only if they share the ideal
    for line in lines:
        if line.curve.scaling:
            panels[line.model, line.curve.scaling, line.curve.baseline.ranks].append(line)
    return [
        Figure(
            f"{model}, {scaling} scaling against {count(baseline, 'rank')}, by {CLOCK_NAMES[clock]}. "
            "Bars are 95% intervals, where a point and its baseline were repeated.",
            partial(_draw, group[start : start + _LINES_PER_FIGURE]),
        )
        for (model, scaling, baseline), group in panels.items()
        for start in range(0, len(group), _LINES_PER_FIGURE)
    ]


def _draw(lines: Sequence[_Line], figure: Any) -> None:
    from matplotlib.ticker import LogLocator  # only a page needs matplotlib

    speedup, efficiency = figure.subplots(1, 2)
    ranks = sorted({row["ranks"] for line in lines for row in line.rows})
    ideal = {"color": "#777777", "linestyle": "--", "marker": "", "linewidth": 1}
    handles = speedup.plot(ranks, [n / ranks[0] for n in ranks], **ideal)
    efficiency.plot(ranks, [100] * len(ranks), **ideal)
    for line in lines:
        for axes, key, scale in ((speedup, "speedup", 1), (efficiency, "efficiency", 100)):
            (drawn,) = axes.plot([row["ranks"] for row in line.rows], [scale * row[key] for row in line.rows])
            for row in line.rows:
                if row[f"{key}_low"] is not None:
                    ends = scale * row[f"{key}_low"], scale * row[f"{key}_high"]
                    axes.vlines(row["ranks"], *ends, color=drawn.get_color(), linewidth=1)
        handles.append(drawn)

    # Doubling ranks is the usual step, and on two logarithmic axes the ideal is a straight line.
    speedup.set_yscale("log", base=2)
    speedup.yaxis.set_major_formatter("{x:g}")
    if max(speedup.get_ylim()) < 8 * min(speedup.get_ylim()):
        speedup.yaxis.set_minor_locator(LogLocator(2, subs=(1.25, 1.5, 1.75)))
        speedup.yaxis.set_minor_formatter("{x:.3g}")
    ticks = ranks[:1]
    for n in ranks[1:]:
        if n / ticks[-1] > (ranks[-1] / ranks[0]) ** (1 / 12):  # closer labels would overlap
            ticks.append(n)
    for axes in (speedup, efficiency):
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, [str(n) for n in ticks])
        axes.set_xticks([], minor=True)
        axes.set_xlabel("ranks")
    speedup.set_ylabel("speedup (× the baseline)")
    efficiency.set_ylabel("efficiency (%)")
    efficiency.set_ylim(bottom=0, top=max(110, efficiency.get_ylim()[1]))
    labels = ["ideal", *(textwrap.fill(line.label, 120) for line in lines)]
    figure.set_figheight(3.4 + 0.22 * sum(1 + label.count("\n") for label in labels))
    figure.legend(handles, labels, loc="outside lower left")
