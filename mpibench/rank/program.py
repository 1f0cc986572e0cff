"""One rank's whole job: assemble, train, record."""

import math
from contextlib import ExitStack
from functools import partial

import numpy as np

from mpibench.backends import Trainer, exchange_class
from mpibench.progress import Progress
from mpibench.rank import console, loop, provenance
from mpibench.rank.assembly import Assembly, assemble
from mpibench.rank.checks import checksum
from mpibench.rank.description import describe_run
from mpibench.rank.meters import Meters
from mpibench.rank.page_cache import PageCache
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

    with ExitStack() as stack, job.blaming_model():
        observer: loop.Observer = console.Silent()
        if world.rank == 0:
            exchange = setup.sync + (f", as {job.why_not_horovod}" if job.why_not_horovod else "")
            console.announce(job.model.name, trainer.parameters, setup, plan, ranks, exchange)
            progress = stack.enter_context(
                Progress("training", plan.total_steps, terminal=console.on_terminal())
            )
            observer = console.Commentary(progress, plan, setup, trainer.stopwatch)
        rank |= {"startup_seconds": provenance.process_seconds(), "load_seconds": job.load_seconds}
        barrier = world.comm.Barrier
        if settings.jobs:  # they start together, and then never wait for each other
            barrier()
            barrier = world.alone.Barrier
        batches = job.feed.training(plan.total_steps, trainer.upload)
        evaluate = partial(_evaluate, job, trainer)
        evaluations = loop.train(
            plan, trainer, batches, evaluate, barrier, observer, meters, cache.before_epoch
        )

    rank |= meters.columns()
    rank["weights_checksum"] = checksum(trainer.weights())
    rank["peak_device_bytes"] = float(trainer.peak_device_bytes() or math.nan)
    result = gather_run(
        world,
        table=trainer.stopwatch.table(),
        rank=rank,
        warmup_steps=plan.warmup_steps,
        learning_rates=[plan.learning_rate(step) for step in range(plan.total_steps)],
        evaluations=evaluations,
        flags=job.flags | cache.flags,
        exchange=job.link.describe(trainer.library, world) | trainer.facts,
        topology=job.wiring.topology,
        **(describe_run(job, preparation, trainer) if world.rank == 0 else {}),
    )
    with world.together():
        if result and job.destination:
            publish(result, job.destination)
    return 0


def _evaluate(job: Assembly, trainer: Trainer) -> float:
    """The metric over the held-out data, on rank 0."""
    task, world = job.setup.workload.task, job.setup.world
    comm = world.alone if job.setup.settings.jobs else world.comm
    ranks = comm.gather([task.evidence(trainer.predict(batch), batch) for batch in job.feed.held_out()])
    return task.quality(np.concatenate([part for parts in ranks for part in parts])) if ranks else math.nan
