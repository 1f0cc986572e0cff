"""The sentences of a plan."""

import math
from dataclasses import replace

from mpibench.base.formatting import count, large_number, number
from mpibench.base.units import bandwidth, duration, flop_rate, gigabytes, slurm_seconds
from mpibench.planning.gpus import GIB
from mpibench.planning.layouts import Layout
from mpibench.planning.request import Outcome
from mpibench.planning.search import Plan
from mpibench.render.content import Row
from mpibench.schedulers.target import Target

ESTIMATE = (
    "This is an estimate, and not a measurement. It was made with mpibench, which replays the step of each "
    "parallel layout on a model of the GPUs and their links."
)
_MARGIN = 0.1
_SHARDINGS = {"none": "", "optimizer": ", sharded optimizer", "full": ", fully sharded"}
_CHECKPOINTINGS = {"none": "no", "selective": "selective", "full": "full"}


def layout_name(layout: Layout) -> str:
    """Its first word is what `--layout` takes."""
    name = f"dp={layout.dp},tp={layout.tp},pp={layout.pp}"
    if layout.vp > 1:
        name += f",vp={layout.vp}"
    if layout.last is not None:
        name += f",last={layout.last}"
    return name + _SHARDINGS[layout.sharding]


def verdict(best: Plan, row: Row, tokens: float | None) -> str:
    job = best.job
    where = f"{count(job.nodes, 'node')} with {count(job.gpus, f'{job.gpu.name} GPU')}"
    if not best.fits:
        part, _ = max(best.memory._asdict().items(), key=lambda each: each[1])
        return (
            f"{job.model.name} does not fit on {where}. With {_described(best.layout)}, a GPU would hold "
            f"{gigabytes(sum(best.memory))}, of which the largest part is the {part}. With a safe margin it "
            f"needs {gigabytes(best.needed_bytes)}, and it has {gigabytes(job.gpu.memory_bytes)}."
        )
    text = (
        f"{job.model.name} fits on {where}. With {_described(best.layout)}, it is estimated to train "
        f"{number(row['tokens_per_second'])} tokens/s, at an MFU of {best.mfu:.0%}."
    )
    if tokens:
        text += (
            f" {large_number(tokens)} tokens would take {duration(row['seconds'])} and "
            f"{number(row['gpu_hours'])} GPU-hours (90% interval: {number(row['gpu_hours_low'])} to "
            f"{number(row['gpu_hours_high'])}). That leaves out start-up, evaluation, checkpoints and "
            "failures."
        )
    return text


def request(best: Plan, row: Row, tokens: float) -> str:
    """Returns what a proposal asks for."""
    job, seconds = best.job, (1 + _MARGIN) * row["seconds_high"]
    expected, low, high = (duration(row[f"seconds{end}"]) for end in ("", "_low", "_high"))
    return (
        f"We request {count(job.nodes, 'node')} ({count(job.gpus, f'{job.gpu.name} GPU')} in all) to train "
        f"{job.model.name}, a model of {large_number(job.model.parameters)} parameters, on "
        f"{large_number(tokens)} tokens. We expect it to take {expected}, with a 90% interval of {low} to "
        f"{high}. The request starts from the upper end of that interval, and adds {_MARGIN:.0%} for "
        f"start-up, evaluation, checkpoints and failures. That gives a wall time of {duration(seconds)}, "
        f"and a total of {number(seconds / 3600 * job.nodes)} node-hours, or "
        f"{number(seconds / 3600 * job.gpus)} GPU-hours."
    )


def smallest(outcome: Outcome) -> str:
    fixed = outcome.request.fixed
    options = [
        f"--{name.replace('_', '-')}"
        for name in ("sharding", "batch_size", "activation_checkpointing")
        if getattr(fixed, name)
    ]
    if not (plan := outcome.smallest):
        cure = f"Leave out {' or '.join(options)}, or lower" if options else "Lower"
        return f"It fits on no number of such nodes. {cure} --size context, or choose a GPU with more memory."
    kept = f" if {' and '.join(options)} stay{'s' * (len(options) == 1)} as given" if options else ""
    return (
        f"The smallest job that fits{kept} has {count(plan.job.nodes, 'node')}, with "
        f"{_described(plan.layout)}."
    )


def assumptions(outcome: Outcome) -> str:
    best = outcome.plans[0]
    job, gpu, known = best.job, best.job.gpu, best.knowledge
    sentences = [
        f"The plan assumes {large_number(job.model.parameters)} parameters, a context of "
        f"{job.model.context:,} tokens, a global batch size of {job.global_batch_size:,}, {job.precision}, "
        f"Adam, and {'fused' if job.has_fused_attention else 'plain'} attention.",
        f"Each node has {count(job.gpus_per_node, 'GPU')}, each with {gpu.memory_bytes / GIB:g} GiB "
        f"({gigabytes(gpu.memory_bytes)}) and a peak of {flop_rate(job.peak_flops)}.",
    ]
    if job.gpus_per_node > gpu.usual_per_node:
        sentences.append(f"A usual node has only {gpu.usual_per_node}, so check --gpus-per-node.")
    rated = (
        f"{bandwidth(gpu.link_bytes_per_second)} for each GPU",
        f"{bandwidth(gpu.network_bytes_per_second * job.gpus_per_node)} for each node",
    )
    links = zip(
        ("inside a node", "between nodes"),
        (job.gpus_per_node, job.nodes),
        (job.inside, job.between),
        rated,
        strict=True,
    )
    for where, ends, measured, speed in links:
        if ends > 1 and measured:
            sentences.append(
                f"The link {where} was measured on up to {max(each.ranks for each in measured):,} GPUs."
            )
        elif ends > 1:
            sentences.append(f"The link {where} is assumed to carry {speed}.")
    refined = f", and refined with {count(known.runs, 'run')} of yours" if known.runs else ""
    sentences.append(f"The speeds are fitted to published runs on NVIDIA's GPUs{refined}.")
    return " ".join(sentences)


def next_measurement(outcome: Outcome) -> list[str]:
    best = outcome.plans[0]
    job, known = best.job, best.knowledge
    if not best.fits:
        return []
    choices = {}
    if not known.runs:
        training = (
            "a few runs on one node, with several batch sizes, of this model or of a shallower one: "
            f"`mpibench sweep --device gpu --ranks {job.gpus_per_node} --sync fsdp --precision "
            f"{job.precision} --batch-size 1,2,4 {_shallow(outcome)}`"
        )
        choices[training] = replace(known, runs=1)
    if job.nodes > known.nodes:
        choices[
            f"`mpibench comm --collective all --max-bytes 1G`, or nccl-tests, on {count(job.nodes, 'node')}"
        ] = replace(known, nodes=job.nodes)
    widths = {text: high / low for text, other in choices.items() for low, high in [best.interval(other)]}
    low, high = best.interval()
    if not widths or min(widths.values()) > 0.99 * high / low:
        return []
    text = min(widths, key=widths.__getitem__)
    return [
        f"The interval spans a factor of {high / low:.1f}. It would narrow most, to about "
        f"{widths[text]:.1f}, with {text}. Give the results as further arguments."
    ]


def site_limits(best: Plan, row: Row, site: Target) -> list[str]:
    found = []
    if site.max_nodes and best.job.nodes > site.max_nodes:
        found.append(f"The site allows a job only {count(site.max_nodes, 'node')}.")
    if (longest := slurm_seconds(site.max_time)) and row.get("seconds", 0) > longest:
        found.append(
            f"The site allows a job only {duration(longest)}, so the training needs about "
            f"{math.ceil(row['seconds'] / longest):,} jobs, each of which resumes from a checkpoint."
        )
    return found


def _shallow(outcome: Outcome) -> str:
    """Returns the options of a model of our own with the planned model's layers, which fits on one node."""
    job = outcome.plans[0].job
    model = job.model
    room = job.gpus_per_node * job.gpu.memory_bytes / 64  # a quarter of the memory, at 16 bytes each
    sizes = {name: getattr(model, name) for name in ("vocabulary", "context", "width", "heads")}
    sizes["depth"] = max(1, min(model.depth, 8, int(room // model.layer_parameters)))
    if model.is_gated:
        sizes |= {"kv_heads": model.kv_heads, "hidden": model.hidden}
    return (
        f"--model {'llama' if model.is_gated else 'gpt'} --size "
        f"{','.join(f'{k}={n}' for k, n in sizes.items())}"
    )


def _described(layout: Layout) -> str:
    return (
        f"{layout_name(layout)}, a micro-batch of {layout.batch_size} and "
        f"{_CHECKPOINTINGS[layout.activation_checkpointing]} activation checkpointing"
    )
