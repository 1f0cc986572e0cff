"""Throughput by link class, bandwidth against message size, and a map of the pairs."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from mpibench.report.comm_tables import MICROSECONDS, comm_section, setting_of
from mpibench.report.content import (
    CLOCK_NAMES,
    Column,
    Context,
    Figure,
    Row,
    Section,
    Table,
    filled,
    text_column,
    whole_column,
)
from mpibench.report.link_points import LinkPoint, link_points
from mpibench.report.plots import doubling_axis, legend_below, logarithmic_y, plot_rows
from mpibench.report.points import Differences, Point, identity, points_of
from mpibench.report.statistics import Estimate, rate, ratio_of_means, verdict
from mpibench.results.comm import CommRun, bus_factor
from mpibench.results.run import Run
from mpibench.topology.links import CROSS_NODE, distance, link_class
from mpibench.wording import bandwidth, count, number, size

ORDER = 16
_Classes = Mapping[str, Sequence[Point]]


def study(runs: Sequence[Run], context: Context) -> Section | None:
    findings, tables, figures = [], [], []
    for name, classes in _families(runs, context).items():
        rows = _class_rows(classes)
        verdicts = _verdicts(classes)
        findings += [f"{name}: {row['verdict']}." for row in verdicts]
        tables += [_class_table(name, rows), Table("link_verdicts", "", (), verdicts)]
        caption = f"{name}: throughput by link. Bars are 95% intervals, and dots single launches."
        figures.append(Figure(caption, partial(_draw_classes, classes)))

    points = link_points(context.comms)
    for collective in dict.fromkeys(name for point in points for name in point.first.collectives):
        lines = {point.label: rows for point in points if (rows := _size_rows(point, collective))}
        tables += [
            _links_table(collective, lines),
            Table(collective, "", (), list(itertools.chain(*lines.values()))),
        ]
        findings += [
            f"{collective}, {label}: {bandwidth(rows[-1]['busbw'])} of bus bandwidth at "
            f"{size(rows[-1]['bytes'])}, and {number(rows[0]['seconds'] * 1e6)} µs at "
            f"{size(rows[0]['bytes'])}."
            for label, rows in lines.items()
        ]
        caption = f"{collective} against message size, from the slowest rank. Bars are 95% intervals."
        figures += [
            Figure(caption, partial(_draw_sizes, dict(list(lines.items())[n:][:6])))
            for n in range(0, len(lines), 6)
        ]

    repeats = defaultdict(list)
    for run in context.comms:
        if run.pairs:
            repeats[setting_of(run), tuple(map(run.end_name, range(run.world_size)))].append(run)
    for (setting, _), launches in repeats.items():
        sections = [comm_section(run) for run in launches]
        findings += dict.fromkeys(finding for section in sections for finding in section.findings)
        tables += sections[-1].tables
        caption = f"Bandwidth of each pair, as the mean of {count(len(launches), 'launch')}: {setting}."
        figures.append(Figure(caption, partial(_draw_pairs, launches)))
    return Section("Topology", findings, tables, figures, most_figures=6) if tables else None


def _families(runs: Sequence[Run], context: Context) -> dict[str, _Classes]:
    """Points that differ only in where their ranks were, by link from near to far."""
    alike = defaultdict(list)
    for point in points_of(
        [run for run in runs if run.world_size > 1 and "jobs" not in run.settings], context.clock
    ):
        alike[point.traits, point.ranks, point.global_batch_size].append(point)
    families = {key: classes for key, points in alike.items() if len(classes := _by_link(points)) > 1}
    apart = Differences(traits - {("model", dict(traits)["model"])} for traits, _, _ in families)
    return {
        ", ".join(
            [
                dict(traits)["model"],
                f"{ranks} ranks",
                *[f"global batch {batch}"] * bool(batch),
                *apart.of(traits),
            ]
        ): classes
        for (traits, ranks, batch), classes in families.items()
    }


def _by_link(points: Sequence[Point]) -> _Classes:
    spellings: dict[str | None, str] = {}  # SOC and SYS are one class, under the name that was asked for
    for point in sorted(points, key=lambda point: "link" not in point.first.settings):
        spellings.setdefault(link_class(label := _link(point)), label)
    spreads = {(point.nodes, point.layout.network) for point in points if _link(point) == CROSS_NODE}
    nodes = {point.nodes for point in points if _link(point) != CROSS_NODE}
    classes = defaultdict(list)
    for point in sorted(points, key=lambda point: (point.nodes, distance(_link(point)))):
        if link_class(name := _link(point)) == "SYS":
            name = spellings["SYS"]
        if len(spreads if name == CROSS_NODE else nodes) > 1:
            name += (
                f" on {count(point.nodes, 'node')}{f', {point.layout.network}' * bool(point.layout.network)}"
            )
        if _link(point) not in ("", "?"):
            classes[name].append(point)
    return classes


def _link(point: Point) -> str:
    return str(point.first.settings.get("link") or (CROSS_NODE if point.nodes > 1 else point.layout.link))


def _times(points: Sequence[Point]) -> list[float]:
    """Every launch of every set of GPUs, so that a difference between sets widens the interval."""
    return [seconds for point in points for seconds in point.seconds_per_sample]


def _class_rows(classes: _Classes) -> list[Row]:
    rows: list[Row] = []
    furthest = list(classes.values())[-1]
    for link, points in classes.items():
        run = points[0].first
        relative = Estimate(1.0) if points is furthest else ratio_of_means(_times(furthest), _times(points))
        sets = sorted({",".join(map(str, point.layout.gpus)) for point in points})
        speed = rate(_times(points)).fields("samples_per_second") if run.counts_samples else {}
        rows.append(
            {
                **identity(run, points[0].asked_clock),
                **{"link": link, "gpus": "; ".join(sets) or None, "repeats": len(_times(points))},
                **{"seconds": statistics.fmean(point.seconds for point in points), **speed},
                **relative.fields("relative"),
                "staged_through_host": any(
                    each.exchange.get("staged_through_host") for p in points for each in p.runs
                ),
            }
        )
    return rows


def _class_table(name: str, rows: Sequence[Row]) -> Table:
    columns = [text_column("link", "link"), text_column("gpus", "GPUs"), whole_column("repeats", "launches")]
    columns += [Column("seconds", "time (s)"), Column("samples_per_second", "samples/s")]
    columns.append(Column("relative", f"against {rows[-1]['link']}", "{:.3f}".format))
    staged = any(row["staged_through_host"] for row in rows)
    notes = ["Warning: gradients went through host memory, which hides the links."] * staged
    return Table(
        "topology", f"{name}: by link; {CLOCK_NAMES[rows[0]['clock']]}", filled(columns, rows), rows, notes
    )


def _verdicts(classes: _Classes) -> list[Row]:
    pairs = itertools.combinations(classes, 2) if len(classes) < 4 else itertools.pairwise(classes)
    rows: list[Row] = []
    for near, far in pairs:
        speed = ratio_of_means(_times(classes[far]), _times(classes[near]))
        names = {"model": classes[near][0].first.model, "link": near, "against": far}
        rows.append({**names, **speed.fields("relative"), "verdict": verdict(speed, near, far)})
    return rows


def _size_rows(point: LinkPoint, collective: str) -> list[Row]:
    ranks = point.first.world_size
    return [
        {
            **{"setting": point.label, "ranks": ranks, "nodes": point.first.nodes, "repeats": len(times)},
            **{
                "bytes": size_bytes,
                "seconds": statistics.fmean(times),
                "algbw": size_bytes * rate(times).value,
            },
            **rate(times).times(size_bytes * bus_factor(collective, ranks)).fields("busbw"),
        }
        for size_bytes, times in point.seconds(collective).items()
    ]


def _links_table(collective: str, lines: Mapping[str, Sequence[Row]]) -> Table:
    rows = [
        {**rows[-1], "collective": collective, "latency_seconds": rows[0]["seconds"]}
        for rows in lines.values()
    ]
    columns = (
        text_column("setting", "setting"),
        whole_column("repeats", "launches"),
        Column("latency_seconds", "smallest message (µs)", MICROSECONDS.show),
        Column("bytes", "largest", size),
        Column("algbw", "algorithm bandwidth", bandwidth),
        Column("busbw", "bus bandwidth", bandwidth),
    )
    return Table("links", f"{collective} by link", columns, rows)


def _draw_classes(classes: _Classes, figure: Any) -> None:
    axes = figure.subplots()
    counted = next(iter(classes.values()))[0].first.counts_samples
    scale = 1 if counted else 3600
    for place, points in enumerate(classes.values()):
        times = _times(points)
        line = plot_rows(axes, [{"x": place, **rate(times).fields("y")}], "x", "y", scale, markersize=8)
        axes.plot(
            [place + 0.08] * len(times), scale / np.array(times), ".", color=line.get_color(), alpha=0.6
        )
    axes.set_xticks(range(len(classes)), list(classes))
    axes.set(xlim=(-0.5, len(classes) - 0.5), xlabel="link")
    axes.set_ylabel("throughput (samples/s)" if counted else "throughput (runs an hour)")
    figure.set_figheight(3.2)


def _draw_sizes(lines: Mapping[str, Sequence[Row]], figure: Any) -> None:
    speed, time = figure.subplots(1, 2)
    handles = [plot_rows(speed, rows, "bytes", "busbw", 1e-9) for rows in lines.values()]
    for rows in lines.values():
        plot_rows(time, rows, "bytes", "seconds", 1e6)
    speed.set(
        ylabel="bus bandwidth (GB/s)", ylim=(0, 1.15e-9 * max(r["busbw"] for e in lines.values() for r in e))
    )
    logarithmic_y(time, "time (µs)")
    for axes in (speed, time):
        doubling_axis(axes, (row["bytes"] for rows in lines.values() for row in rows), "message size", size)
    legend_below(figure, handles, list(lines))


def _draw_pairs(launches: Sequence[CommRun], figure: Any) -> None:
    tables = [run.pairs for run in launches if run.pairs]
    ends = sorted({*tables[0].first.tolist(), *tables[0].second.tolist()})
    first, second = (np.searchsorted(ends, column) for column in (tables[0].first, tables[0].second))
    grid = np.full((len(ends), len(ends)), math.nan)
    speeds = 1e-9 / np.mean([pairs.seconds / pairs.bytes for pairs in tables], axis=0)
    grid[first, second] = grid[second, first] = speeds
    axes = figure.subplots()
    top = np.nanmax(speeds, initial=1e-9)
    figure.colorbar(
        axes.imshow(grid, "viridis", vmin=0, vmax=top, interpolation="none"), label="bandwidth (GB/s)"
    )
    ticks = range(0, len(ends), math.ceil(len(ends) / 24))
    names = [launches[0].end_name(ends[tick]) for tick in ticks]
    axes.set_xticks(ticks, names, rotation=45, ha="right")
    axes.set_yticks(ticks, names)
    axes.grid(visible=False)
    for a, b, speed, link in (
        zip(first, second, speeds, tables[0].link, strict=True) if len(ends) <= 8 else ()
    ):
        words = (number(speed) if speed > 0 else "failed") + f"\n{link}" * (len(link) < 6)
        for x, y in ((a, b), (b, a)):
            axes.text(
                x,
                y,
                words,
                ha="center",
                va="center",
                fontsize=8,
                color="white" if speed < 0.6 * top else "black",
            )
    figure.set_size_inches(6.6, 5)
