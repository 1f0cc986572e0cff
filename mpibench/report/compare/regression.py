"""Judges the change in speed from one set of results to another."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from mpibench.base.formatting import count
from mpibench.errors import BadInput
from mpibench.render.content import Column, Finding, Row, Section, Table, check_table, filled
from mpibench.report.compare.differences import differences, in_words
from mpibench.report.compare.link_changes import link_changes
from mpibench.report.compare.slowdown import FAILED, GROSS_LOSS, judged
from mpibench.report.compare.traces import compare_traces
from mpibench.report.table_warnings import table_findings, table_warnings
from mpibench.results.collection import Collection
from mpibench.results.failure import Failure
from mpibench.results.run import Clock
from mpibench.runs.context import CLOCK_NAMES, Context
from mpibench.runs.equivalence import unify_equivalent
from mpibench.runs.matching import matched, names_of, points_that_failed
from mpibench.runs.points import Point, different_networks, grouped, points_of, row_of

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


def comparison(old: Collection, new: Collection, clock: Clock, threshold: float, strict: bool) -> Section:
    """Its checks fail for each point that got slower, and if it is strict, for each that may have."""
    if (old.traces or new.traces) and not ((old.runs or old.comms) and (new.runs or new.comms)):
        section = compare_traces(old, new, threshold)
    else:
        section = compare(old, new, clock, threshold)
    rows = section.tables[0].rows
    worse = [row for row in rows if row["regression"]]
    problems = {row["point"]: f"It is worse: {row.get('finding', 'it now fails')}." for row in worse}
    if strict:
        for row in _inconclusive(section, threshold):
            problems.setdefault(row["point"], f"It is inconclusive: {row['reason']}.")
    problems |= {row["point"]: "" for row in rows if row["point"] not in problems}
    return replace(section, tables=[*section.tables, check_table(problems)])


def compare(old: Collection, new: Collection, clock: Clock, threshold: float) -> Section:
    """Its first table has a row for each point that both sides have, and for each that now fails."""
    runs = unify_equivalent([*old.runs, *new.runs])
    old_runs, new_runs = runs[: len(old.runs)], runs[len(old.runs) :]
    old_points, new_points = points_of(old_runs, clock), points_of(new_runs, clock)
    invalid = grouped([run for run in new_runs if not run.valid], clock)
    names = names_of([*old_points, *new_points])
    pairs, before, after = matched(old_points, new_points)
    # A failed launch counts for the new point that it repeats, or else for an old point that is missing.
    repeating, _, invalid = matched(new_points, invalid, exactly=True)
    broken, before, invalid = matched(before, invalid)
    lost = Counter({id(point): len(other.runs) for point, other in repeating})
    strays = Counter({f"{point.first.model}, ranks={point.ranks}": len(point.runs) for point in invalid})
    for failure in new.failures:
        points = points_that_failed(failure, [*new_points, *before])
        lost.update(map(id, points))
        if not points and not failure.is_of_links and not _never_fitted(failure, old):
            strays[failure.point] += 1
    failed = [point for point, _ in broken] + [point for point in before if lost[id(point)]]
    links = link_changes(old, new, threshold)
    rows = [_row(names[id(a)], a, b, threshold, lost[id(b)]) for a, b in pairs] + links.rows
    rows += [{"point": names[id(point)], **row_of(point.first, clock), **FAILED} for point in failed]
    if not rows:
        raise BadInput(
            "no point is in both sets of results. The points differ in model, settings or size. See "
            "`mpibench report`."
        )
    alone: list[Row] = [
        {"point": names[id(point)], "only_in": side}
        for side, points in (("old", before), ("new", after))
        for point in points
        if not any(point is other for other in failed)
    ]
    alone += links.unmatched
    losses = [(names[id(point)], lost[id(point)]) for point in new_points if lost[id(point)]]
    unread = [{"point": "a new file", "reason": reason.rstrip(".")} for reason in new.unread_launches]
    gaps = [*links.gaps, *_gaps(alone, [*strays.items(), *losses]), *unread]
    gaps = gaps or _absent(old, new)
    changed = differences(
        [*(run for point, _ in pairs for run in point.runs), *old.comms],
        [*(run for _, point in pairs for run in point.runs), *new.comms],
    )
    warnings = table_warnings(Context(clock, old_runs)) + table_warnings(Context(clock, new_runs))
    sides = [Column.text("point"), Column.text("only_in", "in")]
    tables = [
        _changes_table(rows, threshold),
        Table(
            "differences", "What differed", list(map(Column.text, ("kind", "name", "old", "new"))), changed
        ),
        Table("unmatched", "Points in only one set", sides, alone),
        Table.json_only("not_compared", gaps),
        Table.json_only("warnings", warnings),
    ]
    findings: list[Finding | str] = [
        *_findings(rows, gaps, threshold),
        *different_networks(pairs),
        *table_findings(warnings),
    ]
    return Section("Change", findings, tables)


def _never_fitted(failure: Failure, old: Collection) -> bool:
    """Returns whether the training did not fit in memory before either, which makes its failure no fault."""
    return failure.does_not_fit and any(
        each.does_not_fit and each.identity == failure.identity for each in old.failures
    )


def _absent(old: Collection, new: Collection) -> list[Row]:
    """Where both sides name their files alike, a name without a new result is a launch that is missing."""
    before, after = _file_names(old), _file_names(new)
    if not after or not after <= before:
        return []
    return [{"point": name, "reason": "it has no new result"} for name in sorted(before - after)]


def _file_names(side: Collection) -> set[str]:
    paths = [run.path for run in side.runs] + [run.path for run in side.comms]
    return {path.name for path in paths if path}


def _gaps(alone: Sequence[Row], losses: Sequence[tuple[str, int]]) -> list[Row]:
    gaps: list[Row] = []
    for row in alone:
        if row["only_in"] == "old":
            gaps.append({"point": row["point"], "reason": "it is missing from the new results"})
    for name, launches in losses:
        gaps.append({"point": name, "reason": f"{count(launches, 'new launch')} failed"})
    return gaps


def _changes_table(rows: Sequence[Row], threshold: float) -> Table:
    clocks = " and ".join(sorted({CLOCK_NAMES[row["clock"]] for row in rows}))
    notes = [
        f"A point fails if it is over {threshold:.1%} slower, and the whole 95% interval of its change "
        "is below zero.",
        f"It also fails if it is over {GROSS_LOSS:.0%} slower, and every new launch is slower than every "
        "old one.",
    ]
    return Table("changes", f"New against old; {clocks}", filled(_COLUMNS, rows), rows, notes)


def _findings(rows: Sequence[Row], gaps: Sequence[Row], threshold: float) -> list[str]:
    findings = [
        f"{row['point']}: {row.get('finding', 'it now fails')}. {row.get('differed', '')}".rstrip()
        for row in rows
        if row["regression"]
    ]
    suspected = [row for row in rows if row["verdict"] == "unconfirmed" and -row["change"] > threshold]
    if not findings and gaps:
        findings.append("The comparison is incomplete, so a slowdown or a fault cannot be ruled out.")
    elif not findings and not suspected:
        findings.append(f"No real slowdown in {count(len(rows), 'point')}.")
    findings += [
        f"{row['point']}: {row['finding']}, but more launches are needed to be sure." for row in suspected
    ]
    return findings + list(dict.fromkeys(f"{row['point']}: {row['reason']}." for row in gaps))


def _row(name: str, old: Point, new: Point, threshold: float, failures: int) -> Row:
    return {
        "point": name,
        **row_of(new.first, new.asked_clock),
        **{
            f"{side}_{key}": point.row()[key]
            for key in ("repeats", "seconds", "samples_per_second")
            for side, point in (("old", old), ("new", new))
        },
        "new_failures": failures or None,
        "differed": in_words(differences(old.runs, new.runs)),
        **judged(old.seconds_per_sample, new.seconds_per_sample, threshold),
    }


def _inconclusive(section: Section, threshold: float) -> list[Row]:
    """Returns each point that may have failed or lost more than the threshold, with the reason."""
    tables = {table.key: table.rows for table in section.tables}
    doubtful = [
        {"point": row["point"], "reason": "its launches are too few, or vary too much. Launch it more often"}
        for row in tables["changes"]
        if row["verdict"] == "unconfirmed" or (row.get("change_low") or 0) < -threshold
    ]
    return [*tables["not_compared"], *doubtful]
