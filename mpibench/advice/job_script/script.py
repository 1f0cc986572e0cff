"""The batch script for an option: the advised job, with the settings and the tuning that were measured."""

import math
import re
import shlex
from dataclasses import replace
from typing import Any

from mpibench.advice.candidates import Option
from mpibench.advice.job_script.command import job_command
from mpibench.advice.work import Work
from mpibench.base.formatting import count
from mpibench.base.redaction import PLACEHOLDER, shell_word
from mpibench.base.units import duration, slurm_seconds
from mpibench.results.run import Run
from mpibench.runs.identity import identity_of
from mpibench.schedulers.batch_script import batch_script, setup_lines
from mpibench.schedulers.launchers.srun import Sbatch
from mpibench.schedulers.sbatch import sbatch_options


def job_script(option: Option, work: Work) -> str:
    run, resources, command = option.point.first, option.allocation.resources, job_command(option, work)
    target = resources.target
    minutes, limit = time_limit(option, command.is_timed)
    name = re.sub(r"[^\w.-]+", "_", run.model, flags=re.ASCII)[:40]
    options = [f"--job-name={name}", *sbatch_options([resources], minutes)]
    if minutes:  # a limit among the site's options is meant for short launches, and Slurm takes the last one
        ours = f"--time={minutes}"
        options = [each for each in options if each == ours or not re.match(r"--time[= ]|-t ?\d", each)]
    lines = []
    if option.seconds and command.is_timed:
        expected, low, high = map(duration, option.seconds)
        lines.append(f"# Expected to take {expected} ({low} to {high}). {limit}")
    elif not minutes:
        lines.append("# No time limit could be estimated, so pass one: sbatch --time=...")
    notes = [*job_notes(option, work), command.how_to_submit]
    lines += [f"# {' '.join(words.split())}" for words in notes if words]
    lines.append("")
    for place, meaning in enumerate(command.inputs.values(), 1):
        lines.append(f': "${{{place}:?give {meaning}: sbatch SCRIPT {" ".join(command.inputs)}}}"')
    if folder := run.workload.launch_folder or run.workload.folder:
        lines.append(f"cd {shell_word(str(folder))} || exit")
    lines += setup_lines(target)
    lines += [_export(name, str(value)) for name, value in _variables(run).items()]
    lines += command.preparation
    if command.scope == "node":
        cores = resources.cores_per_rank * (resources.ranks_per_node or resources.ranks)
        resources = replace(resources, ranks=resources.nodes or 1, ranks_per_node=1, cores_per_rank=cores)
    start = " ".join(map(shell_word, Sbatch().command(resources, in_job=True))) * (command.scope != "job")
    wrapper = " ".join(map(shell_word, target.wrapper))
    lines.append(" \\\n    ".join(filter(None, [start, command.in_each_rank, wrapper, *command.rows])))
    return batch_script(target, options, lines)


def job_notes(option: Option, work: Work) -> list[str]:
    """Returns what the user must know before they submit the job."""
    series, notes = option.series, []
    if option.prediction.workers > series.largest:
        if series.curve.over == "ranks" and not series.per_node:
            notes.append(
                "The table does not give the number of nodes, so its runs may not have used a network."
            )
        if series.curve.over == "threads" and not series.node_cpus:
            notes.append("It is not known whether a node has that many cores.")
    if option.device_name == "device":
        notes.append("The table has no device column, so the script asks for no GPUs.")
    if (charged := option.allocation.charged_devices) > option.devices:
        held = count(charged, option.device_name)
        notes.append(
            f"The job holds {held}, and all of them are charged, although it uses {option.devices:,}."
        )
    if option.prediction.measured and not series.trusted:
        notes.append(f"Only measured sizes were considered, because {series.back_test_miss}.")
    return notes + job_command(option, work).notes


def time_limit(option: Option, is_timed: bool) -> tuple[int | None, str]:
    """Returns the minutes to ask for, and a sentence that explains them."""
    allowed = slurm_seconds(option.series.target.max_time)
    most = allowed and max(1, allowed // 60)
    if not (option.seconds and is_timed):
        return most, ""
    if option.point.first.is_watched:  # it cannot resume, and a window of steps may not show its other work
        seconds = 1.5 * option.seconds[2] + 600
        words = "The time limit adds 50% and ten minutes, for evaluation and saving."
    else:
        seconds, words = 1.1 * option.seconds[2] + 60, "The time limit adds 10% and one minute."
    if most and seconds > 60 * most:
        return most, "The time limit is the longest that the site allows."
    return math.ceil(seconds / 60), words


def _variables(run: Run) -> dict[str, Any]:
    """Returns those that the measured ranks ran with. Other programs can take the same lines."""
    speed = identity_of(run)
    variables = {
        **run.tuning.variables,
        **{name: value for name, value in run.environment.items() if name in speed},
    }
    return {
        name: value
        for name, value in sorted(variables.items())
        if re.fullmatch(
            r"[A-Za-z_]\w*" if name in run.swept_variables else r"[A-Z]\w+|\w+_proxy", name, re.ASCII
        )
    }


def _export(name: str, value: str) -> str:
    if PLACEHOLDER.search(value):
        return f'export {name}="${{{name}:?set it before you submit, because it holds a secret}}"'
    return f"export {name}={shlex.quote(value)}"
