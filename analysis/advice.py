"""What to request, and the predictions behind it. It leads a report, and is `mpibench advise`."""

import itertools
from collections.abc import Sequence
from functools import partial

from mpibench.advice.job_script.script import job_script
from mpibench.advice.recommendation import Advice, Forecast, Recommendation, advise
from mpibench.base.formatting import count, number
from mpibench.base.grouping import group_by, in_parts
from mpibench.config.question import Question
from mpibench.config.registry import ANY_GPU
from mpibench.prediction.batch_size.critical import CriticalBatch
from mpibench.render.content import Answer, Figure, Row, Section, Table
from mpibench.report.advice import plots
from mpibench.report.advice import predictions as prediction_tables
from mpibench.report.advice import requests as request_tables
from mpibench.report.advice.proposal import proposal
from mpibench.results.rounds import round_began
from mpibench.results.run import Run
from mpibench.runs.context import Context
from mpibench.runs.job_series import job_series
from mpibench.schedulers.site import find_site

ORDER = 0
_KEYS = ["recommendations", "options", "predictions", "backtests", "declined"]  # in JSON even when empty


def study(context: Context) -> Section | None:
    """Unasked, it speaks only where there is a choice to make, and keeps its tables for the page."""
    asked, question = context.question is not None, context.question or Question(site=context.site)
    advice = advise(context, question, find_site(question.site, {}))
    recommendations = [
        each
        for each in advice.recommendations
        if asked or each.doubted or len({o.devices for o in each.options}) > 1
    ]
    batches = [
        request_tables.critical_batch_row(each, found)
        for each, found in advice.batches
        if isinstance(found, CriticalBatch) or (asked and sum(len(line.batches) for line in each.lines) > 1)
    ]
    jobs = _independent_jobs(context.runs)
    if not (asked or recommendations or batches or jobs):
        return None

    found, listings = [Table.json_only(key) for key in _KEYS], []
    for recommendation in recommendations:
        if rows := _choices(recommendation, question):
            found.append(request_tables.recommendation_table(recommendation, rows, asked))
            found.append(Table.json_only("recommendations", rows))
        if same_batch := request_tables.same_batch_table(recommendation, asked):
            found.append(same_batch)
        options = [request_tables.option_row(recommendation, each) for each in recommendation.options]
        found.append(Table.json_only("options", options))
        if (job := recommendation.choice.job) and not question.what_if:
            kind = (
                "the smallest job, until more is known"
                if recommendation.choice.fallback
                else "the recommended job"
            )
            listings.append((f"{recommendation.name}: {kind}", job_script(job, recommendation.work)))
    for forecast in advice.forecasts:
        found += prediction_tables.forecast_tables(forecast, question.what_if, asked)
    found += [Table.json_only("critical_batch", batches), Table.json_only("independent_jobs", jobs)]

    findings = [request_tables.recommendation_finding(recommendation) for recommendation in recommendations]
    if question.what_if:
        findings = [f"With the changed hardware, {finding}" for finding in findings]
        findings += [words for forecast in advice.forecasts if (words := _faster_device(forecast, question))]
    wanted = [
        each for each in advice.forecasts if question.predict_at or (asked and each.series.is_rehearsed)
    ]
    for forecast in wanted:
        findings += prediction_tables.prediction_findings(forecast, question.what_if)
    for each in recommendations:
        findings += request_tables.left_out_findings(each) if asked or not each.choice.chosen else []
    findings += [words for each in recommendations for words in each.memory_findings if asked]
    findings += [row["finding"] for row in (*batches, *jobs)]
    findings += prediction_tables.declined_findings(
        [each for each in advice.forecasts if (asked or each.series.curve.scaling) and not _is_said(each)]
    )
    if not (findings or (context.comms and question.predict_at)):
        findings = ["There is no advice, because the results contain no valid training run."]
        findings += ["With --predict-at, links alone give the times of collectives."] * bool(context.comms)
    figures = _figures(advice, recommendations, question)
    main = context.main_curve and context.main_curve.baseline.training
    first = sorted(recommendations, key=lambda each: each.forecasts[0].series.curve.baseline.training != main)
    answers = [
        Answer(30, "What should I request?", request_tables.short_recommendation(each))
        for each in first[:1]
        if asked or each.doubted or _is_a_choice(each)
    ]
    for forecast in wanted[:1]:
        sentences = prediction_tables.prediction_findings(forecast, question.what_if)
        answers += [
            Answer(10, "How well will it scale?", each, next(iter(figures[1:] or figures), None))
            for each in sentences
        ]
    return Section(
        "Advice",
        findings,
        found,
        figures,
        most_figures=3,
        listings=listings[: None if asked else 4],
        answers=answers,
        subject=context.subject,
        document=lambda: None if question.what_if else proposal(advice, asked),
    )


def _is_said(forecast: Forecast) -> bool:
    """The study of rehearsals says why a rehearsed size has no prediction."""
    series = forecast.series
    return series.is_rehearsed and all(each.workers == series.largest for each in forecast.declined)


def _is_a_choice(recommendation: Recommendation) -> bool:
    """The sizes of a repeated check were not chosen to find the best one."""
    paths = (option.point.first.path for option in recommendation.options)
    is_check = any(path and round_began(path.parent) for path in paths)
    return (
        len({option.devices for option in recommendation.options if option.efficiency}) > 1 and not is_check
    )


def _choices(recommendation: Recommendation, question: Question) -> list[Row]:
    """Hardware that exists only in a what-if gets no script."""
    rows: list[Row] = []
    for choice in ("recommended", "fastest", "cheapest"):
        if option := recommendation.choice.chosen.get(choice):
            script = None if question.what_if else job_script(option, recommendation.work)
            rows.append(
                {"choice": choice, **request_tables.option_row(recommendation, option), "script": script}
            )
    return rows


def _faster_device(forecast: Forecast, question: Question) -> str | None:
    speed, first = question.what_if.device_speed, next(iter(forecast.measured), None)
    if speed == 1 or not (first and first.parts):
        return None
    gain = prediction_tables.prediction_row(forecast.series, first, question.what_if)["gain"]
    share = speed * first.parts["compute"] / (gain * sum(first.parts.values()))
    return (
        f"{prediction_tables.series_name(forecast.series)}: a device with {speed:.3g} times the speed "
        f"makes training {gain:.2f} times as fast on {count(first.workers, 'rank')}, because compute "
        f"is {share:.0%} of the measured step."
    )


def _independent_jobs(runs: Sequence[Run]) -> list[Row]:
    rows: list[Row] = []
    for same_work in job_series(runs, "steady"):
        best, *others = sorted(same_work, key=lambda series: -series.best["jobs_per_hour"])
        if others or len(best.rows) > 1:
            words = (
                f"{best.model}: for many independent trainings, run {best.best['jobs']} jobs per node on "
                f"{best.label}. This finishes {number(best.best['jobs_per_hour'])} jobs per hour"
            )
            words += "".join(
                f", compared with at most {number(o.best['jobs_per_hour'])} on {o.label}" for o in others[:1]
            )
            rows.append({**best.best, "device": ANY_GPU if best.on_gpus else "cpu", "finding": f"{words}."})
    return rows


def _figures(advice: Advice, recommendations: Sequence[Recommendation], question: Question) -> list[Figure]:
    costs = [
        Figure(
            f"{recommendation.name}: time against cost for "
            f"{request_tables.option_row(recommendation, recommendation.options[0])['work']}. Labels "
            f"give the number of {request_tables.device_name(recommendation)}s. Pale bars are 90% "
            "intervals.",
            partial(plots.draw_time_against_cost, recommendation),
        )
        for recommendation in recommendations
        if sum(bool(each.seconds and not each.obstacle) for each in recommendation.options) > 1
    ]
    shown = [
        f for f in advice.forecasts if f.series.has_baseline and not all(each.measured for each in f.asked)
    ]
    panels = group_by(shown, lambda forecast: (forecast.series.curve.model, forecast.series.curve.over))
    predictions = [
        Figure(
            f"{model}: measured and predicted scaling. Hollow points are predictions, and the band is their "
            "90% interval. A question mark shows a size that is too far from the measured ones to trust.",
            partial(plots.draw_predictions, part, question.what_if),
        )
        for (model, _), forecasts in panels.items()
        for part in in_parts(forecasts, 6)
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
