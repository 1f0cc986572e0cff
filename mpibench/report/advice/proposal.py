"""The evidence of scaling that an allocation proposal needs: a table, a figure, and the method."""

from collections.abc import Sequence
from functools import partial

from mpibench.advice.candidates import Option, options_of
from mpibench.advice.recommendation import Advice, Forecast, Recommendation
from mpibench.base.formatting import count, listed, period
from mpibench.base.units import duration
from mpibench.config.question import NO_CHANGE
from mpibench.prediction.series import Series
from mpibench.render.content import Column, Document, Figure, Row, Table, filled
from mpibench.report.advice.plots import draw_predictions, draw_throughput
from mpibench.report.advice.predictions import (
    back_test_summary,
    back_test_warning,
    prediction_row,
    series_name,
)
from mpibench.report.advice.request_text import request_paragraphs
from mpibench.report.advice.requests import option_row
from mpibench.results.run import Run
from mpibench.runs.noise import shared_cores

_MOST_CURVES = 12
_UNNAMED_SOFTWARE = ("h5py", "system", "numpy")


def proposal(advice: Advice, states_request: bool) -> Document | None:
    """Returns a part for each curve that has a baseline and a further size, or that the request rests on."""
    parts = []
    for recommendation in (each for each in advice.recommendations if not each.doubted):
        job = recommendation.choice.chosen.get("recommended") if states_request else None
        opening = request_paragraphs(recommendation) if states_request else []
        for forecast in sorted(
            recommendation.forecasts, key=lambda each: not (job and each.series is job.series)
        ):
            rows = _rows(recommendation, forecast)
            if (forecast.series.has_baseline and len(rows) > 1) or (
                rows and job and forecast.series is job.series
            ):
                paragraphs, table, figure = _part(recommendation, forecast, rows)
                parts.append(([*opening, *paragraphs], table, figure))
                opening = []
    title = "Resource request and scaling" if states_request else "Code performance and scaling"
    return Document("proposal", title, parts[:_MOST_CURVES]) if parts else None


def _rows(recommendation: Recommendation, forecast: Forecast) -> list[Row]:
    series, rows = forecast.series, list[Row]()
    for workers, prediction in sorted(
        {each.workers: each for each in (*forecast.asked, *forecast.measured)}.items()
    ):
        options: list[Option] = []
        if recommendation.options:
            job = recommendation.choice.job
            options = options_of(
                [(series, prediction)], recommendation.work, recommendation.safe, job.ranks if job else None
            )[0]
        if options or prediction.measured:
            speed = prediction_row(series, prediction, NO_CHANGE)
            row = option_row(recommendation, options[0]) if options else {}
            row = {
                key: value
                for key, value in row.items()
                if key.startswith(("seconds", "node_hours", "device_hours"))
            }
            row |= {
                key: value
                for key, value in speed.items()
                if key.startswith(("speedup", "samples_per", "efficiency"))
            }
            point = series.nearest(workers)
            rows.append(
                {
                    key: speed[key]
                    for key in ("series", "status", "nodes", "global_batch_size", "step_seconds")
                }
                | {"ranks": workers if series.curve.over == "ranks" else point.ranks}
                | {"devices": options[0].devices if options else None}
                | {"ideal_speedup": workers / series.curve.size(series.curve.baseline)}
                | {"peak_memory_bytes": options[0].peak_memory_bytes if options else point.peak_memory_bytes}
                # The spread of the next launch is not what a reader takes a measured value's interval for.
                | {
                    k: None if prediction.measured and k.endswith(("_low", "_high")) else v
                    for k, v in row.items()
                }
            )
    return rows


def _part(
    recommendation: Recommendation, forecast: Forecast, rows: Sequence[Row]
) -> tuple[list[str], Table, Figure]:
    series, run = forecast.series, forecast.series.curve.baseline.first
    device = recommendation.options[0].device_name if recommendation.options else "device"
    columns: Sequence[Column] = (
        *(Column.whole("nodes"), Column.whole("devices", f"{device}s"), Column.whole("ranks")),
        Column("samples_per_second", "samples/s", intervals=False),
        Column("seconds", "wall time", duration, intervals=False),
        Column("speedup", "speedup", "{:.2f}".format),
        Column("ideal_speedup", "ideal", "{:g}".format),
        Column("efficiency", "efficiency", "{:.0%}".format, intervals=False),
        Column.gigabytes("peak_memory_bytes", "memory per rank"),
        Column("node_hours", "node-hours"),
        Column.text("status", "basis"),
    )
    notes = [f"The wall time and the node-hours are for {recommendation.work.describe(run)}."] * bool(
        rows[0].get("seconds")
    )
    paragraphs = [_method(forecast)]
    if predicted := any(row["status"] != "measured" for row in rows):
        notes.append(
            "Rows marked as predicted or speculation were not measured. Their brackets show 90% intervals."
        )
        paragraphs.append(_prediction_method(series))
    if series.back_test:
        paragraphs.append(f"Back-test of the predictions: {back_test_summary(series)}.")
    if not series.trusted and not predicted:
        notes.append(f"No size is predicted, because {series.back_test_miss}.")
    elif series.failed_back_test and predicted:
        notes.append(back_test_warning(series))
    paragraphs += _reservations(forecast)
    shown = [
        each
        for each in forecast.asked
        if each.workers / series.curve.size(series.curve.baseline) in {row["ideal_speedup"] for row in rows}
    ]
    caption = f"{series_name(series)}. Filled points are measured."
    caption += " Hollow points are predicted, and the band is their 90% interval." * predicted
    if any(row["status"] == "speculation" for row in rows):
        caption += " A question mark shows speculation."
    figure = Figure(
        caption, partial(draw_predictions, [Forecast(series, forecast.measured, shown, ())], NO_CHANGE)
    )
    if not series.has_baseline:
        columns = tuple(
            each for each in columns if each.key not in ("speedup", "ideal_speedup", "efficiency")
        )
        caption = f"{series_name(series)}: the throughput. Hollow points are predicted, with 90% intervals."
        figure = Figure(caption, partial(draw_throughput, rows))
    return paragraphs, Table("", series_name(series), filled(columns, rows), rows, notes), figure


def _prediction_method(series: Series) -> str:
    if not series.step_model:
        return f"The predictions extend the measured curve by {series.method}."
    links = series.step_model.describe_links()
    source = "the time that it took in the measured trainings"
    if links:
        source = f"a benchmark of the links, which gave {', and '.join(links)}"
    return (
        "Each prediction replays a measured training step at the larger size. The computation takes as long "
        f"as was measured. The time of the communication is calculated from {source}."
    )


def _reservations(forecast: Forecast) -> list[str]:
    """Returns what a reviewer must know of how the measurements went."""
    series = forecast.series
    runs = [run for point in series.curve.points for run in point.runs]
    found = []
    if busy := sum(bool(run.measured_steps and shared_cores(run)) for run in runs):
        found.append(
            f"The nodes were busy: other processes used the ranks' CPUs in {busy} of "
            f"{count(len(runs), 'launch')}."
        )
    if any(run.scheduler.exclusive is False for run in runs):
        found.append("The nodes were shared with other jobs.")
    if failed := series.attempts.failed:
        ranks = listed(*sorted({each.ranks for each in failed}))
        found.append(
            f"{count(len(failed), 'launch')} of this training failed, at these rank counts: {ranks}."
        )
    return [" ".join(found)] if found else []


def _method(forecast: Forecast) -> str:
    curve = forecast.series.curve
    runs: list[Run] = [run for point in curve.points for run in point.runs]
    run, repeats = runs[0], sorted({len(point.runs) for point in curve.points})
    if run.reported:
        return f"The times of {curve.model} are as the table {run.path and run.path.name} reports them."
    dataset = run.settings.dataset
    precision = run.precision
    setup = listed(run.framework, f"gradient exchange {run.sync}", precision, dataset and f"{dataset} data")
    where = " on the cluster ".join(filter(None, [run.hardware_name, run.scheduler.cluster]))
    how = "run" if run.is_command else f"trained with data parallelism ({setup})"
    if run.is_rehearsal:
        return (
            f"{curve.model} was rehearsed on {where}: one process ran as a rank of {run.world_size:,}, and "
            "the time of its communication is predicted. No job of that size was run."
        )
    if not run.is_data_parallel:
        how = (
            f"trained in a parallel layout with {count(run.shape.data_ranks, 'replica')} at the smallest "
            f"size ({setup})"
        )
    days = period(each.started for each in runs)
    words = f"{curve.model} was {how} on {where}. "
    if days:
        words += f"The measurements are from {days}. "
    launches = f"{repeats[0]} to " * (len(repeats) > 1) + count(repeats[-1], "launch")
    words += f"Each measured size is the mean of {launches}"
    if run.measured_steps:
        steps = count(min(each.measured_steps for each in runs), "step")
        words += (
            f", each of at least {steps} after a warm-up, timed on the slowest rank. Speedup and efficiency "
            "compare this steady-state throughput with that of the smallest size. The wall time is "
            "calculated from it, and adds the measured start-up and the evaluations"
        )
    words += ". The network is paced: its layers wait instead of computing" * ("paced" in run.flags)
    versions = (
        v if name == "mpi" else f"{name} {v}"
        for name, v in run.software.items()
        if name not in _UNNAMED_SOFTWARE
    )
    return f"{words}. The software was {', '.join(versions)}."
