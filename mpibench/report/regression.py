"""Judges the change in speed from one set of results to another."""

from collections import Counter

from mpibench.base.formatting import count
from mpibench.errors import BadInput
from mpibench.render.content import Column, Row, Section, Table, filled
from mpibench.report.context import CLOCK_NAMES, Context
from mpibench.report.differences import differences, in_words
from mpibench.report.equivalence import unify_equivalent
from mpibench.report.link_changes import link_rows, pair_rows
from mpibench.report.matching import matched, names_of, points_that_failed
from mpibench.report.points import Point, different_networks, grouped, identity, points_of
from mpibench.report.slowdown import GROSS_LOSS, judged
from mpibench.report.table_warnings import table_findings, table_warnings
from mpibench.results.collection import Collection
from mpibench.results.run import Clock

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
    rows += [*link_rows(old, new, threshold), *pair_rows(old, new, threshold)]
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
        **judged(old.seconds_per_sample, new.seconds_per_sample, threshold),
    }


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
