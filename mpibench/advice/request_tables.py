"""What to request, as rows and sentences."""

from collections.abc import Sequence

from mpibench.advice.answer import Answer
from mpibench.advice.critical_batch import CriticalBatch
from mpibench.advice.options import Option
from mpibench.advice.prediction_tables import status
from mpibench.report.content import (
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
    missed = f" No rule reached it at batch {', '.join(map(str, found.missed))}." if found.missed else ""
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
    return answer.options[0].device_name


def answer_table(answer: Answer, rows: Sequence[Row], on_terminal: bool) -> Table:
    columns = (
        text_column("choice", ""),
        text_column("status", ""),
        *(whole_column(key, key) for key in ("ranks", "nodes", "threads")),
        whole_column("batch_size", "batch a rank"),
        Column("learning_rate", "rate", "{:.4g}".format),
        Column("seconds", "wall time", duration),
        Column("device_hours", f"{device_name(answer)}-hours"),
        Column("joules", "GPU energy (kWh)", lambda joules: number(joules / 3.6e6)),
        percent_column("efficiency", "efficiency"),
    )
    if rows[0]["seconds"]:
        notes = ["Wall time is the whole process, with a 90% interval."]
    else:
        notes = ["For times and costs, give --epoch-size and --epochs."]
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
    caveats = "".join(f" {words}" for words in answer.chosen["recommended"].caveats)
    only = " No other size is known." if len(answer.options) == 1 else ""
    reason = "" if only else f", {answer.reason}"
    request = f"request {where} (a {row['status']} size){reason}"
    return f"{answer.name}: for {row['work']}, {request}.{cost}{only}{caveats}"
