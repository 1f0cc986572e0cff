"""What each rank of an advised job runs: a model's training, or the user's own program without mpibench."""

import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from mpibench.advice.candidates import Option
from mpibench.advice.job_script.length import LENGTH_PLACEHOLDERS, advised_lengths, other_lengths
from mpibench.advice.work import Work
from mpibench.base.grouping import in_parts
from mpibench.base.redaction import shell_word
from mpibench.config.options import format_value, option_words
from mpibench.config.roles import CHANGES_LEARNING, COPIED_TO_SCRIPTS
from mpibench.config.script import fill_placeholders, placeholders_in
from mpibench.config.settings import ROLES, Settings, settings_with
from mpibench.config.shape import shared_by
from mpibench.hardware.site_variables import MIOPEN_FOLDER, MIOPEN_VARIABLES
from mpibench.results.run import Run

_CHECKPOINTS = "checkpoints"
_OF_TORCHRUN = ("MASTER_ADDR", "MASTER_PORT", "NNODES", "NPROC_PER_NODE")
_INPUT = "\0"  # around the number of one of the job script's own arguments. No word of a command has it
# As torchrun sets them. SLURM_GTIDS lists the ranks of the node.
_TORCHRUN_RANK = (
    "export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID GROUP_RANK=$SLURM_NODEID "
    'LOCAL_WORLD_SIZE=$(wc -w <<<"${SLURM_GTIDS//,/ }")'
)


@dataclass(frozen=True)
class JobCommand:
    rows: Sequence[str]  # of one line of bash
    inputs: dict[str, str] = field(default_factory=dict)  # the arguments that sbatch must pass, and their use
    preparation: Sequence[str] = ()  # lines of bash before the ranks start
    in_each_rank: str = ""  # words of bash that set a rank's own variables, and then run what follows
    notes: list[str] = field(default_factory=list)
    how_to_submit: str = ""  # what its owner must know of its inputs, which a proposal leaves out
    is_timed: bool = True  # it does the work that the option's time is for
    scope: Literal["rank", "node", "job"] = "rank"  # it is started once for each of these


def job_command(option: Option, work: Work) -> JobCommand:
    if option.point.first.reported:
        return JobCommand(['"$@"'], {"PROGRAM": "the program to run"}, is_timed=not work.is_only_a_unit)
    return _own_program(option, work) if option.series.own_command else _training(option, work)


def _python(option: Option) -> str:
    return option.series.target.python or sys.executable


def _training(option: Option, work: Work) -> JobCommand:
    run = option.point.first
    settings = _settings_to_pass(option, work, run)
    passed = [shell_word(word) for word in option_words(settings)]
    rows = [shlex.join([_python(option), "-m", "mpibench.train"])]
    rows += [" ".join(part) for part in in_parts(passed, 4)]
    if settings.get("dataset", "synthetic") != "synthetic" or "paced" in run.flags:
        return JobCommand(rows)
    return JobCommand(
        [*rows, '--dataset "$@"'],
        {"DATASET": "the data set to train on"},
        notes=["The speed was measured on synthetic data."],
        how_to_submit="The job asks for your data: sbatch SCRIPT DATASET [--data-dir DIR].",
    )


def _settings_to_pass(option: Option, work: Work, run: Run) -> dict[str, Any]:
    usual, learned = Settings(), option.learner.settings
    source = {name: learned if role in CHANGES_LEARNING else run.settings for name, role in ROLES.items()}
    passed = {
        name: source[name][name]
        for name in settings_with(COPIED_TO_SCRIPTS)
        if name in source[name]
        and (source[name][name] != getattr(usual, name) or name in ("model", "tuning"))
    }
    if passed.get("precision") == "default":
        del passed["precision"]
    if passed.get("sync") == "none":  # on its one rank, any exchange does the same and allows checkpoints
        passed["sync"] = "mpi"
    if passed.get("lr_warmup_epochs") and work.epoch_size:
        passed["lr_warmup_epochs"] = round(work.warmup_samples(option.learner) / work.epoch_size, 4)
    passed.setdefault("checkpoint", _CHECKPOINTS)
    passed |= {"threads": option.threads, "batch_size": option.size.batch_size, "epochs": option.epochs}
    whole_set = work.epoch_size == option.learner.data.train_samples and "epoch_size" not in learned
    if work.epoch_size and (not whole_set or learned.get("dataset") == "synthetic"):
        passed["epoch_size"] = work.epoch_size
    return passed


def _own_program(option: Option, work: Work) -> JobCommand:
    command = _own_words(option, work)
    preparation = [f"export OMP_NUM_THREADS={option.threads}"]
    if option.point.first.workload.launch_command:
        return _own_launcher(option, replace(command, preparation=preparation))
    if option.point.first.is_command:
        preparation += _command_variables(option)
        in_each_rank = "export MPIBENCH_RANK=$SLURM_PROCID"
    else:
        preparation += _rendezvous(option)
        in_each_rank = _TORCHRUN_RANK
    in_each_rank = shlex.join(["bash", "-c", f'{in_each_rank}; exec "$@"', "rank"])
    return replace(command, preparation=preparation, in_each_rank=in_each_rank)


def _own_launcher(option: Option, command: JobCommand) -> JobCommand:
    """Returns the job of a command that starts its own ranks. It gets the variables that a sweep gives."""
    allocation = option.allocation
    if option.point.first.workload.launch_scope != "node":
        return replace(command, scope="job")
    rendezvous = [line.replace(f" WORLD_SIZE={option.ranks}", "") for line in _rendezvous(option)]
    lines = [line for line in rendezvous if "TORCHELASTIC" not in line]
    lines.append(
        f"export NNODES={allocation.nodes or 1} NPROC_PER_NODE={allocation.ranks_per_node or option.ranks}"
    )
    lines.append(" ".join(["export", *(f"PET_{name}=${name}" for name in _OF_TORCHRUN)]))
    of_node = 'export NODE_RANK=$SLURM_NODEID PET_NODE_RANK=$SLURM_NODEID; exec "$@"'
    in_each = shlex.join(["bash", "-c", of_node, "node"])
    return replace(command, preparation=[*command.preparation, *lines], in_each_rank=in_each, scope="node")


def _own_words(option: Option, work: Work) -> JobCommand:
    """Fills in the program's arguments. What is not known becomes an argument of the job script."""
    run, command = option.point.first, option.series.own_command
    assert command
    template = command.template(option.point)
    if run.is_watched and not run.workload.launch_command:  # a Recorder's command begins with `python`
        template = [_python(option), *(template if run.is_script else template[1:])]
    used = placeholders_in(template)
    lengths = advised_lengths(option, work, used)
    values = _sizes(option) | lengths
    sets_length = bool(used & LENGTH_PLACEHOLDERS)

    inputs, notes = {}, []
    unknown = sorted(used - values.keys())
    for name in unknown:
        inputs[name.upper()] = f"the value of {name}"
        values[name] = f"{_INPUT}{len(inputs)}{_INPUT}"
    words = fill_placeholders(template, values)
    in_doubt = [] if work.is_only_a_unit else other_lengths(template, lengths, sets_length)
    for each in in_doubt:
        name = each.option.lstrip("-+").upper().replace("-", "_")
        inputs[name] = f"the value of {each.option}, probably {each.advised}"
        words[each.place] = words[each.place].removesuffix(str(each.given)) + f"{_INPUT}{len(inputs)}{_INPUT}"
        notes.append(
            f"The script was measured with {each.option} {each.given}, but the advised work seems to need "
            f"{each.advised}."
        )

    if unknown:
        notes.append("The length of the training is not known. Give --epochs and --epoch-size to fill it in.")
    how_to_submit = ""
    if inputs:
        how_to_submit = f"The job asks you for the length: sbatch SCRIPT {' '.join(inputs)}."
    elif run.is_watched and not sets_length:
        how_to_submit = (
            "The script itself decides how long it trains. mpibench sets the length if you sweep the script "
            "with {epochs} or {total_steps} among its arguments."
        )
    is_timed = not unknown and (sets_length or not work.is_only_a_unit)
    row = " ".join(map(_quoted, words))
    return JobCommand([row], inputs, notes=notes, how_to_submit=how_to_submit, is_timed=is_timed)


def _quoted(word: str) -> str:
    pieces = word.split(_INPUT)
    if len(pieces) == 1:
        return shell_word(word)
    return "".join(f'"${piece}"' if n % 2 else shell_word(piece) for n, piece in enumerate(pieces) if piece)


def _sizes(option: Option) -> dict[str, object]:
    command, allocation = option.series.own_command, option.allocation
    assert command
    told = command.told_batch_size(option.point, option.ranks, option.global_batch_size) or 0
    return {
        "ranks": option.ranks,
        "nodes": allocation.nodes,
        "ranks_per_node": allocation.ranks_per_node,
        "threads": option.threads,
        "batch_size": told,
        "global_batch_size": told * option.ranks,
    }


def _rendezvous(option: Option) -> list[str]:
    """Returns the lines through which PyTorch's ranks find each other. They run on the first node."""
    lines = [
        f"export WORLD_SIZE={option.ranks} MASTER_ADDR=$SLURMD_NODENAME",
        "export MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))",  # below the ports that Linux hands out itself
        "export TORCHELASTIC_RUN_ID=$SLURM_JOB_ID",  # by which libraries know that the ranks are started
    ]
    run = option.point.first
    if interface := run.settings.interface:
        lines.append(f"export NCCL_SOCKET_IFNAME={shlex.quote(f'={interface}')}")
    if any(device.startswith("rocm") for device in run.ranks.device):
        lines += [f'export {name}="${{{name}:-{MIOPEN_FOLDER}$UID}}"' for name in MIOPEN_VARIABLES]
    # By itself, Gloo offers the address of its host's name. On many systems, that leads to no other node.
    if run.nodes > 1 and str(run.exchange.transport).startswith("gloo"):
        interface = run.exchange.interface or interface
    if interface and "GLOO_SOCKET_IFNAME" not in run.environment:
        lines.append(f"export GLOO_SOCKET_IFNAME={shlex.quote(str(interface))}")
    return lines


def _command_variables(option: Option) -> list[str]:
    """Returns the lines that give another program its settings, as a sweep does."""
    settings = {name: value for name, value in option.point.first.settings.items() if name in ROLES}
    settings.pop("output", None)
    settings |= {"ranks": option.ranks, "threads": option.threads}
    if total := settings.get("global_batch_size"):
        settings["global_batch_size"] = shared_by(option.ranks, total).rounded_up().global_batch_size
    if option.epochs:
        settings["epochs"] = option.epochs
    lists_as_tuples = {name: tuple(v) if isinstance(v, list) else v for name, v in settings.items()}
    return [
        f"export MPIBENCH_{name.upper()}={shell_word(format_value(value))}"
        for name, value in sorted(lists_as_tuples.items())
    ]
