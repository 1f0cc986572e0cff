"""One rank's whole job: assemble, train, record."""

import math
import shlex
from contextlib import ExitStack
from typing import Any

import msgspec
import numpy as np

from mpibench.backends import Trainer, exchange_class
from mpibench.progress import Progress
from mpibench.rank import console, loop, provenance
from mpibench.rank.assembly import Assembly, assemble
from mpibench.rank.checks import checksum
from mpibench.rank.preparation import Preparation
from mpibench.rank.record import describe_rank, gather_run, publish
from mpibench.rank.world import World
from mpibench.settings import Settings
from mpibench.workload.tasks import Adversarial

_PICTURES = 64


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
    rank = describe_rank(world, setup.gpu, setup.threads)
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
        batches = job.feed.training(plan.total_steps)
        evaluations = loop.train(
            plan, trainer, batches, lambda: _evaluate(job, trainer), world.comm.Barrier, observer
        )

    rank["weights_checksum"] = checksum(trainer.weights())
    rank["peak_device_bytes"] = float(trainer.peak_device_bytes() or math.nan)
    result = gather_run(
        world,
        table=trainer.stopwatch.table(),
        rank=rank,
        warmup_steps=plan.warmup_steps,
        learning_rates=[plan.learning_rate(step) for step in range(plan.total_steps)],
        evaluations=evaluations,
        flags=job.flags,
        **(_description(job, preparation, trainer) if world.rank == 0 else {}),
    )
    with world.together():
        if result and job.destination:
            publish(result, job.destination)
    return 0


def _evaluate(job: Assembly, trainer: Trainer) -> float:
    """The metric over the held-out data, on rank 0."""
    task, world = job.setup.workload.task, job.setup.world
    evidence = world.comm.gather(
        [task.evidence(trainer.predict(batch), batch) for batch in job.feed.held_out()]
    )
    return (
        math.nan if world.rank else task.quality(np.concatenate([part for rank in evidence for part in rank]))
    )


def _description(job: Assembly, preparation: Preparation, trainer: Trainer) -> dict[str, Any]:
    setup, plan, dataset = job.setup, job.plan, job.feed.dataset
    settings, task = setup.settings, setup.workload.task
    resolved = {
        "size": job.sizes,
        "sync": setup.sync,
        "device": "cuda" if setup.gpu else "cpu",
        "threads": setup.threads,
        "precision": settings.arithmetic,
        "global_batch_size": plan.global_batch_size,
        "steps": plan.total_steps - plan.warmup_steps,
        "warmup_steps": plan.warmup_steps,
    }
    packages = ["horovod"] if setup.sync == "horovod" else []
    return {
        "model": job.model.name,
        "framework": settings.framework,
        "sync": setup.sync,
        "global_batch_size": plan.global_batch_size,
        "learning_rate": plan.scaled_rate,
        "parameters": trainer.parameters,
        "command": shlex.join(preparation.command),
        "metric": task.metric,
        "higher_is_better": task.higher_is_better,
        "settings": msgspec.structs.asdict(settings) | msgspec.structs.asdict(plan.recipe) | resolved,
        "workload": {
            "task": task.name,
            "loss": task.loss,
            "flops_per_sample": setup.workload.training_flops(),
            "gradient_bytes": trainer.parameters * (2 if settings.compression == "fp16" else 4),
            "file_digest": job.model.digest,
        },
        "data": {
            "location": dataset.location and str(dataset.location),
            "mode": settings.data_mode,
            "file_system": dataset.location and provenance.file_system(dataset.location),
            "train_samples": len(dataset.train),
            "held_out_samples": len(dataset.held_out),
            "steps_per_epoch": plan.steps_per_epoch,
            **dataset.facts,
        },
        "exchange": job.link.describe(trainer.library) | trainer.facts,
        "tuning": {**preparation.tuning, **trainer.tuning},
        "software": provenance.software_versions(*packages) | job.backend.versions(),
        "environment": preparation.environment,
        "samples": _pictures(job, trainer) if isinstance(task, Adversarial) else None,
    }


def _pictures(job: Assembly, trainer: Trainer) -> np.ndarray:
    generated = trainer.predict(job.feed.held_out_batch((0, np.zeros(_PICTURES, int))))[:, 0]
    return np.asarray(np.clip(np.nan_to_num(generated) * 127.5 + 128, 0, 255), np.uint8)
