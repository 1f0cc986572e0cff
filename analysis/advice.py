"""What to request, and the predictions behind it. It leads a report, and is `mpibench advise`."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from mpibench.advice import plots, prediction_tables, request_tables
from mpibench.advice.answer import Advice, Answer, Outlook, advise
from mpibench.advice.critical_batch import CriticalBatch
from mpibench.advice.question import Question
from mpibench.advice.script import batch_script
from mpibench.report.content import Context, Figure, Row, Section, Table
from mpibench.report.job_series import job_series
from mpibench.results.run import Run
from mpibench.sweep.site import find_site
from mpibench.wording import count, number

ORDER = 0
_KEYS = (
    "recommendations",
    "options",
    "predictions",
    "backtests",
    "declined",
    "critical_batch",
    "independent_jobs",
)


def study(runs: Sequence[Run], context: Context) -> Section | None:
    """Unasked, it speaks only where there is a choice to make, and keeps its tables for the page."""
    asked, question = context.question is not None, context.question or Question()
    advice = advise(runs, context, question, find_site(question.site, {}))
    answers = [each for each in advice.answers if asked or len({o.devices for o in each.options}) > 1]
    batches = [
        request_tables.critical_batch_row(each, found)
        for each, found in advice.batches
        if isinstance(found, CriticalBatch) or (asked and sum(len(line.batches) for line in each.lines) > 1)
    ]
    jobs = _independent_jobs(runs, context)
    if not (asked or answers or batches or jobs):
        return None

    found, listings = [Table(key, "", (), []) for key in _KEYS], []
    for answer in answers:
        if rows := _choices(answer, question):
            found.append(request_tables.answer_table(answer, rows, asked))
            found.append(
                Table("options", "", (), [request_tables.option_row(answer, each) for each in answer.options])
            )
            listings += [
                (f"{answer.name}: the recommended job", row["script"])
                for row in rows
                if row["choice"] == "recommended" and row["script"]
            ]
    for outlook in advice.outlooks:
        found += prediction_tables.outlook_tables(outlook, question.what_if, asked)
    found += [Table("critical_batch", "", (), batches), Table("independent_jobs", "", (), jobs)]

    findings = [request_tables.answer_finding(answer) for answer in answers]
    if question.what_if:
        findings = [f"If so, {finding}" for finding in findings]
        findings += [words for outlook in advice.outlooks if (words := _faster_device(outlook, question))]
    findings += [row["finding"] for row in (*batches, *jobs)]
    findings += prediction_tables.declined_findings(
        [o for o in advice.outlooks if asked or o.series.curve.scaling]
    )
    findings = findings or ["There is no valid training run to advise from."]
    return Section(
        "Advice",
        findings,
        found,
        _figures(advice, answers, question),
        listings=listings[: None if asked else 4],
        most_figures=3,
    )


def _choices(answer: Answer, question: Question) -> list[Row]:
    """Hardware that exists only in a what-if gets no script."""
    return [
        {
            "choice": choice,
            **request_tables.option_row(answer, answer.chosen[choice]),
            "script": None if question.what_if else batch_script(answer.chosen[choice], answer.work),
        }
        for choice in ("recommended", "fastest", "cheapest")
        if choice in answer.chosen
    ]


def _faster_device(outlook: Outlook, question: Question) -> str | None:
    speed, first = question.what_if.device_speed, next(iter(outlook.measured), None)
    if speed == 1 or not (first and first.parts):
        return None
    gain = prediction_tables.prediction_row(outlook.series, first, question.what_if)["gain"]
    share = speed * first.parts["compute"] / (gain * sum(first.parts.values()))
    return (
        f"{prediction_tables.series_name(outlook.series)}: a device of {speed:.3g} times the speed "
        f"makes it {gain:.2f} times as fast on {count(first.workers, 'rank')}, "
        f"as compute is {share:.0%} of today's step."
    )


def _independent_jobs(runs: Sequence[Run], context: Context) -> list[Row]:
    rows: list[Row] = []
    for same_work in job_series(runs, "steady"):
        best, *others = sorted(same_work, key=lambda series: -series.best["jobs_per_hour"])
        if others or len(best.rows) > 1:
            words = (
                f"{best.model}: for many independent trainings, run {best.best['jobs']} a node on "
                f"{best.label}, which finishes {number(best.best['jobs_per_hour'])} such jobs an hour"
            )
            words += "".join(f", against {number(o.best['jobs_per_hour'])} on {o.label}" for o in others[:1])
            rows.append({**best.best, "device": "cuda" if best.on_gpus else "cpu", "finding": f"{words}."})
    return rows


def _figures(advice: Advice, answers: Sequence[Answer], question: Question) -> list[Figure]:
    costs = [
        Figure(
            f"{answer.name}: time against cost for "
            f"{request_tables.option_row(answer, answer.options[0])['work']}. "
            f"Numbers are {request_tables.device_name(answer)}s, and pale bars 90% intervals.",
            partial(plots.draw_time_against_cost, answer),
        )
        for answer in answers
        if len(answer.options) > 1 and answer.options[0].seconds
    ]
    panels = defaultdict(list)
    for outlook in advice.outlooks:
        if any(not each.measured for each in outlook.asked):
            panels[outlook.series.curve.model, outlook.series.curve.over].append(outlook)
    predictions = [
        Figure(
            f"{model}: hollow points are predicted, within a 90% band. A question mark is speculation.",
            partial(plots.draw_predictions, outlooks[start : start + 6], question.what_if),
        )
        for (model, _), outlooks in panels.items()
        for start in range(0, len(outlooks), 6)
    ]
    fits = [
        Figure(
            f"{each.name}: steps to the target, and the critical batch size.",
            partial(plots.draw_critical_batch, found),
        )
        for each, found in advice.batches
        if isinstance(found, CriticalBatch)
    ]
    # The page shows only the first few, so the kinds take turns.
    return [figure for turn in itertools.zip_longest(costs, predictions, fits) for figure in turn if figure]
