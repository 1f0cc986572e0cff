"""Advice as rows and sentences. What is predicted always says so."""

import statistics
from collections.abc import Sequence

from mpibench.advice.answer import Answer, Outlook
from mpibench.advice.critical_batch import CriticalBatch
from mpibench.advice.options import Option
from mpibench.advice.question import WhatIf
from mpibench.advice.series import Prediction, Series
from mpibench.report.content import (
    CLOCK_NAMES,
    Column,
    Row,
    Table,
    filled,
    percent_column,
    text_column,
    whole_column,
)
from mpibench.report.learning import Study
from mpibench.report.statistics import Estimate
from mpibench.wording import count, duration, metric_value, number


def status(prediction: Prediction) -> str:
    return "measured" if prediction.measured else "speculation" if prediction.speculation else "predicted"


def series_name(series: Series) -> str:
    curve = series.curve
    kind = curve.kind if curve.scaling else "weak scaling"
    return ", ".join(
        filter(
            None,
            [
                curve.model,
                kind,
                curve.label.replace("global batch", "from global batch")
                if not curve.scaling
                else curve.label,
            ],
        )
    )


def _identity(series: Series) -> Row:
    known = series.curve.baseline.row()
    shared = {key: known[key] for key in ("model", "dataset", "framework", "sync", "hardware", "batch_size")}
    return {"series": series_name(series), **shared, "over": series.curve.over}


def prediction_row(series: Series, prediction: Prediction, what_if: WhatIf) -> Row:
    """Under a what-if the baseline is changed too, so that efficiency keeps its meaning."""
    curve, workers = series.curve, prediction.workers
    smallest = curve.size(curve.baseline)
    baseline = series.predict(smallest, what_if)
    reference = (
        baseline.seconds_per_sample
        if isinstance(baseline, Prediction)
        else statistics.fmean(curve.baseline.seconds_per_sample)
    )
    throughput = Estimate(1, *prediction.spread).times(1 / prediction.seconds_per_sample)
    speedup = Estimate(1, 1, 1) if workers == smallest else throughput.times(reference)
    counted, batch = curve.baseline.first.counts_samples, series.global_batch_size(workers)
    unchanged = series.predict(workers)
    return {
        **_identity(series),
        **{"workers": workers, "nodes": prediction.nodes, "global_batch_size": batch or None},
        **{"batch_size": batch // (workers if curve.over == "ranks" else curve.baseline.ranks) or None},
        **{"status": status(prediction), "speculation": prediction.speculation},
        **{"low": speedup.low, "high": speedup.high, **speedup.fields("speedup")},
        **speedup.times(smallest / workers).fields("efficiency"),
        **{key: value if counted else None for key, value in throughput.fields("samples_per_second").items()},
        "seconds": None if counted else prediction.seconds_per_sample,
        "step_seconds": prediction.seconds_per_sample * batch if counted and batch else None,
        "parts": prediction.parts,
        "gain": unchanged.seconds_per_sample / prediction.seconds_per_sample
        if what_if and isinstance(unchanged, Prediction)
        else None,
    }


def outlook_tables(outlook: Outlook, what_if: WhatIf, on_terminal: bool) -> list[Table]:
    series = outlook.series
    over, identity = series.curve.over, _identity(series)
    everything = {each.workers: each for each in (*outlook.measured, *outlook.asked)}
    rows = {workers: prediction_row(series, everything[workers], what_if) for workers in sorted(everything)}
    shown = [
        {
            key: value
            for key, value in row.items()
            if row["status"] != "measured" or not key.endswith(("_low", "_high"))
        }
        for row in rows.values()
    ]
    columns = (
        *(whole_column("workers", over), whole_column("nodes", "nodes"), text_column("status", "")),
        *(Column("seconds", "time (s)"), Column("samples_per_second", "samples/s")),
        *(Column("speedup", "speedup", "{:.2f}".format), percent_column("efficiency", "efficiency")),
        Column("gain", "against today", "{:.2f}×".format),
    )
    test = _back_test(series)
    notes = [f"Fitted: {series.method}.", f"Back-test: {test['summary']}.", "In brackets: 90% intervals."]
    if series.per_node and over == "ranks":
        notes.append(f"A node is taken to hold {count(series.per_node, 'rank')} (--ranks-per-node).")
    if any(each.speculation for each in outlook.asked):
        notes.append(
            "Speculation lies beyond eight times the largest measured size, and is never recommended."
        )
    declined = [
        {**identity, "workers": d.workers, "reason": d.reason, "settles": d.settles} for d in outlook.declined
    ]
    title = f"{series_name(series)}: {'what if' if what_if else 'measured and predicted'}"
    clock = CLOCK_NAMES[series.curve.baseline.clock]
    return [
        Table(
            "",
            f"{title}; {clock}",
            filled(columns, shown),
            shown if outlook.asked or what_if else [],
            notes,
            on_terminal,
        ),
        Table("predictions", "", (), [rows[each.workers] for each in outlook.asked]),
        Table("backtests", "", (), [{**identity, "method": series.method, **test}]),
        Table("declined", "", (), declined),
    ]


def _back_test(series: Series) -> Row:
    tested, error = series.back_test, series.back_test_error
    if tested is None or error is None:
        return {
            "workers": None,
            "error": None,
            "covered": None,
            "summary": "none, as too few sizes would be left",
        }
    slow, fast = tested.spread
    covered = slow <= 1 / (1 + error) <= fast
    summary = (
        f"without its {tested.workers} {series.curve.over}, it predicts their speed {abs(error):.1%} too "
        f"{'high' if error > 0 else 'low'}, {'inside' if covered else 'outside'} its interval"
        + "; nothing else was measured across nodes, so it would have declined"
        * series.back_test_was_blind
    )
    return {"workers": tested.workers, "error": error, "covered": covered, "summary": summary}


def declined_findings(outlooks: Sequence[Outlook]) -> list[str]:
    """One sentence for each reason, however many series share it."""
    causes: dict[tuple[str, str | None], dict[str, list[int]]] = {}
    for outlook in outlooks:
        for each in outlook.declined:
            causes.setdefault((each.reason, each.settles), {}).setdefault(
                series_name(outlook.series), []
            ).append(each.workers)
    findings = []
    for (reason, settles), series in causes.items():
        (name, sizes), more = next(iter(series.items())), len(series) - 1
        where = f"{name}{f', and {more} more series' * bool(more)}"
        cure = f" The cheapest run that would settle it is {settles}." if settles else ""
        findings.append(f"No prediction at {', '.join(map(str, sizes))} for {where}: {reason}.{cure}")
    return findings


def critical_batch_row(study: Study, found: CriticalBatch | str) -> Row:
    row = {"model": study.example.model, "study": study.name, "budget": study.budget, "target": study.target}
    if isinstance(found, str):
        return {
            **row,
            "critical_batch_size": None,
            "low": None,
            "high": None,
            "finding": f"{study.name}: no critical batch size, as {found}.",
        }
    fit, metric = found.fit, study.example.metric
    if fit.low and fit.high:
        words = (
            f"is {fit.critical:,.0f} ({fit.low:,.0f} to {fit.high:,.0f}, at 90%). There it takes twice the "
            f"fewest samples, and twice the fewest steps, which are {fit.fewest_steps:,.0f}"
        )
    elif fit.low:
        words = f"is above {fit.low:,.0f}; larger batches would settle it"
    else:
        words = (
            f"is below {fit.high:,.0f}; smaller batches would settle it"
            if fit.high
            else "cannot be told from these runs"
        )
    missed = f" No rule reached it at batch {', '.join(map(str, found.missed))}." * bool(found.missed)
    bounded, goal = fit.low and fit.high, f"{metric} {metric_value(metric, study.target)}"
    return {
        **row,
        **{"critical_batch_size": fit.critical if bounded else None, "low": fit.low, "high": fit.high},
        **{"fewest_steps": fit.fewest_steps if bounded else None, "batch_sizes": list(found.steps)},
        "finding": f"{study.name}: for {goal}, the critical batch size {words}.{missed}",
    }


def option_row(answer: Answer, option: Option) -> Row:
    run = option.series.curve.baseline.first
    seconds, hours = (Estimate(*each) if each else None for each in (option.seconds, option.hours))
    return {
        **{"training": answer.name, "model": run.model, "work": answer.work.describe(run)},
        **{"status": status(option.prediction), "ranks": option.ranks, "nodes": option.prediction.nodes},
        "threads": option.threads if not run.reported or run.reported.threads else None,
        "batch_size": option.global_batch_size // option.ranks or None,
        **{"global_batch_size": option.global_batch_size or None, "learning_rate": option.learning_rate},
        **{"epochs": option.epochs if option.seconds else None, "efficiency": option.efficiency},
        **(seconds.fields("seconds") if seconds else {"seconds": None}),
        **(hours.fields("device_hours") if hours else {"device_hours": None}),
        "joules": option.joules,
    }


def device_name(answer: Answer) -> str:
    run = answer.options[0].series.curve.baseline.first
    return "GPU" if run.on_gpus else "core" if not run.reported or run.reported.threads else "device"


def answer_table(answer: Answer, rows: Sequence[Row], on_terminal: bool) -> Table:
    columns = (
        *(text_column("choice", ""), text_column("status", "")),
        *(whole_column(key, key) for key in ("ranks", "nodes", "threads")),
        *(whole_column("batch_size", "batch a rank"), Column("learning_rate", "rate", "{:.4g}".format)),
        *(Column("seconds", "wall time", duration), Column("device_hours", f"{device_name(answer)}-hours")),
        *(
            Column("joules", "GPU energy (kWh)", lambda joules: number(joules / 3.6e6)),
            percent_column("efficiency", "efficiency"),
        ),
    )
    notes = ["Wall time is the whole process, with a 90% interval."] * bool(rows[0]["seconds"])
    notes += ["For times and costs, give --epoch-size and --epochs."] * (not rows[0]["seconds"])
    if not answer.work.learning and len({option.global_batch_size for option in answer.options}) > 1:
        notes.append(
            "A larger batch may learn less from the same samples; a batch sweep would tell how much."
        )
    return Table(
        "recommendations",
        f"{answer.name}: what to request for {rows[0]['work']}",
        filled(columns, rows),
        rows,
        notes,
        on_terminal,
    )


def answer_finding(answer: Answer) -> str:
    if "recommended" not in answer.chosen:
        return f"{answer.name}: no recommendation, as {answer.reason}."
    row = option_row(answer, answer.chosen["recommended"])
    where = count(row["ranks"], "rank") + (
        f" of {row['threads']} threads" if (row["threads"] or 1) > 1 else ""
    )
    where += f" on {count(row['nodes'], 'node')}" if row["nodes"] else ""
    where += f", at batch {row['batch_size']} a rank" if row["batch_size"] else ""
    where += f" and rate {row['learning_rate']:.3g}" if row["learning_rate"] else ""
    cost = ""
    if row["seconds"]:
        time = Column("seconds", "", duration).cell(row)
        cost = f" That takes {time} and {number(row['device_hours'])} {device_name(answer)}-hours."
    only = " No other size is known." * (len(answer.options) == 1)
    reason = f", {answer.reason}" * (not only)
    return f"{answer.name}: for {row['work']}, request {where} (a {row['status']} size){reason}.{cost}{only}"
