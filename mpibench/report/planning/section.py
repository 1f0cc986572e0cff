"""The answer of `mpibench plan`, for the terminal, the page, JSON and a proposal."""

from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial

from mpibench.base.formatting import count
from mpibench.base.units import duration
from mpibench.planning.frameworks import megatron_options, torchtitan_options
from mpibench.planning.request import Outcome
from mpibench.planning.search import Plan
from mpibench.render.content import Answer, Column, Document, Figure, Row, Section, Table, filled, warning
from mpibench.report.planning import words
from mpibench.report.planning.picture import draw_parts
from mpibench.schedulers.target import Target

_SHOWN, _MOST_UNUSED = 3, 3
_COLUMNS = (
    Column.text("layout"),
    Column.whole("batch_size", "micro-batch"),
    Column.text("activation_checkpointing", "checkpointing"),
    Column.gigabytes("peak_memory_bytes", "memory"),
    Column("step_seconds", "step (s)"),
    Column("tokens_per_second", "tokens/s", intervals=False),
    Column.percent("mfu", "MFU"),
    Column("seconds", "time", duration, intervals=False),
    Column("gpu_hours", "GPU-hours", intervals=False),
)


def plan_section(outcome: Outcome, site: Target) -> Section:
    rows = [_row(plan, outcome.request.tokens) for plan in outcome.plans]
    best, shown = outcome.plans[0], outcome.plans[:_SHOWN]
    job = best.job
    title = "The best layouts" if best.fits else "The layouts that need the least memory, of which none fits"
    notes = [
        "All figures are estimates. Brackets show 90% intervals, and the memory is that of the fullest GPU.",
        "dp, tp and pp are the degrees of data, tensor and pipeline parallelism. vp counts a stage's chunks.",
    ]
    table = Table("", title, filled(_COLUMNS, rows[:_SHOWN]), rows[:_SHOWN], notes)
    figure = Figure("The estimated memory and time of the best layouts, by part.", partial(draw_parts, shown))
    verdict = [words.verdict(best, rows[0], outcome.request.tokens), words.smallest(outcome)]
    doubts = [*words.site_limits(best, rows[0], site), *outcome.unused[:_MOST_UNUSED]]
    if len(outcome.unused) > _MOST_UNUSED:
        doubts.append(f"Also not used: {count(len(outcome.unused) - _MOST_UNUSED, 'more result')}.")
    basis = [words.assumptions(outcome), *words.next_measurement(outcome)]
    listings = [
        (
            f"Options of the first layout for {name}",
            " \\\n".join(f"  {each}" for each in options(job, best.layout)) + "\n",
        )
        for name, options in (("torchtitan", torchtitan_options), ("Megatron-LM", megatron_options))
    ]
    smallest = [
        {"nodes": each.job.nodes, "gpus": each.job.gpus, **each.layout._asdict()}
        for each in [outcome.smallest]
        if each
    ]
    today = f"{datetime.now(UTC):%Y-%m-%d}"
    opening, heading = f"Prepared on {today}.", "Estimate of the resources needed"
    if best.fits and (tokens := outcome.request.tokens):
        opening, heading = f"{opening} {words.request(best, rows[0], tokens)}", "Resource request"
    speed = f"{words.verdict(best, rows[0], None)} {words.smallest(outcome)}"
    paragraphs = [opening, speed, f"{words.ESTIMATE} {basis[0]}", *doubts]
    question = "Will it fit, and how fast will it train?"
    return Section(
        "Plan",
        [*verdict, *map(warning, doubts), *basis],
        [table, Table.json_only("plans", rows), Table.json_only("smallest", smallest)],
        [figure],
        subject=f"{job.model.name} on {job.gpus:,} {job.gpu.name}, {today}",
        listings=listings if best.fits else (),
        answers=[Answer(1, question, " ".join(verdict), figure, table)],
        document=lambda: Document("proposal", heading, [(paragraphs, table, figure)]),
    )


def _row(plan: Plan, tokens: float | None) -> Row:
    job, layout = plan.job, plan.layout
    step = dict(zip(("", "_low", "_high"), (plan.step.seconds, *plan.interval()), strict=True))
    row = {"layout": words.layout_name(layout), **layout._asdict()}
    row |= {"global_batch_size": job.global_batch_size, "micro_batches": layout.micro_batches(job)}
    row |= {"fits": plan.fits, "peak_memory_bytes": round(sum(plan.memory))}
    row |= {f"{part}_bytes": round(size) for part, size in plan.memory._asdict().items()}
    row |= {f"step_seconds{end}": seconds for end, seconds in step.items()}
    row |= {"tokens_per_second": job.tokens_per_step / plan.step.seconds, "mfu": plan.mfu}
    if tokens:
        steps = tokens / job.tokens_per_step
        row |= {f"seconds{end}": steps * seconds for end, seconds in step.items()}
        row |= {f"gpu_hours{end}": steps * seconds * job.gpus / 3600 for end, seconds in step.items()}
    options: dict[str, Sequence[str]] = {
        "torchtitan": torchtitan_options(job, layout),
        "megatron": megatron_options(job, layout),
    }
    return row | {name: " ".join(each) for name, each in options.items()}
