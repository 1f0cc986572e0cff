"""What to request, as rows and sentences."""

from collections.abc import Sequence

from mpibench.advice.candidates import Option
from mpibench.advice.job_script.command import job_command
from mpibench.advice.job_script.script import job_notes
from mpibench.advice.recommendation import Recommendation
from mpibench.advice.safe_batches import is_rounded_from
from mpibench.base.formatting import count, listed, metric_value, number
from mpibench.base.grouping import group_by
from mpibench.base.units import duration
from mpibench.prediction.batch_size.critical import CriticalBatch
from mpibench.render.content import Column, Row, Table, filled
from mpibench.report.advice.predictions import status
from mpibench.results.noise_scale import rounded
from mpibench.runs.learning import Study
from mpibench.runs.statistics import Estimate


def critical_batch_row(study: Study, found: CriticalBatch | str) -> Row:
    row = {"model": study.example.model, "study": study.name, "budget": study.budget, "target": study.target}
    if isinstance(found, str):
        finding = f"{study.name}: no critical batch size, because {found}."
        return {**row, "critical_batch_size": None, "low": None, "high": None, "finding": finding}
    fit, metric = found.fit, study.example.metric
    if fit.low and fit.high:
        words = (
            f"is {fit.critical:,.0f} (90% interval: {fit.low:,.0f} to {fit.high:,.0f}). At that size, "
            "training needs twice the minimum number of samples, and twice the minimum of "
            f"{fit.fewest_steps:,.0f} steps"
        )
    elif fit.low:
        words = f"is above {fit.low:,.0f}. Measure larger batch sizes to find it"
    else:
        words = (
            f"is below {fit.high:,.0f}. Measure smaller batch sizes to find it"
            if fit.high
            else "cannot be found from these runs"
        )
    missed = (
        (f" No learning-rate rule reached the target at batch size {', '.join(map(str, found.missed))}.")
        if found.missed
        else ""
    )
    bounded, goal = fit.low and fit.high, f"{metric} {metric_value(metric, study.target)}"
    return {
        **row,
        **{"critical_batch_size": fit.critical if bounded else None, "low": fit.low, "high": fit.high},
        **{"fewest_steps": fit.fewest_steps if bounded else None, "batch_sizes": list(found.steps)},
        "finding": f"{study.name}: for {goal}, the critical batch size {words}.{missed}",
    }


def option_row(recommendation: Recommendation, option: Option) -> Row:
    run = option.series.curve.baseline.first
    amounts = {"seconds": option.seconds, "device_hours": option.hours, "node_hours": option.node_hours}
    amounts |= {"charged_hours": option.charged_hours, "efficiency": option.efficiency}
    times: dict[str, object] = {}
    for key, each in amounts.items():
        times |= Estimate(*each).fields(key) if each else {key: None}
    return {
        **{"training": recommendation.name, "model": run.model, "work": recommendation.work.describe(run)},
        **{"status": status(option.prediction), "ranks": option.ranks, "nodes": option.prediction.nodes},
        "threads": option.threads if not run.reported or run.reported.threads else None,
        "batch_size": option.shape.batch_size or None,
        **{"global_batch_size": option.global_batch_size or None, "learning_rate": option.learning_rate},
        **{"epochs": option.epochs if option.seconds else None, "obstacle": option.obstacle},
        **times,
        "sample_factor": recommendation.work.noise
        and recommendation.work.noise.factor(option.global_batch_size),
        "joules": option.joules,
        "peak_memory_bytes": option.peak_memory_bytes,
    }


def device_name(recommendation: Recommendation) -> str:
    return recommendation.options[0].device_name


def _columns(recommendation: Recommendation) -> tuple[Column, ...]:
    return (
        Column.text("choice", ""),
        Column.text("status", ""),
        *(Column.whole(key) for key in ("ranks", "nodes", "threads")),
        Column.whole("batch_size", "batch size per rank"),
        Column("learning_rate", "learning rate", "{:.4g}".format),
        Column("sample_factor", "samples needed, at most", "{:.2f}×".format),
        Column("seconds", "wall time", duration),
        Column("charged_hours", f"{device_name(recommendation)}-hours"),
        Column("node_hours", "node-hours"),
        Column("joules", "GPU energy (kWh)", lambda joules: number(joules / 3.6e6)),
        Column.gigabytes("peak_memory_bytes", "memory per rank"),
        Column("efficiency", "efficiency", "{:.0%}".format, intervals=False),
    )


def recommendation_table(recommendation: Recommendation, rows: Sequence[Row], on_terminal: bool) -> Table:
    if rows[0]["seconds"]:
        notes = ["The wall time includes start-up. Brackets show 90% intervals."]
    else:
        notes = ["For times and costs, give --epoch-size and --epochs."]
    if (
        not recommendation.work.learning
        and len({option.global_batch_size for option in recommendation.options}) > 1
    ):
        notes.append(
            "With a larger batch size, the model may learn less from the same samples. A sweep over batch "
            "sizes measures how much less."
        )
    title = f"{recommendation.name}: what to request for {rows[0]['work']}"
    jobs = group_by(
        rows, lambda row: (row["ranks"], row["threads"], row["global_batch_size"], row["seconds"])
    )
    merged = [{**own[0], "choice": ", ".join(row["choice"] for row in own)} for own in jobs.values()]
    return Table("", title, filled(_columns(recommendation), merged), merged, notes, on_terminal)


def same_batch_table(recommendation: Recommendation, on_terminal: bool) -> Table | None:
    """Offers more ranks at the global batch size that is known to be safe."""
    batch = recommendation.safe.largest_safe
    options = [
        option
        for option in recommendation.options
        if is_rounded_from(option.global_batch_size, batch) and not option.obstacle
    ]
    if len({option.ranks for option in options}) < 2:
        return None
    rows = [option_row(recommendation, option) for option in options]
    title = f"{recommendation.name}: jobs that keep the global batch size at {batch}"
    note = f"These jobs take the same steps. To choose only among them, pass --global-batch-size {batch}."
    return Table(
        "same_global_batch", title, filled(_columns(recommendation), rows), rows, [note], on_terminal
    )


def left_out_findings(recommendation: Recommendation) -> list[str]:
    """Returns a sentence for each obstacle that kept a job from being chosen."""
    by_obstacle = group_by(recommendation.options, lambda option: option.obstacle)
    by_obstacle.pop(None, None)
    findings = []
    for obstacle, options in by_obstacle.items():
        ranks = listed(*sorted({option.ranks for option in options}))
        jobs = f"jobs on {ranks} {'rank' if ranks == '1' else 'ranks'}"
        cure = ""
        if obstacle == options[0].learning_doubt:
            batches = sorted({option.global_batch_size for option in options})
            jobs = f"jobs with global batch size {listed(*batches)}"
            cure = (
                " Runs with --epochs on real data test a batch size. If you know that one is safe, pass it "
                "as --global-batch-size."
            )
        findings.append(f"{recommendation.name}: {jobs} were left out, because {obstacle}.{cure}")
    return findings


def recommendation_finding(recommendation: Recommendation) -> str:
    choice = recommendation.choice
    if not (option := choice.chosen.get("recommended")):
        words = f"{recommendation.name}: no recommendation, because {choice.reason}. {choice.open_question}"
        return words.strip()
    row = option_row(recommendation, option)
    where = count(row["ranks"], "rank") + (
        f" with {row['threads']} threads each" if (row["threads"] or 1) > 1 else ""
    )
    where += f" on {count(row['nodes'], 'node')}" if row["nodes"] else ""
    where += f", with batch size {row['batch_size']} per rank" if row["batch_size"] else ""
    where += f" and learning rate {row['learning_rate']:.3g}" if row["learning_rate"] else ""
    cost = ""
    if row["seconds"]:
        cost = f" The estimated wall time is {Column('seconds', '', duration).cell(row)}, including start-up."
        cost += f" The estimated cost is {number(row['charged_hours'])} {device_name(recommendation)}-hours"
        cost += f", or {number(row['node_hours'])} node-hours." if row["node_hours"] else "."
    notes = [*caveats_of(recommendation, option), job_command(option, recommendation.work).how_to_submit]
    caveats = "".join(f" {words}" for words in notes if words)
    only = " No other size is known." if len(recommendation.options) == 1 else ""
    reason = "" if only else f"This is {choice.reason}. "
    request = f"request {where}. {reason}Its speed is {row['status']}"
    return f"{recommendation.name}: for {row['work']}, {request}.{cost}{only}{caveats}"


def caveats_of(recommendation: Recommendation, option: Option) -> list[str]:
    caveats = [*job_notes(option, recommendation.work), recommendation.choice.open_question]
    if noise := recommendation.work.noise:
        caveats.append(
            "The gradient noise scale gives only a lower bound: the critical batch size is at least "
            f"{rounded(noise.critical)}."
        )
        if noise.target:
            caveats.append("The time allows for the most samples that this bound leaves possible.")
    return list(filter(None, caveats))


def short_recommendation(recommendation: Recommendation) -> str:
    choice = recommendation.choice
    if not (option := choice.chosen.get("recommended")):
        return f"There is no recommendation, because {choice.reason}. {choice.open_question}".strip()
    row = option_row(recommendation, option)
    words = count(row["ranks"], "rank") + (
        f" with {row['threads']} threads each" if (row["threads"] or 1) > 1 else ""
    )
    words += f" on {count(row['nodes'], 'node')}" if row["nodes"] else ""
    if option.global_batch_size != option.series.global_batch_size(option.prediction.workers):
        words += f", at global batch size {option.global_batch_size}"
    words += f": {choice.reason}. Its speed is {row['status']}."
    if row["seconds"]:
        cost = (
            f"{number(row['node_hours'])} node"
            if row["node_hours"]
            else f"{number(row['charged_hours'])} {option.device_name}"
        )
        work = row["work"][0].upper() + row["work"][1:]
        words += f" {work}: about {duration(row['seconds'])} and {cost}-hours."
    if not option.series.trusted:
        words += f" Only measured sizes were considered, because {option.series.back_test_miss}."
    return f"{words} {choice.open_question}".strip()
