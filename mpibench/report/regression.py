"""Judges the change in speed from one set of results to another."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from mpibench.base.formatting import count, size
from mpibench.errors import BadInput
from mpibench.render.content import Column, Row, Section, Table, filled
from mpibench.report.config_key import variables_of_run
from mpibench.report.context import CLOCK_NAMES, Context
from mpibench.report.differences import differences, in_words
from mpibench.report.equivalence import unify_equivalent
from mpibench.report.link_points import LinkPoint, link_name, link_points
from mpibench.report.matching import matched, names_of, points_that_failed
from mpibench.report.points import Point, different_networks, grouped, identity, points_of
from mpibench.report.statistics import ratio_of_means, verdict
from mpibench.report.table_warnings import table_findings, table_warnings
from mpibench.results.collection import Collection
from mpibench.results.comm import SLOW, CommRun
from mpibench.results.run import Clock

GROSS_LOSS = 0.25  # needs no interval to count as real
_COLUMNS = (
    Column.text("point"),
    Column.whole("old_repeats", "old launches"),
    Column.whole("new_repeats", "new"),
    Column.whole("new_failures", "failed"),
    Column("old_seconds", "old (s)"),
    Column("new_seconds", "new (s)"),
    Column("old_samples_per_second", "old samples/s"),
    Column("new_samples_per_second", "new samples/s"),
    Column("change", "change in speed", "{:+.1%}".format),
    Column.text("verdict"),
)


def compare(old: Collection, new: Collection, clock: Clock, threshold: float) -> Section:
    """Its first table has a row for each point that both sides have."""
    runs = unify_equivalent([*old.runs, *new.runs])
    old_runs, new_runs = runs[: len(old.runs)], runs[len(old.runs) :]
    old_points, new_points = points_of(old_runs, clock), points_of(new_runs, clock)
    names = names_of([*old_points, *new_points])
    pairs, before, after = matched(old_points, new_points)
    invalid = grouped([run for run in new_runs if not run.valid], clock)
    # A failed launch counts for the new point that it repeats, or else for an old point that is missing.
    repeating, _, invalid = matched(new_points, invalid, exactly=True)
    broken, before, _ = matched(before, invalid)
    lost = Counter({id(point): len(other.runs) for point, other in repeating})
    lost.update(id(p) for each in new.failures for p in points_that_failed(each, [*new_points, *before]))
    failed = [point for point, _ in broken] + [point for point in before if lost[id(point)]]
    rows = [_row(names[id(a)], a, b, threshold, lost[id(b)]) for a, b in pairs]
    rows += [*_link_rows(old, new, threshold), *_pair_rows(old, new, threshold)]
    outcome = {"change": None, "verdict": "failed", "regression": True}
    rows += [{"point": names[id(point)], **identity(point.first, clock), **outcome} for point in failed]
    if not rows:
        raise BadInput(
            "no point is in both sets of results. The points differ in model, settings or size. See "
            "`mpibench report`."
        )
    alone = [
        {"point": names[id(point)], "only_in": side}
        for side, points in (("old", before), ("new", after))
        for point in points
        if not any(point is other for other in failed)
    ]
    changed = differences(
        [*(run for point, _ in pairs for run in point.runs), *old.comms],
        [*(run for _, point in pairs for run in point.runs), *new.comms],
    )
    clocks = " and ".join(sorted({CLOCK_NAMES[row["clock"]] for row in rows}))
    notes = [
        f"A point fails if it is over {threshold:.1%} slower, and the whole 95% interval of its change "
        "is below zero."
    ]
    notes.append(
        f"It also fails if it is over {GROSS_LOSS:.0%} slower, and every new launch is slower than every "
        "old one."
    )
    sides = [Column.text("point"), Column.text("only_in", "in")]
    tables = [
        Table("changes", f"New against old; {clocks}", filled(_COLUMNS, rows), rows, notes),
        Table(
            "differences", "What differed", list(map(Column.text, ("kind", "name", "old", "new"))), changed
        ),
        Table("unmatched", "Points in only one set", sides, alone),
    ]
    findings = [
        f"{row['point']}: {row.get('finding', 'it now fails')}. {row.get('differed', '')}".rstrip()
        for row in rows
        if row["regression"]
    ]
    findings = findings or [f"No real slowdown in {count(len(rows), 'point')}."]
    for row in rows:
        if row["verdict"] == "unconfirmed" and -row["change"] > threshold:
            findings.append(f"{row['point']}: {row['finding']}, but more launches are needed to be sure.")
        if row.get("new_failures"):
            findings.append(f"{row['point']}: {count(row['new_failures'], 'new launch')} failed.")
    findings += different_networks(pairs)
    warnings = table_warnings(Context(clock, old_runs)) + table_warnings(Context(clock, new_runs))
    tables.append(Table.json_only("warnings", warnings))
    return Section("Change", [*findings, *table_findings(warnings)], tables)


def _row(name: str, old: Point, new: Point, threshold: float, failures: int) -> Row:
    return {
        "point": name,
        **identity(new.first, new.asked_clock),
        **{
            f"{side}_{key}": point.row()[key]
            for key in ("repeats", "seconds", "samples_per_second")
            for side, point in (("old", old), ("new", new))
        },
        "new_failures": failures or None,
        "differed": in_words(differences(old.runs, new.runs)),
        **_judged(old.seconds_per_sample, new.seconds_per_sample, threshold),
    }


def _judged(old: Sequence[float], new: Sequence[float], threshold: float) -> Row:
    """From each launch's time for the same work."""
    speed = ratio_of_means(old, new)
    loss = 1 - speed.value
    # Few or scattered launches give no interval, or a useless one. Another launch must not hide a gross loss.
    real = loss > GROSS_LOSS and min(new) > max(old)
    if speed.low is None or speed.high is None:
        word = "unconfirmed"
    else:
        unclear = "unconfirmed" if loss > threshold else "no detectable change"
        word = "slower" if speed.high < 1 else "faster" if speed.low > 1 else unclear
        real |= speed.high < 1
    regression = real and loss > threshold
    return {
        **{key: value and value - 1 for key, value in speed.fields("change").items()},
        "verdict": "regression" if regression else word,
        "regression": regression,
        "finding": verdict(speed, "new", "old") if word == "slower" else f"new is {loss:.1%} slower than old",
    }


def _link_rows(old: Collection, new: Collection, threshold: float) -> list[Row]:
    """Each collective at the largest size that both sides have."""
    sides = []
    for collection in (old, new):
        points = defaultdict(list)
        for point in link_points(collection.comms):
            run = point.first
            points[link_name(run), run.world_size, run.nodes, run.sync, run.device].append(point)
        sides.append(points)
    rows: list[Row] = []
    for key in sorted(sides[0].keys() & sides[1].keys()):
        for before, after in _same_links(sides[0][key], sides[1][key]):
            for collective in before.first.collectives:
                first, second = before.seconds(collective), after.seconds(collective)
                if largest := max(first.keys() & second.keys(), default=0):
                    repeats = {"old_repeats": len(first[largest]), "new_repeats": len(second[largest])}
                    name = f"{collective} of {size(largest)}, {after.label}"
                    judged = _judged(first[largest], second[largest], threshold)
                    differed = in_words(differences(before.runs, after.runs))
                    rows.append({"point": name, "clock": "steady", "differed": differed, **repeats, **judged})
    return rows


def _same_links(old: Sequence[LinkPoint], new: Sequence[LinkPoint]) -> list[tuple[LinkPoint, LinkPoint]]:
    """Of several, those with the same variables belong together. Among the rest, the order decides."""
    pairs, old, new = [], list(old), list(new)
    for before in old[:]:
        if same := [each for each in new if variables_of_run(each.first) == variables_of_run(before.first)]:
            pairs.append((before, same[0]))
            old, new = (
                [each for each in old if each is not before],
                [each for each in new if each is not same[0]],
            )
    return [*pairs, *zip(old, new, strict=False)] if len(old) == len(new) else pairs


def _pair_rows(old: Collection, new: Collection, threshold: float) -> list[Row]:
    """The median pair of each link, and single pairs only where they fail or have become slow.

    Among hundreds of pairs, some would pass the usual test by chance.
    """
    sides: dict[tuple[str, ...], tuple[list[CommRun], list[CommRun]]] = defaultdict(lambda: ([], []))
    for side, collection in enumerate((old, new)):
        for run in collection.comms:
            for link in set(run.pairs.link.tolist()) if run.pairs else ():
                sides[link, run.sync, run.device][side].append(run)
    rows: list[Row] = []
    for (link, sync, _), (before, after) in sorted(sides.items()):
        if not (before and after):
            continue
        times = [[_seconds_per_byte(run, link) for run in runs] for runs in (before, after)]
        shared = {"clock": "steady", "old_repeats": len(before), "new_repeats": len(after)}
        shared |= {"differed": in_words(differences(before, after))}
        medians = [[statistics.median(each.values()) for each in side] for side in times]
        rows.append(
            {
                "point": f"the median {link} pair, through {sync}",
                **shared,
                **_judged_pair(medians[0], medians[1], threshold),
            }
        )
        for name in dict.fromkeys(name for each in times[1] for name in each):
            was = [each[name] for each in times[0] if name in each] or medians[0]
            now = [each[name] for each in times[1] if name in each]
            if SLOW * min(now) > max(*was, *(min(each.values()) for each in times[1])):
                rows.append({"point": f"the pair {name}", **shared, **_judged_pair(was, now, threshold)})
    return rows


def _seconds_per_byte(run: CommRun, link: str) -> dict[str, float]:
    """By the names of each pair's ends. It is infinite for a pair that failed."""
    pairs = run.pairs
    assert pairs is not None
    return {
        " and ".join(sorted(map(run.end_name, (pairs.first[n], pairs.second[n])))): (
            float(pairs.seconds[n] / pairs.bytes[n]) if pairs.outcome[n] == "ok" else math.inf
        )
        for n in np.flatnonzero(pairs.link == link)
    }


def _judged_pair(old: Sequence[float], new: Sequence[float], threshold: float) -> Row:
    old, new = ([each for each in side if each < math.inf] for side in (old, new))
    if not (old and new):
        return {"change": None, "verdict": "no detectable change" if new else "failed", "regression": not new}
    return _judged(old, new, threshold)


def inconclusive(section: Section, threshold: float) -> list[str]:
    """The points that may have lost more than the threshold, for all that the launches show."""
    changes, _, unmatched, *_ = section.tables
    doubtful = [
        row
        for row in changes.rows
        if row["verdict"] == "unconfirmed"
        or (row.get("change_low") or 0) < -threshold
        or row.get("new_failures")
    ]
    return [row["point"] for row in (*doubtful, *(row for row in unmatched.rows if row["only_in"] == "old"))]
