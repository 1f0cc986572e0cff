"""Each check and each node over time, and what changed."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from mpibench.base.formatting import count, listed, number, period
from mpibench.base.grouping import group_by
from mpibench.base.units import bandwidth, flop_rate
from mpibench.render.content import Answer, Column, Figure, Row, Section, Table, check_table, filled, warning
from mpibench.report.compare.differences import differences, in_words
from mpibench.report.history.plots import draw_check
from mpibench.report.history.reading import Record
from mpibench.results.collection import read_launches
from mpibench.results.run import Result
from mpibench.runs.changes import LEAST_CHANGE
from mpibench.runs.history import Check, Found, checks_of

_MOST_FINDINGS, _MOST_EXPLAINED, _FEWEST_NIGHTS = 10, 40, 6
_COLUMNS = (
    Column.text("check"),
    Column.text("host", "node"),
    Column.text("kind"),
    Column("day", "since", str, numeric=False),
    Column("change", "change in speed", "{:+.0%}".format),
    Column("recovered_day", "recovered", str, numeric=False),
)
_SHOW: dict[str, Callable[[float], str]] = {"B/s": bandwidth, "FLOP/s": flop_rate}


def history_sections(record: Record) -> list[Section]:
    checks = checks_of(record.observations)
    found = {check.name: check.changes(len(checks)) for check in checks}
    events = [(check, each) for check in checks for each in found[check.name]]
    # What is still wrong comes first, and a node before the whole that it slows down.
    events.sort(key=lambda e: (e[1].change.recovered is not None, not e[1].host, e[1].change.change))
    rows = [_row(*event, is_explained=n < _MOST_EXPLAINED) for n, event in enumerate(events)]
    changes, outliers = (
        [row for row in rows if (row["kind"] == "outlier") == side] for side in (False, True)
    )
    losses = [row for row in rows if row["change"] < 0 and not row["recovered"]]
    problems = dict.fromkeys([*(row["check"] for row in losses), *found], "")
    for name, own in group_by(losses, lambda row: row["check"]).items():
        problems[name] = " ".join(row["finding"].removeprefix(f"{name}: ") for row in own[:2])
    problems |= {
        each.point: f"It left no result: {each.reason}." for each in record.failures if not each.does_not_fit
    }

    shown = [*losses, *(row for row in changes if row not in losses)][:_MOST_FINDINGS]
    nights = max(len(check.nights) for check in checks)
    calm = (
        f"No lasting change of {LEAST_CHANGE:.0%} or more was found in {count(nights, 'measurement')} of "
        f"{count(len(checks), 'check')}."
    )
    findings = [f"{row['finding']} {row['differed']}".strip() for row in shown] or [calm]
    doubts = (
        [
            warning(
                f"There are only {count(nights, 'measurement')} so far. A change needs {_FEWEST_NIGHTS} to "
                "show."
            )
        ]
        if nights < _FEWEST_NIGHTS
        else []
    )
    names = [*(row["check"] for row in shown), *found]
    in_order = sorted(checks, key=lambda check: names.index(check.name))
    figures = [
        Figure(_caption(check, found[check.name]), partial(draw_check, check, found[check.name]))
        for check in in_order
    ]
    tables = [
        Table("changes", "Lasting changes", filled(_COLUMNS, changes), changes, most_shown=30),
        Table(
            "outliers",
            "Single bad measurements",
            filled(_COLUMNS, outliers),
            outliers,
            on_terminal=False,
            most_shown=30,
        ),
        _latest_table(checks),
        Table.json_only("series", [row for check in checks for row in _series_rows(check)]),
        check_table(problems),
    ]
    clusters = sorted({str(o.identity["cluster"]) for o in record.observations if "cluster" in o.identity})
    answer = Answer(1, "Has the cluster changed?", findings[0], figures[0], is_failure=bool(losses))
    subject = listed(*clusters[:3], period(each.started for each in record.observations))
    return [
        Section(
            "History",
            [*findings, *doubts],
            tables,
            figures,
            most_figures=24,
            answers=[answer],
            subject=subject,
        )
    ]


def _row(check: Check, found: Found, is_explained: bool) -> Row:
    change, nights = found.change, check.nights
    since = nights[change.since][0]
    back = None if change.recovered is None else nights[change.recovered][0]
    differed = ""
    if is_explained and change.since:
        before, after = nights[change.since - 1][-1], nights[-1][0] if change.kind == "drift" else since
        if (old := _reread(before.path)) and (new := _reread(after.path)):
            differed = (
                in_words(rows)
                if (rows := differences(old, new))
                else "Nothing else that was recorded changed."
            )
    return {
        **{"check": check.name, "host": found.host, "kind": change.kind, "since": since.started},
        **{"change": change.change, "recovered": bool(back), "recovered_since": back and back.started},
        **{
            "day": f"{since.time:%Y-%m-%d %H:%M}",
            "recovered_day": f"{back.time:%Y-%m-%d %H:%M}" if back else "no",
        },
        **{"file": since.path and str(since.path), "differed": differed, "finding": _finding(check, found)},
    }


def _finding(check: Check, found: Found) -> str:
    change = found.change
    who = f"{found.host}, against the other nodes," if found.host else "the speed"
    amount = f"{'lost' if change.change < 0 else 'gained'} {abs(change.change):.0%}"
    time = f"{check.nights[change.since][0].time:%Y-%m-%d %H:%M}"
    if change.kind == "outlier":
        words = f"{check.name}: {who} {amount} on {time}."
    else:
        tense = "has" if change.recovered is None else "had"
        words = f"{check.name}: {who} {tense} {'gradually ' * (change.kind == 'drift')}{amount} since {time}."
    if change.recovered is not None:
        return f"{words} It was back on {check.nights[change.recovered][0].time:%Y-%m-%d}."
    if change.kind == "outlier":
        return f"{words} It is too early to tell whether that lasts."
    return words


def _reread(path: Path | None) -> Sequence[Result]:
    reading = read_launches(path, ()) if path else ()
    return () if isinstance(reading, Exception) else reading


def _latest_table(checks: Sequence[Check]) -> Table:
    rows = []
    for check in checks:
        unit = check.nights[0][0].unit
        row = {"check": check.name, "measurements": len(check.nights), "nodes": len(check.hosts) or None}
        rows.append(row | {"first": _shown(check.speeds[0], unit), "latest": _shown(check.speeds[-1], unit)})
    columns = (
        Column.text("check"),
        *map(Column.whole, ("measurements", "nodes")),
        *map(Column.text, ("first", "latest")),
    )
    return Table("", "The checks", filled(columns, rows), rows)


def _shown(speed: float, unit: str) -> str:
    return _SHOW[unit](speed) if unit in _SHOW else f"{number(speed)} {unit}"


def _series_rows(check: Check) -> list[Row]:
    return [
        {
            "check": check.name,
            "started": night[0].started,
            "launches": len(night),
            "speed": speed,
            "unit": night[0].unit,
        }
        for night, speed in zip(check.nights, check.speeds.tolist(), strict=True)
    ]


def _caption(check: Check, found: Sequence[Found]) -> str:
    words = f"{check.name}."
    if any(each.change.kind != "outlier" for each in found):
        words += " A solid line marks a change, and a dotted one its end."
    if len(check.hosts) > 2:
        words += " Below, each node is compared with the median node of the same measurement."
    return words
