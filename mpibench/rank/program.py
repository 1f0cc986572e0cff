"""One rank's whole job: assemble, train, record."""

import gc
import math
from contextlib import ExitStack
from functools import partial

import numpy as np

from mpibench.backends import Trainer, exchange_class
from mpibench.progress import Progress
from mpibench.rank import console, provenance
from mpibench.rank.assembly import Assembly, assemble
from mpibench.rank.checks import checksum
from mpibench.rank.control import Control, IndependentControl, LooseControl, Request
from mpibench.rank.description import describe_run
from mpibench.rank.loop import Loop, Observer, Pauses
from mpibench.rank.meters import Meters
from mpibench.rank.page_cache import PageCache
from mpibench.rank.precision import Precision, imprecision
from mpibench.rank.preparation import Preparation
from mpibench.rank.record import gather_run, publish
from mpibench.rank.world import World
from mpibench.settings import Settings


def run(settings: Settings, preparation: Preparation, world: World) -> int:
    job = assemble(settings, preparation, world)
    setup, plan = job.setup, job.plan
    with world.together():
        job.backend.configure(setup)
    exchange_class(setup).start(setup)
    with world.together(), job.blaming_model():
        trainer: Trainer = job.backend.make_trainer(setup)
        trainer.rehearse(job.feed.held_out_batch((0, np.zeros(2, int))))
    trainer.connect()
    cache = PageCache(settings.page_cache, job.feed.dataset, world)
    meters, rank = Meters(world, setup.gpu), dict(job.wiring.row)
    ranks = world.comm.gather(rank)
    loop = Loop(plan, trainer, _control(job, trainer), meters)

    with ExitStack() as stack, job.blaming_model():
        observer: Observer = console.Silent()
        if world.rank == 0:
            exchange = setup.sync + (f", as {job.why_not_horovod}" if job.why_not_horovod else "")
            console.announce(job.model.name, trainer.parameters, setup, plan, ranks, exchange)
            progress = stack.enter_context(
                Progress("training", plan.total_steps, terminal=console.on_terminal())
            )
            observer = console.Commentary(progress, plan, setup, trainer.stopwatch)
        rank |= {"startup_seconds": provenance.process_seconds(), "load_seconds": job.load_seconds}
        gc.freeze()  # or a collection would walk the whole framework in the middle of a step
        gc.enable()
        if settings.jobs:
            world.comm.Barrier()  # they start together, and then never wait for each other
        pauses = Pauses(
            (world.alone if settings.jobs else world.comm).Barrier,
            partial(_evaluate, job, trainer),
            before_epoch=cache.before_epoch,
        )
        loop.train(job.feed.training(plan.total_steps, trainer.upload), pauses, observer)

    rank |= meters.columns()
    rank["weights_checksum"] = checksum(trainer.weights())
    rank["peak_device_bytes"] = float(trainer.peak_device_bytes() or math.nan)
    steps, flags = world.comm.allreduce(loop.done, min), job.flags | cache.flags
    if settings.until_error and not loop.stopped_by and world.rank == 0:
        flags |= imprecision(trainer.stopwatch, plan.warmup_steps, settings.until_error)
    result = gather_run(
        world,
        table=trainer.stopwatch.table()[:steps],
        rank=rank,
        warmup_steps=plan.warmup_steps,
        learning_rates=[plan.learning_rate(step) for step in range(steps)],
        evaluations=loop.evaluations,
        flags=flags,
        exchange=job.link.describe(trainer.library, world) | trainer.facts,
        topology=job.wiring.topology,
        **(describe_run(job, preparation, trainer) if world.rank == 0 else {}),
    )
    with world.together():
        if result and job.destination:
            publish(result, job.destination)
    return 0


def _control(job: Assembly, trainer: Trainer) -> Control:
    settings, world = job.setup.settings, job.setup.world
    error = settings.until_error if world.rank == 0 else None
    precision = error and Precision(trainer.stopwatch, job.plan.warmup_steps, error)
    kind = IndependentControl if settings.jobs else LooseControl if job.setup.sync == "none" else Control
    return kind(world.comm, lambda: Request.ENOUGH if precision and precision.reached() else 0)


def _evaluate(job: Assembly, trainer: Trainer) -> float:
    """The metric over the held-out data, on rank 0."""
    task, world = job.setup.workload.task, job.setup.world
    comm = world.alone if job.setup.settings.jobs else world.comm
    ranks = comm.gather([task.evidence(trainer.predict(batch), batch) for batch in job.feed.held_out()])
    return task.quality(np.concatenate([part for parts in ranks for part in parts])) if ranks else math.nan
