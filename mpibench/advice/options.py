"""Each size as something to request: its time and its cost."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mpibench.advice.critical_batch import CriticalBatch
from mpibench.advice.duration import Overheads
from mpibench.advice.prediction import Z90, Prediction
from mpibench.advice.series import Series
from mpibench.advice.work import Work
from mpibench.base.formatting import count
from mpibench.report.memory import Size
from mpibench.results.run import Run
from mpibench.sweep.site import slurm_seconds

_LONG_RUN_ERROR = 0.04  # an hour of training meets what a minute of it does not


@dataclass(frozen=True)
class Option:
    series: Series
    prediction: Prediction
    ranks: int
    threads: int
    global_batch_size: int
    learner: Run  # whose data and recipe it takes
    epochs: int | None  # to ask for; for a target, enough for the upper bound
    training_seconds: float  # in steady state; if the work is unknown, of one sample
    seconds: tuple[float, float, float] | None  # whole process, with its 90% interval
    effort: float  # device time for the work, without start-up and the samples that do not fill a batch
    efficiency: float = math.nan  # against the option that trains most cheaply

    @property
    def size(self) -> Size:
        per_node = math.ceil(self.ranks / (self.prediction.nodes or 1))
        return Size(self.ranks, per_node, self.global_batch_size // self.ranks)

    @property
    def peak_memory_bytes(self) -> int | None:
        peak = self.series.memory and self.series.memory.peak(self.size)
        return round(peak) if peak else None

    @property
    def fits(self) -> bool:
        return self.prediction.measured or not self.series.memory or self.series.memory.fits(self.size)

    @property
    def devices(self) -> int:
        """GPUs, or cores."""
        return self.ranks * (1 if self.series.curve.baseline.first.on_gpus else self.threads)

    @property
    def device_name(self) -> str:
        run = self.series.curve.baseline.first
        return "GPU" if run.on_gpus else "core" if not run.reported or run.reported.threads else "device"

    @property
    def caveats(self) -> list[str]:
        """What the data could not settle, or the site would refuse."""
        series, beyond = self.series, self.prediction.workers > self.series.largest
        longest = slurm_seconds(series.target.max_time) or math.inf
        found = {
            "The table does not give the number of nodes, so its runs may not have used a network.": (
                beyond and series.curve.over == "ranks" and not series.per_node
            ),
            "It is not known whether a node has that many cores.": (
                beyond and series.curve.over == "threads" and not series.node_cpus
            ),
            "The table has no device column, so the script asks for no GPUs.": self.device_name == "device",
            f"The site charges whole nodes, here {count(self.charged_devices, self.device_name)}.": (
                self.charged_devices > self.devices
            ),
            "The job may exceed the site's max_time.": self.seconds and self.seconds[2] > longest,
            "The back-test had a large error, so only measured sizes were considered.": not series.trusted,
        }
        return [words for words, holds in found.items() if holds]

    @property
    def time(self) -> float:
        return self.seconds[0] if self.seconds else self.training_seconds

    @property
    def hours(self) -> tuple[float, ...] | None:
        return self.seconds and tuple(self.devices * seconds / 3600 for seconds in self.seconds)

    @property
    def charged_devices(self) -> int:
        """All those of its nodes, where the site profile says how many that is and gives whole nodes."""
        target, run = self.series.target, self.series.curve.baseline.first
        per_node = target.cores_per_node if self.device_name == "core" else target.gpus_per_node
        whole = target.exclusive and run.scheduler.get("exclusive", True) and self.prediction.nodes
        return max(self.devices, (per_node or 0) * (whole or 0))

    @property
    def charged_hours(self) -> tuple[float, ...] | None:
        return self.seconds and tuple(self.charged_devices * seconds / 3600 for seconds in self.seconds)

    @property
    def node_hours(self) -> tuple[float, ...] | None:
        nodes = self.prediction.nodes
        return tuple(nodes * seconds / 3600 for seconds in self.seconds) if self.seconds and nodes else None

    @property
    def learning_rate(self) -> float | None:
        given = self.learner.settings
        if self.learner.reported or not given.keys() >= {"lr", "base_batch_size", "lr_scaling"}:
            return None
        power = {"none": 0, "linear": 1, "sqrt": 0.5}[given["lr_scaling"]]
        return float(given["lr"] * (self.global_batch_size / given["base_batch_size"]) ** power)

    @property
    def joules(self) -> float | None:
        """Of the GPUs, at the power that they drew at the nearest measured size."""
        run = self.series.nearest(self.prediction.workers).first
        if not (self.seconds and run.measured_steps and run.joules() > 0):
            return None
        return run.joules() / run.seconds() / run.world_size * self.ranks * self.training_seconds


def options_of(
    predictions: Sequence[tuple[Series, Prediction]], work: Work
) -> tuple[list[Option], list[Size]]:
    """Also returns the sizes that were left out, as they would not fit in memory."""
    found = [
        option
        for series, prediction in predictions
        if prediction.measured or (series.trusted and not prediction.speculation)
        if (option := _option(series, prediction, work))
    ]
    distinct = {
        (o.ranks, o.threads, o.global_batch_size, o.prediction.nodes): o
        for o in sorted(found, key=_trust)
        if o.fits
    }
    least = min((option.effort for option in distinct.values()), default=0)
    options = [replace(o, efficiency=least / o.effort) for o in distinct.values()]
    too_large = sorted({option.size for option in found if not option.fits})
    return sorted(options, key=lambda option: (option.devices, option.global_batch_size)), too_large


def _trust(option: Option) -> tuple[bool, float]:
    return option.prediction.measured, -option.time


def _option(series: Series, prediction: Prediction, work: Work) -> Option | None:
    workers, over_ranks = prediction.workers, series.curve.over == "ranks"
    point = series.nearest(workers)
    ranks, threads = (workers, point.threads) if over_ranks else (point.ranks, workers)
    batch = point.global_batch_size if prediction.measured else series.global_batch_size(workers)
    run, epochs, asked_epochs, doubt = point.first, work.epochs, work.epochs, _LONG_RUN_ERROR
    if work.epoch_size and batch > work.epoch_size:
        return None
    per_epoch = work.epoch_size and work.epoch_size // (batch or 1) * (batch or 1)
    amount: float | None  # samples, or multiples of the measured work
    waste = 1.0  # the factor on the samples, for a batch of this size
    to_target = work.learning and not work.epochs
    if work.learning and not (batch and per_epoch and run.counts_samples and work.learning.covers(batch)):
        return None
    if isinstance(work.learning, CriticalBatch) and per_epoch and to_target:
        amount = work.learning.fit.steps(batch) * batch
        epochs, doubt = amount / per_epoch, math.hypot(doubt, work.learning.fit.error)
        asked_epochs = epochs * math.exp(Z90 * work.learning.fit.error)
    elif work.noise and epochs:
        epochs, waste = epochs * work.noise.factor(batch), work.noise.factor(batch)
        amount = work.epoch_size and work.epoch_size * epochs
        doubt, asked_epochs = math.hypot(doubt, work.noise.error(batch)), epochs
    elif run.counts_samples:
        amount = per_epoch and epochs and per_epoch * epochs
    else:
        amount = epochs / run.settings["epochs"] if epochs else 1
    training, seconds = prediction.seconds_per_sample * (amount or 1), None
    if amount:
        overheads = Overheads.of(point)
        slow, fast = prediction.with_errors(work=doubt).spread
        total = training + overheads.seconds(epochs or 0, ranks)
        # The job runs for whole epochs, and start-up varies far more than steps do.
        most = (
            math.ceil(asked_epochs) / epochs if (to_target or work.noise) and asked_epochs and epochs else 1
        )
        steady, startup = total - overheads.startup_seconds, overheads.startup_seconds
        longest = steady * max(1 / slow, most / prediction.spread[0])
        seconds = total, steady / fast + 0.7 * startup, longest + 1.5 * startup
    learner = work.learning.recipe(batch) if work.learning else work.noise.run if work.noise else run
    whole_epochs = math.ceil(asked_epochs) if asked_epochs else None
    effort = (
        (training if to_target else prediction.seconds_per_sample * waste)
        * ranks
        * (1 if run.on_gpus else threads)
    )
    return Option(series, prediction, ranks, threads, batch, learner, whole_epochs, training, seconds, effort)
