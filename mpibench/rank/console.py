"""What rank 0 prints: what will run, its progress, and a summary."""

import math
import os
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from mpibench.backends import Setup
from mpibench.base.formatting import count, number, quality
from mpibench.base.units import flop_rate, gigabytes
from mpibench.rank.training.early_stopping import relative_error
from mpibench.rank.training.loop import Evaluation
from mpibench.rank.training.plan import Plan
from mpibench.render.progress import Progress
from mpibench.results import noise_scale
from mpibench.results.run import UNSEEN_LOSS, Run
from mpibench.runtime.stopwatch import Stopwatch
from mpibench.schedulers.detection import detect_launch


class SilentObserver:
    """The observer on every other rank."""

    def step_done(self, steps: int) -> None:
        pass

    def evaluated(self, evaluation: Evaluation) -> None:
        pass


class ProgressLogger:
    def __init__(self, progress: Progress, plan: Plan, setup: Setup, stopwatch: Stopwatch) -> None:
        self._progress, self._plan, self._setup, self._stopwatch = progress, plan, setup, stopwatch

    def step_done(self, steps: int) -> None:
        self._progress.update(
            steps, lambda: f"step {steps}/{self._plan.total_steps}, loss {self._stopwatch.latest_loss:.4f}"
        )

    def evaluated(self, evaluation: Evaluation) -> None:
        result = quality(self._setup.workload.task.metric, evaluation.metric, self._setup.settings.dataset)
        epochs, rest = divmod(evaluation.end_step, self._plan.steps_per_epoch)
        self._progress.say(f"step {evaluation.end_step}: {result}" if rest else f"epoch {epochs}: {result}")


def on_terminal() -> bool:
    """Returns whether a person sees the output. mpirun gives its ranks a terminal even for a log."""
    if not sys.stdout.isatty():
        return False
    if (shown := detect_launch(os.environ).launcher.shows_terminal(os.environ)) is not None:
        return shown
    import psutil

    ours = Path("/proc/self/fd/1").readlink()
    with suppress(OSError):
        for ancestor in psutil.Process().parents():
            if (theirs := Path(f"/proc/{ancestor.pid}/fd/1").readlink()) != ours:
                return str(theirs).startswith(("/dev/pts/", "/dev/tty"))
    return False


def announce(
    name: str, parameters: int, setup: Setup, plan: Plan, ranks: Sequence[Mapping[str, Any]], exchange: str
) -> None:
    settings, recipe = setup.settings, plan.recipe
    hosts = list(dict.fromkeys(rank["host"] for rank in ranks))
    shown = ", ".join(hosts if len(hosts) <= 6 else [*hosts[:3], "...", hosts[-1]])
    devices = Counter(
        (rank["device"].partition(":")[0], rank["processor"], rank["threads"]) for rank in ranks
    )
    jobs = " independent jobs" if settings.jobs else ""
    rate = f"{plan.peak_rate:.4g} for {recipe.optimizer}"
    if plan.peak_rate != plan.scaled_rate:
        rule = f"--lr-scaling {recipe.lr_scaling} would raise it to {plan.scaled_rate:.4g}"
        rate += f" (not scaled up in a throughput run; {rule})"
    elif plan.scaled_rate != recipe.lr:
        rate += f" ({recipe.lr_scaling} rule, from {recipe.lr:g} at batch size {recipe.base_batch_size})"
    if plan.ramp_steps:
        rate += f", reached over {count(math.ceil(plan.ramp_steps), 'step')}"
    _print(
        model=f"{name} in {settings.framework}, {parameters:,} parameters, {settings.effective_precision} "
        "precision",
        data=settings.dataset
        + f", {count(plan.steps_per_epoch, 'step')} per epoch" * plan.pauses_between_epochs,
        ranks=f"{len(ranks)}{jobs} on {count(len(hosts), 'host')} ({shown})",
        devices="; ".join(
            f"{n} × {kind} ({processor}), {count(threads, 'thread')} each"
            for (kind, processor, threads), n in devices.items()
        ),
        exchange=f"{exchange}; {settings.tuning} settings",
        batch=f"{plan.global_batch_size} global, {recipe.batch_size} per rank",
        lr=rate,
        steps=f"{'up to ' * bool(settings.until_error)}{plan.total_steps - plan.warmup_steps} measured, "
        f"after {count(plan.warmup_steps, 'warm-up step')}",
    )


def announce_checkpoint(path: Path, done: int) -> None:
    _print(
        checkpoint=f"{path}; {f'resuming after {done:,} steps' if done else 'starting from the beginning'}"
    )


def announce_weights(path: Path) -> None:
    _print(weights=str(path))


def announce_result(path: Path, file: TextIO | None = None) -> None:
    _print(file, result=str(path))


def summarise(run: Run, file: TextIO | None = None) -> None:
    if run.is_watched:
        _print(file)  # the script's progress bar may not have ended its line
    if run.measured_steps:
        _print(file, **_figures(run))
    for name, explanation in run.flags.items():
        if name not in run.invalidating_flags:
            _print(file, warning=explanation)


def _figures(run: Run) -> dict[str, str]:
    step = run.seconds() / run.measured_steps
    phases = [f"{name} {number(1000 * s)} ms" for name, s in run.phase_seconds().items() if not math.isnan(s)]
    lines = {
        "throughput": f"{number(run.samples_per_second())} samples/s in steady state",
        "step": f"{number(1000 * step)} ms" + (f" ({', '.join(phases)})" if phases else ""),
        "time": f"{number(run.seconds())} s measured, {number(run.ranks.startup_seconds.max())} s start-up, "
        f"{number(run.seconds('process'))} s whole process",
        "loss": f"{run.steps.loss[0]:.4f} in the first step, {run.steps.loss[-1]:.4f} in the last",
    }
    if run.is_rehearsal:
        return {
            "rehearsal": f"one rank of {run.world_size:,}, with global batch size {run.global_batch_size:,}",
            "step": f"{lines['step']}, without communication",
            "memory": f"{gigabytes(run.peak_memory_bytes or 0)} at its peak",
            "next": "give this result and one of `mpibench comm` to `mpibench advise`, for the whole step",
        }
    if run.workload.loss == UNSEEN_LOSS:
        del lines["loss"]
    if run.is_watched:
        lines = _watched_figures(run) | lines
    lines |= _work_figures(run)
    if gpus := _gpu_figures(run):
        lines["gpus"] = gpus
    if (
        run.settings.until_error
        and run.measured_steps < (run.settings.steps or 0)
        and run.status == "complete"
    ):
        error = relative_error(run.measured(run.steps.seconds)[0])
        lines["stopped"] = (
            f"after {run.measured_steps:,} measured steps, with the step time known to within {error:.1%}"
        )
    if link := run.topology.link:
        lines["link"] = f"{link}; {run.exchange.transport or 'unknown transport'}"
    if run.gradient_norms:
        lines["noise"] = f"gradient noise scale: {noise_scale.estimate(run.gradient_norms)}"
    if len(run.epochs.metric):
        lines["quality"] = quality(run.metric, run.epochs.metric[-1], (run.settings.dataset or ""))
    return lines


def _work_figures(run: Run) -> dict[str, str]:
    rate, lines = run.samples_per_second(), {}
    if tokens := run.tokens_per_sample:
        lines["tokens"] = f"{number(tokens * rate)} per second"
        if padding := run.workload.padding_share:
            lines["tokens"] += f", of which {padding:.0%} are padding"
    if flops := (run.workload.flops_per_sample or 0) * rate:
        mfu = f", MFU {flops / peak:.1%}" if (peak := run.peak_flops) else ""
        lines["flops"] = f"{flop_rate(flops)} on all ranks together{mfu}"
    if size := run.peak_memory_bytes:
        lines["memory"] = f"at most {gigabytes(size)} per rank, {'on the GPU' if run.on_gpus else 'resident'}"
    return lines


def _watched_figures(run: Run) -> dict[str, str]:
    """What our own training says before it starts."""
    steps, measured, warmup = run.steps, ~run.steps.warmup, int(run.steps.warmup.sum())
    if run.settings.warmup_steps is not None:  # the other unmeasured steps are probes
        warmup = min(warmup, run.settings.warmup_steps)
    holder = "rank" if run.shape.ranks_per_sample == 1 else "data rank"
    lines = {
        "model": f"{run.model} in {run.framework}, {run.parameters:,} parameters",
        "ranks": f"{run.world_size} on {count(run.nodes, 'host')}, exchange: {run.sync}",
        "batch": f"{run.global_batch_size} global, {run.batch_size} per {holder}, in each optimizer step",
        "steps": f"{run.measured_steps} measured, after {count(warmup, 'warm-up step')}",
    }
    if (trained := run.workload.trained_parameters) not in (None, run.parameters):
        lines["model"] += f", of which {trained:,} are trained"
    if not run.is_data_parallel:
        parts = len(set(run.ranks.model_part.tolist()))
        lines["layout"] = (
            f"{count(run.shape.data_ranks, 'data rank')}; the model is in {count(parts, 'part')}"
        )
        lines["layout"] += f" and {len(run.stages)} stages" * (len(run.stages) > 1)
    if steps.paused is not None and (seconds := steps.paused[measured].sum()):
        lines["left out"] = f"{number(seconds)} s of evaluation and checkpoints"
    return lines


def _gpu_figures(run: Run) -> str:
    """Those that the driver gave."""
    ranks = run.ranks
    figures = {
        "{}% busy": 100 * ranks.gpu_utilisation.mean(),
        "{} MHz": ranks.gpu_clock_hertz.mean() / 1e6,
        "{} W": ranks.gpu_power_watts.mean(),
    }
    return ", ".join(words.format(number(value)) for words, value in figures.items() if math.isfinite(value))


def _print(file: TextIO | None = None, /, **lines: str) -> None:
    with suppress(OSError):  # Ctrl-C also ends `tee`, and the result must still be saved
        print("\n".join(f"{label:<11}{text}" for label, text in lines.items()), file=file, flush=True)
