"""What `mpibench comm` measured: bandwidth against message size, and a map of the pairs."""

import itertools
import math
import shlex
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mpibench.base.formatting import count, number
from mpibench.base.grouping import group_by, in_parts
from mpibench.base.units import bandwidth, size
from mpibench.render.content import Answer, Column, Figure, Finding, NextStep, Row, Section, Table, warning
from mpibench.render.plots import doubling_axis, legend_below, logarithmic_y, plot_rows
from mpibench.report.comm_tables import (
    MICROSECONDS,
    card_fault_rows,
    comm_section,
    expectation_rows,
    setting_of,
)
from mpibench.report.next_commands import at_its_size
from mpibench.results.acceptance import CUT_SHORT, Judgement, fault_of, judge, unfinished_checks
from mpibench.results.comm import CommRun, bus_factor
from mpibench.results.expectation import LEAST_BYTES
from mpibench.results.link_logs import LAYOUT_HINT
from mpibench.runs.context import Context
from mpibench.runs.link_points import LinkPoint, link_points, network_of
from mpibench.runs.statistics import rate

ORDER = 17


def study(context: Context) -> Section | None:
    findings: list[Finding | str] = []
    tables, figures = [], []
    points = link_points(context.comms)
    for collective in dict.fromkeys(name for point in points for name in point.first.collectives):
        lines = {point.label: rows for point in points if (rows := _size_rows(point, collective))}
        tables += [
            _links_table(collective, lines),
            Table.json_only(collective, list(itertools.chain(*lines.values()))),
        ]
        findings += [f"{collective}, {label}: {_speed(rows)}." for label, rows in lines.items()]
        caption = f"{collective} against message size, as timed by the slowest rank. Bars are 95% intervals."
        figures += [
            Figure(caption, partial(_draw_sizes, dict(part))) for part in in_parts([*lines.items()], 6)
        ]

    doubts = [row for run in context.comms if not run.pairs for row in _doubts(run)]
    findings += [warning(f"{row['file']}: {row['explanation']}.") for row in doubts]
    tables += [Table.json_only("warnings", doubts)] if doubts else []

    repeats = group_by(
        (run for run in context.comms if run.pairs),
        lambda run: (setting_of(run), network_of(run), tuple(map(run.end_name, range(run.world_size)))),
    )
    # The map with something to see comes last, where the first screen takes it from.
    ordered = sorted(
        repeats.items(), key=lambda item: (any(judge(run).problems for run in item[1]), item[1][0].nodes)
    )
    for (setting, *_), launches in ordered:
        worst_first = sorted(launches, key=lambda run: -judge(run).loss)
        sections = [comm_section(run) for run in worst_first]
        findings += dict.fromkeys(finding for section in sections for finding in section.findings)
        tables += sections[0].tables  # a reader sees the worst launch, and JSON has them all
        tables += [Table.json_only(each.key, each.rows) for other in sections[1:] for each in other.tables]
        caption = f"Bandwidth of each pair, as the mean of {count(len(launches), 'launch')}: {setting}."
        if _is_on_rails(launches[0]):
            caption += " Two nodes are shown by their slowest rail."
        figures.append(Figure(caption, partial(_draw_pairs, launches)))
    unfinished = unfinished_checks(context.comms, context.failures)
    if not (tables or unfinished):
        return None
    judged = [(run, judge(run)) for run in context.comms]
    for run, judgement in judged:
        if not run.pairs and (judgement.expectations or card_fault_rows(run)):
            findings += [f"{setting_of(run)}: {words}" for words in (*judgement.problems, *judgement.remarks)]
            tables.append(Table.json_only("expectations", expectation_rows(run)))
            tables.append(Table.json_only("card_faults", card_fault_rows(run)))
    next_steps = [_next_step(run, judgement) for run, judgement in judged if judgement.problems]
    section = Section("Links", findings, tables, figures, most_figures=6, next_steps=next_steps)
    return replace(
        section, answers=_answers(judged, unfinished, figures, section.sentences, bool(context.runs))
    )


def _answers(
    judged: Sequence[tuple[CommRun, Judgement]],
    unfinished: Sequence[str],
    figures: Sequence[Figure],
    findings: Sequence[str],
    has_runs: bool,
) -> list[Answer]:
    question, figure = "Are the links sound?", figures[-1] if figures else None
    bad = [(run, judgement) for run, judgement in judged if judgement.problems]
    if bad:
        run, worst = max(bad, key=lambda each: (bool(fault_of(each[0])), bool(each[1].worst), each[1].loss))
        words = ["No.", *worst.problems[:2]]
        if fault_of(run) and run.path:
            words.append(f"See {run.path.name}.")
        return [Answer(1, question, " ".join([*words, *unfinished[:1]]), figure, is_failure=True)]
    if unfinished:
        return [Answer(1, question, " ".join(["It is not known.", *unfinished[:2]]), figure, is_failure=True)]
    checked = sorted(
        (pair for pair in judged if pair[0].pairs or pair[1].expectations), key=lambda pair: pair[0].nodes
    )
    if checked:
        return [Answer(40, question, " ".join(checked[-1][1].remarks), figure)]
    return [] if has_runs else [Answer(40, "How fast are the links?", " ".join(findings[:2]), figure)]


def _next_step(run: CommRun, judgement: Judgement) -> NextStep:
    if faults := card_fault_rows(run):
        words = (
            f"A node has lost a rail. Have the card of {faults[0]['name']} checked, and then measure again:"
        )
        return NextStep("link", judgement.loss, words, at_its_size(run, "mpibench comm --pairwise"))
    hosts = list(dict.fromkeys(str(run.ranks.host[rank]) for rank in judgement.worst))
    words = (
        f"A link lacks {judgement.loss:.0%} of its bandwidth, and an allreduce waits for its slowest link."
    )
    if fault_of(run):
        words = "A check of the links failed."
    if len(hosts) < 2:
        other = "doctor" if run.pairs else "comm --pairwise"
        return NextStep(
            "link", judgement.loss, f"{words} Look for the cause:", at_its_size(run, f"mpibench {other}")
        )
    where = "srun -N 2 -n 2 -w" if at_its_size(run, "").startswith("srun") else "mpirun -n 2 --host"
    command = f"{where} {shlex.quote(','.join(hosts))} mpibench comm"
    if not run.ends_are_nodes:  # only the same GPUs take the same rail
        command = _rails_between(run, hosts)
    return NextStep("link", judgement.loss, f"{words} Measure that pair alone:", command)


def _rails_between(run: CommRun, hosts: Sequence[str]) -> str:
    per_node = run.shape.ranks_per_node
    if at_its_size(run, "").startswith("srun"):
        nodes = shlex.quote(",".join(hosts))
        start = f"srun -N 2 --ntasks-per-node {per_node} --gpus-per-node {per_node} -w {nodes}"
    else:
        slots = ",".join(f"{host}:{per_node}" for host in hosts)
        start = f"mpirun -n {2 * per_node} --host {shlex.quote(slots)}"
    return f"{start} mpibench comm --pairwise"


def _doubts(run: CommRun) -> list[Row]:
    found = {name: run.flags[name] for name in ("wrong_values", *CUT_SHORT) if name in run.flags}
    if "wrong_values" in found:
        found["wrong_values"] = f"verification failed, as {found['wrong_values']}. Its times are left out"
    elif not run.has_layout:
        unknown = "nodes" if run.world_size > 1 else "ranks and nodes"
        found["unknown_layout"] = (
            f"it does not give its number of {unknown}, so advice cannot use it. {LAYOUT_HINT}"
        )
    name = run.path.name if run.path else run.started
    return [{"flag": flag, "file": name, "explanation": words} for flag, words in found.items()]


def _speed(rows: Sequence[Row]) -> str:
    smallest, largest = rows[0], rows[-1]
    kind, speed = ("bus", largest["busbw"]) if largest["busbw"] else ("algorithm", largest["algbw"])
    words = f"the {kind} bandwidth is {bandwidth(speed)} at {size(largest['bytes'])}"
    if smallest["bytes"] < LEAST_BYTES:
        words += f", and the latency is {number(smallest['seconds'] * 1e6)} µs at {size(smallest['bytes'])}"
    return words


def _size_rows(point: LinkPoint, collective: str) -> list[Row]:
    ranks = point.first.world_size if point.first.world_size > 1 else None
    nodes = point.first.nodes if point.first.has_layout else None
    return [
        {"setting": point.label, "ranks": ranks, "nodes": nodes, "repeats": len(times)}
        | {"bytes": size_bytes, "seconds": statistics.fmean(times), "algbw": size_bytes * rate(times).value}
        | (
            rate(times).times(size_bytes * bus_factor(collective, ranks)).fields("busbw")
            if ranks
            else {"busbw": None}
        )
        for size_bytes, times in point.seconds(collective).items()
    ]


def _links_table(collective: str, lines: Mapping[str, Sequence[Row]]) -> Table:
    rows = [
        {**rows[-1], "collective": collective, "latency_seconds": rows[0]["seconds"]}
        for rows in lines.values()
    ]
    columns = (
        Column.text("setting"),
        Column.whole("repeats"),
        Column("latency_seconds", "latency (µs)", MICROSECONDS.show),
        Column("bytes", "largest message", size),
        Column("algbw", "algorithm bandwidth", bandwidth),
        Column("busbw", "bus bandwidth", bandwidth),
    )
    return Table("links", f"{collective} by link", columns, rows)


def _draw_sizes(lines: Mapping[str, Sequence[Row]], figure: Any) -> None:
    speed, time = figure.subplots(1, 2)
    kind = "busbw" if all(rows[0]["busbw"] for rows in lines.values()) else "algbw"
    handles = [plot_rows(speed, rows, "bytes", kind, 1e-9) for rows in lines.values()]
    for rows in lines.values():
        plot_rows(time, rows, "bytes", "seconds", 1e6)
    speed.set(
        ylabel=f"{'bus' if kind == 'busbw' else 'algorithm'} bandwidth (GB/s)",
        ylim=(0, 1.15e-9 * max(r[kind] for e in lines.values() for r in e)),
    )
    logarithmic_y(time, "time (µs)")
    for axes in (speed, time):
        doubling_axis(axes, (row["bytes"] for rows in lines.values() for row in rows), "message size", size)
    legend_below(figure, handles, list(lines))


def _is_on_rails(run: CommRun) -> bool:
    return run.settings.pairwise == "nodes" and not run.ends_are_nodes


def _draw_pairs(launches: Sequence[CommRun], figure: Any) -> None:
    run = launches[0]
    speeds, links = defaultdict(list), {}
    for launch in launches:
        assert launch.pairs is not None
        pairs = launch.pairs
        for a, b, link, speed in zip(
            pairs.first, pairs.second, pairs.link, pairs.bytes / pairs.seconds, strict=True
        ):
            speeds[a, b].append(speed)
            links[a, b] = link
    names = {
        rank: str(run.ranks.host[rank]) if _is_on_rails(run) else run.end_name(rank)
        for rank in sorted({rank for pair in speeds for rank in pair})
    }
    ends = list(dict.fromkeys(names.values()))
    places = {name: place for place, name in enumerate(ends)}
    cells: dict[tuple[int, int], tuple[float, str]] = {}
    for (a, b), each in speeds.items():
        speed = 1e-9 / np.mean(np.reciprocal(each))
        here, there = places[names[a]], places[names[b]]
        for cell in ((here, there), (there, here)):
            cells[cell] = np.minimum(speed, cells.get(cell, (math.inf,))[0]), links[a, b]
    grid = np.full((len(ends), len(ends)), math.nan)
    for cell, (speed, _) in cells.items():
        grid[cell] = speed
    axes = figure.subplots()
    top = np.nanmax(grid, initial=1e-9)
    figure.colorbar(
        axes.imshow(grid, "viridis", vmin=0, vmax=top, interpolation="none"), label="bandwidth (GB/s)"
    )
    ticks = range(0, len(ends), math.ceil(len(ends) / 24))
    labels = [ends[tick] for tick in ticks]
    axes.set_xticks(ticks, labels, rotation=45, ha="right")
    axes.set_yticks(ticks, labels)
    axes.grid(visible=False)
    if len(ends) <= 8:
        for (x, y), (speed, link) in cells.items():
            words = (number(speed) if speed > 0 else "failed") + (f"\n{link}" if len(link) < 8 else "")
            colour = "white" if speed < 0.6 * top else "black"
            axes.text(x, y, words, ha="center", va="center", fontsize=8, color=colour)
    figure.set_size_inches(6.6, 5)
