"""One rank's whole job: assemble, train, record."""

import gc
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from mpibench.backends import Trainer, exchange_class
from mpibench.errors import OUT_OF_MEMORY, BadInput
from mpibench.progress import Progress
from mpibench.rank import console
from mpibench.rank.assembly import Assembly, assemble
from mpibench.rank.preparation import Preparation
from mpibench.rank.saving.recording import Recording
from mpibench.rank.training.control import Control, IndependentControl, LooseControl, Request
from mpibench.rank.training.loop import Loop, Observer, Pauses
from mpibench.rank.training.meters import Meters
from mpibench.rank.training.precision import Precision
from mpibench.rank.training.wishes import SnapshotTimer, wishing
from mpibench.rank.world import World
from mpibench.settings import Settings
from mpibench.watchdog import pulse


def run(settings: Settings, preparation: Preparation, world: World) -> int:
    job = assemble(settings, preparation, world)
    preparation.watch.stage("building the network")
    trainer = _trainer(job)
    earlier = job.checkpoint.restore(trainer) if job.checkpoint else None
    timer, meters = SnapshotTimer(settings.snapshot_seconds), Meters(world, job.setup.gpu)
    loop = Loop(
        job.plan, trainer, _control(job, trainer, timer), meters, earlier.evaluations if earlier else ()
    )

    with _observer(job, trainer, loop.done) as observer, job.blaming_model():
        recording = Recording(job, trainer, loop, meters, earlier)

        def snapshot() -> None:
            with timer.taking():
                recording.snapshot()

        gc.freeze()  # or a collection would walk the whole framework in the middle of a step
        gc.enable()
        preparation.watch.stage("training", saves=True)
        world.comm.Barrier()  # --jobs start together, and then never wait for each other
        barrier = (world.alone if settings.jobs else world.comm).Barrier
        pauses = Pauses(barrier, partial(_evaluate, job, trainer), snapshot, job.cache.before_epoch)
        loop.train(job.feed.training(job.plan.total_steps, trainer.upload, loop.done), pauses, observer)
    preparation.watch.stage("saving", saves=True)
    recording.finish()
    return 0


def _trainer(job: Assembly) -> Trainer:
    setup = job.setup
    with setup.world.together():
        job.backend.configure(setup)
    exchange_class(setup).start(setup)
    with setup.world.together(), _explaining_input(job), job.blaming_model():
        trainer: Trainer = job.backend.make_trainer(setup)
        trainer.rehearse(job.feed.held_out_batch((0, np.zeros(2, int))))
    trainer.connect()
    return trainer


@contextmanager
def _explaining_input(job: Assembly) -> Iterator[None]:
    """A network of the framework's own layers fails on the wrong input without passing a line of its file."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if job.model.built_in or re.search(OUT_OF_MEMORY, str(error)):
            raise
        shape, cause = job.setup.workload.task.shapes[0][0], str(error).strip()
        images = " An image's shape is (height, width, channels)." if len(shape) == 3 else ""
        raise BadInput(
            f"{job.model.path}: the network fails on samples of shape {shape}.{images}\n{cause}"
        ) from None


def _control(job: Assembly, trainer: Trainer, timer: SnapshotTimer) -> Control:
    settings, world, watch = job.setup.settings, job.setup.world, job.preparation.watch
    conditions: dict[Request, Callable[[], bool]] = {Request.INTERRUPT: lambda: watch.interrupted}
    if world.rank == 0:
        conditions[Request.SNAPSHOT] = timer.is_due
        if settings.until_error:
            precision = Precision(trainer.stopwatch, job.plan.warmup_steps, settings.until_error)
            conditions[Request.ENOUGH] = precision.reached
    kind = IndependentControl if settings.jobs else LooseControl if job.setup.sync == "none" else Control
    return kind(world.comm, wishing(conditions))


@contextmanager
def _observer(job: Assembly, trainer: Trainer, done: int) -> Iterator[Observer]:
    setup, plan = job.setup, job.plan
    if not (ranks := setup.world.comm.gather(job.wiring.row)):
        yield console.Silent()
        return
    exchange = setup.sync + (f", as {job.why_not_horovod}" if job.why_not_horovod else "")
    console.announce(job.model.name, trainer.parameters, setup, plan, ranks, exchange)
    if job.checkpoint:
        console.announce_checkpoint(job.checkpoint.path, done)
    with Progress("training", plan.total_steps, terminal=console.on_terminal()) as progress:
        job.preparation.watch.before_leaving.append(progress.close)  # or the cursor would stay hidden
        yield console.Commentary(progress, plan, setup, trainer.stopwatch)


def _evaluate(job: Assembly, trainer: Trainer) -> float:
    """The metric over the held-out data, on rank 0."""
    task, world = job.setup.workload.task, job.setup.world
    evidence = []
    for batch in job.feed.held_out():
        evidence.append(task.evidence(trainer.predict(batch), batch))
        pulse.beat()
    pulse.advance()
    ranks = (world.alone if job.setup.settings.jobs else world.comm).gather(evidence)
    return task.quality(np.concatenate([part for parts in ranks for part in parts])) if ranks else math.nan
