"""Turns one combination of values into a point: checked, and laid out over nodes."""

from typing import Any

from mpibench.base.redaction import conceal_environment
from mpibench.config.arguments import MOST_RANKS
from mpibench.config.registry import GPU_DEVICES
from mpibench.config.settings import ROUNDING, Settings
from mpibench.config.shape import shared_by
from mpibench.errors import BadInput
from mpibench.schedulers.machine import Machine
from mpibench.schedulers.target import Target
from mpibench.sweep.experiment.keys import Values
from mpibench.sweep.plan.placement import device_of, lay_out, lay_out_jobs
from mpibench.sweep.plan.point import Point
from mpibench.sweep.plan.programs import program_of


def make_point(
    values: Values, target: Target, machine: Machine, threads_swept: bool, oversubscribe: bool
) -> Point:
    program = program_of(values)
    values, options = program.settings(values, target, machine)
    if "target" in values:
        options.setdefault("hardware", values["target"])
    options["device"] = device_of(options, target, machine)
    uses_gpus = options.get("device") in GPU_DEVICES

    if jobs := options.get("jobs"):
        layout = lay_out_jobs(values, options, machine)
    else:
        layout = lay_out(values, options, target, machine, threads_swept, oversubscribe)
    if (ranks := layout.ranks) > MOST_RANKS:
        raise BadInput(f"it has {ranks:,} ranks, and the limit is {MOST_RANKS:,}.")
    batch_size = _batch_size(options, 1 if jobs else ranks)
    Settings(**options).check(program.is_users_own)
    if program.is_users_own or target.setup or str(options.get("model")).endswith(".py"):
        conceal_environment()
    picks_cores = not uses_gpus and (threads_swept or bool(values.keys() & {"bind", "jobs", "sockets"}))
    picks_cores |= "link" in values or values.get("bind") == "gpu"
    return program.completed(
        Point(program, values, options, target, machine, uses_gpus, picks_cores, batch_size, *layout)
    )


def _batch_size(options: dict[str, Any], ranks: int) -> int | None:
    """Rounds a global batch up to what the ranks can share, as 1024 to 3 × 342."""
    if (total := options.get("global_batch_size")) is None:
        return options.get("batch_size")
    shape = shared_by(ranks, total).rounded_up()
    if shape.global_batch_size - total >= ROUNDING * total:
        raise BadInput(
            f"a global batch size of {total} cannot be shared by {ranks} ranks, even by rounding it up."
        )
    options["global_batch_size"] = shape.global_batch_size
    return shape.batch_size
