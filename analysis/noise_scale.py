"""The gradient noise scale of each run that measured it, over the course of its training."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from mpibench.base.formatting import count
from mpibench.base.grouping import in_parts
from mpibench.config.identity import Identity
from mpibench.render.content import Answer, Column, Figure, Row, Section, Table
from mpibench.render.plots import legend_below, logarithmic_y, plot_rows
from mpibench.results import noise_scale
from mpibench.results.arrays import GradientNorms
from mpibench.results.noise_scale import NoiseScale, rounded
from mpibench.results.run import Run
from mpibench.runs.context import Context
from mpibench.runs.learning import recipe_labels, recipe_of

ORDER = 21
_MOST_FINDINGS = 6
_NOISE_SCALE = Column("noise_scale", "noise scale (samples)", rounded)
_NOTE = (
    "Brackets show 90% intervals. The mean noise scale, weighted by the progress of each step, is only a "
    "lower bound for the critical batch size. Momentum, Adam and a longer training allow larger batches."
)


def study(context: Context) -> Section | None:
    probed = [
        (run, run.gradient_norms) for run in context.runs if run.gradient_norms and not run.invalidating_flags
    ]
    if not probed:
        return None
    keys = [
        Identity(
            recipe_of(run), {name: str(run.settings.get(name)) for name in ("seed", "dataset", "lr_scaling")}
        )
        for run, _ in probed
    ]
    labels = recipe_labels(keys)
    rows, courses = [], []
    for (run, norms), key in zip(probed, keys, strict=True):
        where = f"global batch size {run.global_batch_size} on {count(run.world_size, 'rank')}"
        rows.append(_row(run, norms, ", ".join([run.model, *labels[key], where])))
        courses.append([_stretch(rows[-1], each) for each in noise_scale.stretches(norms) if len(each.step)])
    columns = [
        Column.text("setting"),
        Column.whole("steps"),
        _NOISE_SCALE,
        Column("critical_batch_size", "critical batch size, at least", rounded),
    ]
    tables = [Table("noise_scale", "Gradient noise scale", columns, rows, [_NOTE])]
    over_time = [row for course in courses for row in course]
    columns = [
        Column.text("setting"),
        Column.whole("first_step", "from step"),
        Column.whole("last_step", "to step"),
        _NOISE_SCALE,
    ]
    tables.append(
        Table("noise_scale_course", "Noise scale over the training", columns, over_time, (), len(rows) == 1)
    )
    drawn = [course for course in courses if sum(bool(row["noise_scale"]) for row in course) > 1]
    caption = "The gradient noise scale over the course of training. Bars are 90% intervals."
    figures = [Figure(caption, partial(_draw, part)) for part in in_parts(drawn, 6)]
    findings = [_finding(*pair) for pair in zip(rows[:_MOST_FINDINGS], courses, strict=False)]
    answer = Answer(8, "How large a batch is useful?", findings[0], next(iter(figures), None))
    return Section("Gradient noise scale", findings, tables, figures, answers=[answer])


def _estimate(norms: GradientNorms) -> Row:
    found = noise_scale.estimate(norms)
    values = (found.value, found.low, found.high) if isinstance(found, NoiseScale) else (None,) * 3
    row = dict(zip(("noise_scale", "noise_scale_low", "noise_scale_high"), values, strict=True))
    return {**row, "probes": len(norms.step), "reason": found if isinstance(found, str) else None}


def _row(run: Run, norms: GradientNorms, setting: str) -> Row:
    return {
        **{"model": run.model, "setting": setting, "dataset": run.settings.dataset, "file": run.name},
        **{
            "ranks": run.world_size,
            "global_batch_size": run.global_batch_size,
            "steps": len(run.steps.warmup),
        },
        **_estimate(norms),
        "critical_batch_size": noise_scale.critical_batch_size(norms),
    }


def _stretch(row: Row, norms: GradientNorms) -> Row:
    return {
        **{key: row[key] for key in ("model", "setting", "file")},
        **{"first_step": int(norms.step[0]), "last_step": int(norms.step[-1])},
        "samples_seen": float(norms.step.mean() * row["global_batch_size"]),
        **_estimate(norms),
    }


def _finding(row: Row, course: Sequence[Row]) -> str:
    if row["reason"]:
        return f"{row['setting']}: no noise scale ({row['reason']})."
    whole = NoiseScale(row["noise_scale"], row["noise_scale_low"], row["noise_scale_high"])
    words = f"{row['setting']}: the gradient noise scale is {whole}."
    if len(known := [each for each in course if each["noise_scale"]]) > 1:
        first, last = (
            f"{rounded(each['noise_scale'])} up to step {each['last_step']:,}"
            for each in (known[0], known[-1])
        )
        words += f" It went from {first} to {last}."
    return (
        f"{words} The critical batch size is at least {rounded(row['critical_batch_size'])}. This is only a "
        "lower bound, and a sweep over batch sizes measures the value."
    )


def _draw(courses: Sequence[Sequence[Row]], figure: Any) -> None:
    axes = figure.subplots()
    lines = [plot_rows(axes, course, "samples_seen", "noise_scale") for course in courses]
    logarithmic_y(axes, "noise scale (samples)")
    axes.set_xlabel("training so far (samples)")
    legend_below(figure, lines, [course[0]["setting"] for course in courses])
