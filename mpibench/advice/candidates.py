"""Each size as something to request: its time and its cost."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mpibench.advice.allocation import Allocation
from mpibench.advice.safe_batches import SafeBatches
from mpibench.advice.work import Work
from mpibench.config.shape import Shape
from mpibench.prediction import uncertainty
from mpibench.prediction.batch_size.critical import CriticalBatch
from mpibench.prediction.duration import Overheads
from mpibench.prediction.estimate import Prediction
from mpibench.prediction.failed_sizes import Attempt
from mpibench.prediction.memory import Size
from mpibench.prediction.series import Series
from mpibench.results.run import Run
from mpibench.runs.points import Point
from mpibench.workload.learning_rate import scaled_rate


@dataclass(frozen=True)
class Option:
    series: Series
    prediction: Prediction
    ranks: int
    threads: int
    global_batch_size: int
    learner: Run  # whose data and recipe it takes
    epochs: int | None  # to ask for; for a target, enough for the upper bound
    steps: float  # of the job. Infinite if its length is not known
    training_seconds: float  # in steady state; if the work is unknown, of one sample
    seconds: tuple[float, float, float] | None  # whole process, with its 90% interval
    effort: float  # device time for the work, without start-up and the samples that do not fill a batch
    learning_doubt: str | None  # why it may not learn
    # Against the option that trains most cheaply, with its interval. None without a baseline.
    efficiency: tuple[float, float, float] | None = None

    @property
    def point(self) -> Point:
        """Returns the nearest measured point."""
        return self.series.nearest(self.prediction.workers)

    @property
    def allocation(self) -> Allocation:
        return Allocation(self.series, self.ranks, self.threads, self.prediction.nodes)

    @property
    def shape(self) -> Shape:
        nodes = self.prediction.nodes or 1
        return Shape(self.ranks, nodes, self.global_batch_size, self.point.shape.ranks_per_sample)

    @property
    def size(self) -> Size:
        return Size(self.ranks, self.shape.ranks_per_node, self.shape.batch_size)

    @property
    def peak_memory_bytes(self) -> int | None:
        peak = self.series.memory and self.series.memory.peak(self.size)
        return round(peak) if peak else None

    @property
    def fits(self) -> bool:
        series, size = self.series, self.size
        if self.prediction.measured or not series.memory:
            return True
        if series.asked_per_node and size.per_node > (series.room or math.inf):  # its nodes are larger
            size = size._replace(per_node=self.point.layout.ranks_per_node)
        return series.memory.fits(size)

    @property
    def obstacle(self) -> str | None:
        """Returns why this job would not run, learn or be accepted. Such a job is never chosen."""
        failure = self.series.attempts.objection(Attempt(self.ranks, self.threads, self.size.batch_size))
        refusal = self.allocation.refusal(self.seconds and self.seconds[2])
        return failure or refusal or self._why_not_this_training() or self.learning_doubt

    def _why_not_this_training(self) -> str | None:
        run, command = self.point.first, self.series.own_command
        if run.sync == "none" and self.ranks > 1 and not run.reported:
            return "no measured run exchanged gradients, so several ranks would not train one model"
        if "same_batches" in run.flags and run.shape.ranks_per_sample > 1:
            return "its ranks would all train on the same samples"
        if command and not command.can_start(self.point, self.ranks, self.prediction.nodes or 1):
            return (
                "it is not known how the command would start that size. Sweep it with {nodes} and "
                "{ranks_per_node} among its arguments"
            )
        if command and command.told_batch_size(self.point, self.ranks, self.global_batch_size) is None:
            return (
                "it is not known which arguments would give that size. Sweep the script with {batch_size} "
                "among its arguments"
            )
        passes = self.learner.settings.accumulate or 1
        if not run.reported and self.size.batch_size % passes:
            return f"--accumulate {passes} cannot split their batch size evenly"
        return None

    @property
    def devices(self) -> int:
        return self.allocation.devices

    @property
    def device_name(self) -> str:
        run = self.series.curve.baseline.first
        if self.series.on_gpus:
            return "GPU"
        return "core" if not run.reported or run.reported.threads else "device"

    @property
    def time(self) -> float:
        return self.seconds[0] if self.seconds else self.training_seconds

    @property
    def cost(self) -> float:
        return self.time * self.allocation.charged_devices

    @property
    def hours(self) -> tuple[float, ...] | None:
        return self._hours_of(self.devices)

    @property
    def charged_hours(self) -> tuple[float, ...] | None:
        return self._hours_of(self.allocation.charged_devices)

    @property
    def node_hours(self) -> tuple[float, ...] | None:
        return self._hours_of(self.prediction.nodes)

    def _hours_of(self, amount: int | None) -> tuple[float, ...] | None:
        if not (self.seconds and amount):
            return None
        return tuple(amount * seconds / 3600 for seconds in self.seconds)

    @property
    def learning_rate(self) -> float | None:
        given = self.learner.settings
        if self.learner.reported or not (given.lr and given.base_batch_size and given.lr_scaling):
            return None
        ratio = self.global_batch_size / given.base_batch_size
        return scaled_rate(given.lr, given.lr_scaling, ratio, self.steps)

    @property
    def joules(self) -> float | None:
        """Returns the energy of the GPUs, at the power that they drew at the nearest measured size."""
        run = self.point.first
        if not (self.seconds and run.measured_steps and run.joules() > 0):
            return None
        metered_ranks = 1 if run.is_rehearsal else run.world_size
        return run.joules() / run.seconds() / metered_ranks * self.ranks * self.training_seconds


def options_of(
    predictions: Sequence[tuple[Series, Prediction]],
    work: Work,
    safe: SafeBatches,
    chosen_ranks: int | None = None,
) -> tuple[list[Option], list[Size]]:
    """Returns the options, and the sizes that were left out as they would not fit in memory.

    A size that the user has chosen is an option even if its prediction is speculation.
    """
    found = [
        option
        for series, prediction in predictions
        if prediction.measured
        or (series.trusted and not prediction.speculation)
        or prediction.workers == chosen_ranks
        if (option := _option(series, prediction, work, safe))
    ]
    distinct = {
        (o.ranks, o.threads, o.global_batch_size, o.prediction.nodes): o
        for o in sorted(found, key=_trust)
        if o.fits
    }
    options = sorted(distinct.values(), key=lambda option: (option.devices, option.global_batch_size))
    too_large = sorted({option.size for option in found if not option.fits})
    return _with_efficiencies(options), too_large


def _trust(option: Option) -> tuple[bool, float]:
    return option.prediction.measured, -option.time


def _with_efficiencies(options: list[Option]) -> list[Option]:
    measured_sizes = {option.devices for option in options if option.prediction.measured}
    if len(measured_sizes) < 2 and not any(option.series.has_baseline for option in options):
        return options
    learning = [option for option in options if not option.learning_doubt] or options
    least = min(option.effort for option in learning)
    smallest = min(learning, key=lambda option: (option.devices, option.effort))
    rated = []
    for option in options:
        value = least / option.effort
        slow, fast = (1, 1) if option.devices == smallest.devices else _spread_against(option, smallest)
        rated.append(replace(option, efficiency=(value, value * slow, value * fast)))
    return rated


def _spread_against(option: Option, other: Option) -> tuple[float, float]:
    """Returns the factors on the ratio of their speeds. It is never narrower than in the scaling table."""
    own, theirs = (list(map(math.log, each.prediction.spread)) for each in (option, other))
    slow, fast = math.exp(-math.hypot(own[0], theirs[1])), math.exp(math.hypot(own[1], theirs[0]))
    speedup = option.series.curve.speedup(option.point)
    if option.prediction.measured and speedup.low and speedup.high:
        return min(slow, speedup.low / speedup.value), max(fast, speedup.high / speedup.value)
    return slow, fast


def _option(series: Series, prediction: Prediction, work: Work, safe: SafeBatches) -> Option | None:
    point, batch = series.nearest(prediction.workers), prediction.global_batch_size
    ranks, threads = series.ranks_and_threads(prediction.workers)
    run, epochs, asked_epochs, doubt = point.first, work.epochs, work.epochs, uncertainty.LONG_RUN
    if work.epoch_size and batch > work.epoch_size:
        return None
    per_epoch = work.epoch_size and work.epoch_size // (batch or 1) * (batch or 1)
    amount: float | None  # samples, or multiples of the measured work
    to_target = work.learning and not work.epochs
    if work.learning and not (batch and per_epoch and run.counts_samples and work.learning.covers(batch)):
        return None
    if isinstance(work.learning, CriticalBatch) and per_epoch and to_target:
        amount = work.learning.fit.steps(batch) * batch
        epochs, doubt = amount / per_epoch, math.hypot(doubt, work.learning.fit.error)
        asked_epochs = epochs * math.exp(uncertainty.Z90 * work.learning.fit.error)
    elif work.noise and work.noise.target and epochs:
        asked_epochs = epochs = epochs * work.noise.factor(batch)
        amount = work.epoch_size and work.epoch_size * epochs
    elif run.counts_samples:
        amount = per_epoch and epochs and per_epoch * epochs
    else:
        amount = epochs / run.settings.epochs if epochs and run.settings.epochs else 1
    training, seconds = prediction.seconds_per_sample * (amount or 1), None
    if amount:
        overheads = Overheads.of(point)
        slow, fast = prediction.with_errors(work=doubt).spread
        total = training * (1 + overheads.pause_share) + overheads.seconds(epochs or 0, ranks)
        # The job runs for whole epochs, and start-up varies far more than steps do.
        most = (
            math.ceil(asked_epochs) / epochs if (to_target or work.noise) and asked_epochs and epochs else 1
        )
        steady, startup = total - overheads.startup_seconds, overheads.startup_seconds
        longest = steady * max(1 / slow, most / prediction.spread[0])
        shortest = steady / fast + uncertainty.SHORTEST_STARTUP * startup
        seconds = total, shortest, longest + uncertainty.LONGEST_STARTUP * startup
    learner = safe.learner(batch, run)
    whole_epochs = math.ceil(asked_epochs) if asked_epochs else None
    effort = (
        (training if to_target else prediction.seconds_per_sample)
        * ranks
        * (1 if series.on_gpus else threads)
    )
    objection = safe.objection(batch, learner, prediction.measured)
    steps = whole_epochs * per_epoch // batch if whole_epochs and per_epoch and batch else math.inf
    job = ranks, threads, batch, learner, whole_epochs, steps
    return Option(series, prediction, *job, training, seconds, effort, objection)
