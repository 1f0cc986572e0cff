"""Predictions as rows and sentences. What is predicted always says so."""

import statistics
from collections.abc import Sequence

from mpibench.advice.recommendation import Forecast
from mpibench.base.formatting import count, listed, number
from mpibench.config.question import WhatIf
from mpibench.prediction.estimate import Prediction
from mpibench.prediction.extrapolation import predict
from mpibench.prediction.next_measurement import next_measurements
from mpibench.prediction.series import Series
from mpibench.render.content import Column, Row, Table, filled
from mpibench.runs.context import CLOCK_NAMES
from mpibench.runs.statistics import Estimate


def status(prediction: Prediction) -> str:
    return "measured" if prediction.measured else "speculation" if prediction.speculation else "predicted"


def series_name(series: Series) -> str:
    curve = series.curve
    kind = curve.kind if curve.scaling else "weak scaling"
    start = "global batch size" if curve.scaling else "from global batch size"
    return listed(curve.model, kind, curve.label.replace("global batch size", start))


def _first_cells(series: Series) -> Row:
    known = series.curve.baseline.row()
    shared = {key: known[key] for key in ("model", "dataset", "framework", "sync", "hardware", "batch_size")}
    return {"series": series_name(series), **shared, "over": series.curve.over}


def prediction_row(series: Series, prediction: Prediction, what_if: WhatIf) -> Row:
    """Under a what-if the baseline is changed too, so that efficiency keeps its meaning."""
    curve, workers = series.curve, prediction.workers
    smallest = curve.size(curve.baseline)
    baseline = predict(series, smallest, what_if)
    reference = (
        baseline.seconds_per_sample
        if isinstance(baseline, Prediction)
        else statistics.fmean(curve.baseline.seconds_per_sample)
    )
    throughput = Estimate(1, *prediction.spread).times(1 / prediction.seconds_per_sample)
    speedup = Estimate(1, 1, 1) if workers == smallest else throughput.times(reference)
    counted, batch = curve.baseline.first.counts_samples, series.global_batch_size(workers)
    step = Estimate(1, *(1 / each for each in prediction.spread[::-1])).times(
        prediction.seconds_per_sample * batch
    )
    unchanged, efficiency = predict(series, workers), speedup.times(smallest / workers).fields("efficiency")
    return {
        **_first_cells(series),
        **{"workers": workers, "nodes": prediction.nodes, "global_batch_size": batch or None},
        "batch_size": series.shape(workers, batch).batch_size or None,
        "status": status(prediction),
        **{"low": speedup.low, "high": speedup.high, **speedup.fields("speedup")},
        **(efficiency if series.has_baseline else dict.fromkeys(efficiency)),
        **{key: value if counted else None for key, value in throughput.fields("samples_per_second").items()},
        "seconds": None if counted else prediction.seconds_per_sample,
        **(step.fields("step_seconds") if curve.baseline.first.has_step_time else {"step_seconds": None}),
        "parts": prediction.parts,
        "gain": unchanged.seconds_per_sample / prediction.seconds_per_sample
        if what_if and isinstance(unchanged, Prediction)
        else None,
    }


def forecast_tables(forecast: Forecast, what_if: WhatIf, on_terminal: bool) -> list[Table]:
    series = forecast.series
    over, identity = series.curve.over, _first_cells(series)
    everything = {each.workers: each for each in (*forecast.measured, *forecast.asked)}
    rows = {workers: prediction_row(series, everything[workers], what_if) for workers in sorted(everything)}
    shown = [
        {k: v for k, v in row.items() if row["status"] != "measured" or not k.endswith(("_low", "_high"))}
        for row in rows.values()
    ]
    columns: tuple[Column, ...] = (
        Column.whole("workers", over),
        Column.whole("nodes"),
        Column.text("status", ""),
        Column("seconds", "time (s)"),
        Column("samples_per_second", "samples/s"),
        Column("speedup", "speedup", "{:.2f}".format),
        Column.percent("efficiency"),
        Column("gain", "gain from the change", "{:.2f}×".format),
    )
    if not series.has_baseline and len(rows) == 1:
        columns = tuple(each for each in columns if each.key != "speedup")
    test = _back_test(series)
    notes = [f"Method: {series.method}.", f"Back-test: {test['summary']}.", "Brackets show 90% intervals."]
    if not (series.has_baseline or series.is_rehearsed):
        notes.append(f"There is no efficiency, because no run on fewer than {series.largest} ranks is known.")
    if series.failed_back_test or not series.trusted:
        notes.append(back_test_warning(series))
    if series.per_node and over == "ranks":
        notes.append(f"A node is assumed to hold {count(series.per_node, 'rank')} (--ranks-per-node).")
    if any(each.speculation for each in forecast.asked):
        notes.append(
            "A size beyond eight times the largest measured size is marked as speculation, and is "
            "never recommended."
        )
    declined = [
        {**identity, "workers": d.workers, "reason": d.reason, "settles": d.settles}
        for d in forecast.declined
    ]
    title = f"{series_name(series)}: {'what if' if what_if else 'measured and predicted'}"
    clock = CLOCK_NAMES[series.curve.baseline.clock]
    visible = shown if forecast.asked or what_if else []
    return [
        Table("", f"{title}; {clock}", filled(columns, shown), visible, notes, on_terminal),
        Table.json_only("predictions", [rows[each.workers] for each in forecast.asked]),
        Table.json_only("backtests", [{**identity, "method": series.method, **test}]),
        Table.json_only("declined", declined),
        Table.json_only("next_measurements", _next_rows(forecast)),
    ]


def _next_rows(forecast: Forecast) -> list[Row]:
    """Returns the next measurements for the largest size that was asked for.

    The ends are factors on its predicted speed.
    """
    return [
        {**_first_cells(forecast.series), "workers": prediction.workers, "measurement": each.what}
        | dict(zip(("low", "high"), each.spread, strict=True))
        for prediction in sorted(forecast.asked, key=lambda each: each.workers)[-1:]
        for each in next_measurements(forecast.series, prediction)
    ]


def prediction_findings(forecast: Forecast, what_if: WhatIf) -> list[str]:
    """Returns the findings on the largest size that was asked for."""
    if not (asked := [each for each in forecast.asked if not each.measured]):
        return []
    series, prediction = forecast.series, max(asked, key=lambda each: each.workers)
    row = prediction_row(series, prediction, what_if)
    where = count(prediction.workers, series.curve.over[:-1])
    where += f" on {count(prediction.nodes, 'node')}" if prediction.nodes else ""
    step = f", and a step takes {number(1000 * row['step_seconds'])} ms" if row["step_seconds"] else ""
    predicted = f"efficiency is {Column.percent('efficiency').cell(row)}"
    if not series.has_baseline:
        speedup = Column("speedup", "", "{:.2f}".format).cell(row)
        predicted = f"speed is {speedup} times that of {series.largest} ranks"
    if series.is_rehearsed and prediction.parts:
        waiting = prediction.parts["communication"] / sum(prediction.parts.values())
        predicted = f"throughput is {Column('samples_per_second', '').cell(row)} samples/s"
        step += f", of which {waiting:.0%} is exposed communication"
    words = f"{series_name(series)}: on {where}, the predicted {predicted}{step}."
    if series.failed_back_test or not series.trusted:
        words += f" {back_test_warning(series)}"
    for best in next_measurements(series, prediction)[:1]:
        now, then = (f"{slow - 1:+.0%} to {fast - 1:+.0%}" for slow, fast in (prediction.spread, best.spread))
        words += f" The measurement that would narrow this most is {best.what}: from {now} to about {then}."
    return [words]


def back_test_warning(series: Series) -> str:
    outcome = "The intervals were widened to allow for such a miss"
    if not series.trusted:
        outcome = "No prediction from this series is recommended"
    return f"{outcome}, because {series.back_test_miss}."


def back_test_summary(series: Series) -> str:
    return str(_back_test(series)["summary"])


def _back_test(series: Series) -> Row:
    tested, error = series.back_test, series.back_test_error
    if tested is None or error is None:
        summary = "not possible, because too few sizes were measured"
        return {"workers": None, "error": None, "covered": None, "summary": summary}
    covered = series.back_test_held
    summary = (
        f"from the smaller sizes, the speed on {tested.workers} {series.curve.over} is predicted "
        f"{abs(error):.1%} too {'high' if error > 0 else 'low'}. The measured speed is "
        f"{'inside' if covered else 'outside'} the interval"
    )
    if series.back_test_was_blind:
        summary += ". No smaller run crossed nodes, so mpibench would have declined to make this prediction"
    return {"workers": tested.workers, "error": error, "covered": covered, "summary": summary}


def declined_findings(forecasts: Sequence[Forecast]) -> list[str]:
    """Returns one sentence for each reason, however many series share it."""
    causes: dict[tuple[str, str | None, str], dict[str, list[int]]] = {}
    for forecast in forecasts:
        for each in forecast.declined:
            series = causes.setdefault((each.reason, each.settles, forecast.series.curve.over), {})
            series.setdefault(series_name(forecast.series), []).append(each.workers)
    findings = []
    for (reason, settles, over), series in causes.items():
        (name, sizes), more = next(iter(series.items())), len(series) - 1
        where = f"{name}{f', and {more} more series' * bool(more)}"
        cure = f" The cheapest way to get a prediction is {settles}." if settles else ""
        findings.append(f"No prediction at {listed(*sizes)} {over} for {where}: {reason}.{cure}")
    return findings
