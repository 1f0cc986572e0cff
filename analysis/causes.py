"""What the time is lost to, and what mending each cause would save."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mpibench.base.formatting import count, number
from mpibench.render.content import Answer, Column, NextStep, Row, Section, Table, filled, warning
from mpibench.replay.causes.ranking import KINDS, all_causes, cost_of, is_worth_mending
from mpibench.replay.causes.subject import Cause, Subject
from mpibench.replay.causes.without_replay import socket_transport
from mpibench.replay.graph import Deadlock
from mpibench.report.next_commands import command_for
from mpibench.report.step_picture import step_picture
from mpibench.results.traces.trace import Trace
from mpibench.runs.context import Context
from mpibench.runs.curves import Curve
from mpibench.runs.points import Point, row_of

ORDER = 11
_MOST_LAUNCHES = 24
_COLUMNS = (
    Column.text("curve", "setting"),
    Column.text("cause"),
    Column.percent("saving"),
    Column.text("evidence"),
    Column.text("change"),
)
_NOTE = "Each saving is what mending that cause alone would save, so they do not add up."
_REPLAY_COLUMNS = (
    Column.text("curve", "setting"),
    Column.text("source", "replayed from"),
    Column.milliseconds("step_seconds", "measured step"),
    Column.milliseconds("replayed_seconds", "replayed step"),
    Column("error", "error", "{:+z.1%}".format),
    Column("transfer_factor", "factor on the transfers", "{:.2f}".format),
    Column("fitted_error", "error with it", "{:+z.1%}".format),
)


class _Explained(NamedTuple):
    name: str
    row: Row  # what identifies it
    subject: Subject
    causes: Sequence[Cause]  # also those that cost little
    lost: float | None = None  # the share of its step that perfect scaling would not need


def study(context: Context) -> Section | None:
    """Always in steady state, whichever clock the other studies use: phases exist only within steps."""
    explained, warnings = [], []
    sources: list[Trace | tuple[Curve, Point]] = [*context.traces, *_largest_points(context)]
    for source in sources:
        try:
            explained.append(_of_trace(source) if isinstance(source, Trace) else _of_point(*source))
        except Deadlock:
            name = source.name if isinstance(source, Trace) else source[0].name
            words = (
                "its ranks' collectives do not fit together, so it cannot be replayed, and no cause is named"
            )
            warnings.append(warning(f"{name}: {words}."))
    found: list[tuple[_Explained | None, Cause]] = [
        (each, cause) for each in explained for cause in each.causes if is_worth_mending(cause)
    ]
    found += [(None, cause) for cause in socket_transport(context.nccl_logs)]
    found.sort(key=lambda pair: -cost_of(pair[1]))
    rows = [_row(each, cause) for each, cause in found]
    replays = [_replay_row(each) for each in explained]
    tables = [
        Table("causes", "What mending each cause would save", filled(_COLUMNS, rows), rows, [_NOTE], False),
        Table("replays", "How closely the replay matches", _REPLAY_COLUMNS, replays, on_terminal=False),
    ]
    reproduced = [each for each in explained if each.subject.is_reproduced]
    figures = [step_picture(each.subject, each.name) for each in reproduced]
    question = "Where does the rest of the time go?" if context.main_curve else "Where does the time go?"
    answers = [
        Answer(0, "Are the ranks doing different work?", f"No. {cause.evidence} {cause.change}")
        for _, cause in found[:1]
        if cause.name == "same_batches"
    ]
    if explained:
        picture = figures[0] if explained[0].subject.is_reproduced else None
        answers.append(Answer(20, question, _summary(explained[0]), picture))
    elif context.main_curve and not warnings:
        answers.append(
            Answer(20, question, "That is unknown, because these results do not have the phases of a step.")
        )
    is_one = len(explained) == 1
    findings = [f"{_finding(each, cause, False)} {cause.change}" for each, cause in found]
    next_steps = [_next_step(each, cause, is_one, bool(context.comms)) for each, cause in found]
    return Section("Causes", [*warnings, *findings], tables, figures, (), 2, (), answers, next_steps)


def _largest_points(context: Context) -> list[tuple[Curve, Point]]:
    """Returns the end of each curve, the main curve's first. A point on several curves comes once."""
    main = context.main_curve
    curves = sorted(
        context.curves("steady"),
        key=lambda c: (not main or (c.name, c.kind) != (main.name, main.kind), -c.points[-1].ranks),
    )
    ends: dict[int, tuple[Curve, Point]] = {}
    for curve in curves:
        run = curve.points[-1].first
        if run.measured_steps and not all(map(math.isnan, run.phase_seconds().values())):
            ends.setdefault(id(curve.points[-1]), (curve, curve.points[-1]))
    return list(ends.values())[:_MOST_LAUNCHES]


def _of_trace(trace: Trace) -> _Explained:
    subject = Subject.of_trace(trace)
    return _Explained(trace.name, {"file": str(trace.path)}, subject, all_causes(subject))


def _of_point(curve: Curve, point: Point) -> _Explained:
    """Explains the launch of median speed."""
    run = sorted(point.runs, key=lambda each: each.samples_per_second())[(len(point.runs) - 1) // 2]
    baseline, ideal, lost = curve.baseline, {}, None
    if point is not baseline and baseline.first.measured_steps:
        work = point.global_batch_size / baseline.global_batch_size / curve.resources(point)
        for phase in ("compute", "update"):
            ideal[phase] = work * sum(e.phase_seconds()[phase] for e in baseline.runs) / len(baseline.runs)
        lost = 1 - work * baseline.row()["step_seconds"] / point.row()["step_seconds"]
    subject = Subject.of_run(run, ideal)
    row = {key: value for key, value in row_of(run, "steady").items() if key != "ranks"}
    name = f"{curve.name}, {count(curve.size(point), curve.over[:-1])}"
    return _Explained(name, {**row, "file": str(run.path)}, subject, all_causes(subject), lost)


def _row(explained: _Explained | None, cause: Cause) -> Row:
    row = {"cause": cause.name, "ranks": list(cause.ranks), "saving": cause.saving}
    row |= {"evidence": cause.evidence, "change": cause.change}
    return row | _whose(explained) if explained else row


def _whose(explained: _Explained) -> dict[str, object]:
    subject = explained.subject
    size = subject.trace.world_size if subject.trace else len(subject.ranks)
    return {"curve": explained.name, "world_size": size, **explained.row}


def _replay_row(explained: _Explained) -> Row:
    subject = explained.subject
    return _whose(explained) | {
        "source": "trace" if not subject.run else "step log" if subject.run.log else "phases",
        "step_seconds": subject.replay.measured_seconds / subject.steps,
        "replayed_seconds": subject.as_logged.seconds / subject.steps,
        "error": subject.as_logged.error,
        "transfer_factor": subject.replay.stretch,
        "fitted_error": subject.replay.error,
        "reproduced": subject.is_reproduced,
    }


def _summary(explained: _Explained) -> str:
    return " ".join(_sentences(explained))


def _sentences(explained: _Explained) -> Iterator[str]:
    subject, run = explained.subject, explained.subject.run
    step = subject.trace.step_seconds if subject.trace else subject.replay.measured_seconds
    size = subject.trace.world_size if subject.trace else len(subject.ranks)
    if run:
        step = run.seconds() / run.measured_steps
    words = f"On {count(size, 'rank')}, a step takes {number(1000 * step)} ms"
    if subject.trace and "ranks_missing" in subject.trace.assumptions:
        words = (
            f"On the traced {'rank' if len(subject.ranks) == 1 else 'ranks'}, a step takes "
            f"{number(1000 * step)} ms"
        )
    is_lost = explained.lost is not None and explained.lost >= 0.01
    yield (
        f"{words}, and {explained.lost:.0%} of it is lost against ideal scaling." if is_lost else f"{words}."
    )

    priced = [each for each in explained.causes if each.saving is not None]
    if worth := list(filter(is_worth_mending, priced))[:3]:
        named = ", ".join(f"{KINDS[each.name].title} {each.saving:.0%}" for each in worth)
        yield f"Mending one cause would save: {named}."
    elif unpriced := [KINDS[each.name].title for each in explained.causes if each.saving is None]:
        yield f"Time is lost to {' and '.join(unpriced)}, but the result does not show how much."
    elif subject.is_reproduced and priced and (priced[0].saving or 0) >= 0.01:
        yield (
            f"No cause stands out. The largest is {KINDS[priced[0].name].title}, with {priced[0].saving:.0%}."
        )
    elif subject.is_reproduced:
        yield "No cause was found that costs even 1% of it."
    if run and run.world_size > 1 and math.isnan(run.phase_seconds()["sync"]):
        yield "Its communication could not be seen."
    error = max(0.001, abs(subject.as_logged.error))
    if not subject.is_reproduced:
        yield f"The replay is {error:.0%} off the measured step, so no cause within the step is named."
    elif abs(subject.replay.stretch - 1) > 0.005 and error > 0.02:
        yield (
            f"The replay is {error:.0%} off the measured step, and within "
            f"{max(0.001, abs(subject.replay.error)):.1%} once its transfers are scaled."
        )
    else:
        yield f"The replay is within {error:.1%} of the measured step."


def _finding(explained: _Explained | None, cause: Cause, is_only: bool) -> str:
    title = KINDS[cause.name].title
    cost = "" if cause.saving is None else f" ({cause.saving:.0%})"
    where = f" in {explained.name}" if explained and not is_only else ""
    return f"{title[0].upper()}{title[1:]}{cost}{where}. {cause.evidence}"


def _next_step(explained: _Explained | None, cause: Cause, is_only: bool, has_comm: bool) -> NextStep:
    run = explained and explained.subject.run
    command = command_for(cause.name, run, has_comm) if run else ""
    words = f"{_finding(explained, cause, is_only)} {cause.change}"
    return NextStep(cause.name, cause.saving or 0, words, command, leads=cause.name == "same_batches")
