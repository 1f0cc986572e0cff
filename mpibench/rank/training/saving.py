"""Keeps a training run's result on disk: snapshots while it runs, and the whole when it ends."""

import itertools
import math
from array import array
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np

from mpibench.backends import Trainer
from mpibench.base.formatting import count
from mpibench.errors import Interrupted, MpibenchError
from mpibench.rank import console
from mpibench.rank.rehearsing.result import as_rehearsal
from mpibench.rank.run_context import RunContext
from mpibench.rank.saving import provenance
from mpibench.rank.saving.checkpoint import History
from mpibench.rank.saving.checks import checksum
from mpibench.rank.saving.description import describe_run, pictures
from mpibench.rank.saving.gathering import gather_run, publish, require_validity
from mpibench.rank.saving.result_writer import ResultWriter
from mpibench.rank.saving.step_log import gather_step_log
from mpibench.rank.saving.weights import save_weights
from mpibench.rank.training.control import ControlRequest
from mpibench.rank.training.early_stopping import imprecision_warning
from mpibench.rank.training.loop import Loop
from mpibench.rank.training.meters import Meters
from mpibench.results.arrays import GradientNorms
from mpibench.results.run import Run
from mpibench.results.step_log import StepLog
from mpibench.runtime.world import CollectiveError

T = TypeVar("T")


class TrainingResults:
    """Its methods are collective."""

    def __init__(
        self,
        context: RunContext,
        trainer: Trainer,
        loop: Loop,
        meters: Meters,
        earlier: History | None,
        gradient_norms: list[tuple[float, ...]],
    ) -> None:
        self._context, self._trainer, self._loop, self._meters = context, trainer, loop, meters
        self._earlier, self._gradient_norms = earlier, gradient_norms
        self._world = context.setup.world.real
        self._started = earlier.started if earlier else provenance.started()
        self._warmup = [*(earlier.warmup if earlier else ()), (loop.done, loop.window_opens)]
        self._description = describe_run(context, trainer) if self._world.rank == 0 else {}
        self._fingerprints = context.fingerprints() if self._world.rank == 0 else {}
        self._rates = array("d")
        self._writer = context.destination and ResultWriter(context.destination, context.startup.watchdog)
        self._row = context.placement_record.row | {
            "startup_seconds": provenance.process_seconds(),
            "load_seconds": context.load_seconds,
        }

    def noting_first_step(self, batches: Iterator[T]) -> Iterator[T]:
        """Not collective. The memory of the first step has few of the holes that later steps leave."""
        yield from itertools.islice(batches, 1)
        self._row["first_step_memory_bytes"] = provenance.peak_resident_bytes()
        yield from batches

    def snapshot(self) -> None:
        result = self._gather("running", {})
        if result and self._writer:
            self._writer.snapshot(result)
        self._checkpoint()
        self._world.comm.Barrier()  # or rank 0's writing would count as the others' next wait

    def finish(self) -> None:
        context, loop, trainer = self._context, self._loop, self._trainer
        steps = self._world.comm.allreduce(loop.done, min)
        evaluated = any(each.end_step == steps for each in loop.evaluations)
        unfinished = steps < context.plan.total_steps or (
            context.plan.evaluates_after(steps) and not evaluated
        )
        interrupted = self._world.comm.allreduce(
            unfinished and ControlRequest.ENOUGH not in loop.stopped_by, max
        )
        warnings = {}
        if context.setup.settings.until_error and not loop.stopped_by and self._world.rank == 0:
            warnings = imprecision_warning(
                trainer.stopwatch, context.plan.warmup_steps, context.setup.settings.until_error
            )
        result = self._gather("interrupted" if interrupted else "complete", warnings)
        try:
            with self._world.share_errors():
                if result and self._writer:
                    publish(result, self._writer)
            if context.checkpoint and not interrupted:
                with self._world.share_errors():
                    if path := save_weights(trainer, context.checkpoint.weights_path, self._world.rank):
                        console.announce_weights(path)
        except CollectiveError:
            self._checkpoint()  # which may lie on another disk, and holds every step too
            raise
        if interrupted:
            self._checkpoint()  # after the result, whose file it names
        with self._world.share_errors():
            if interrupted:
                can_resume = context.checkpoint and not (self._writer and self._writer.complaints)
                resumes = " The same command resumes it." if can_resume else ""
                raise Interrupted(f"interrupted after {count(steps, 'step')}, which are saved.{resumes}")
            if context.checkpoint:
                context.checkpoint.remove()
            if result:
                require_validity(result)

    def _gather(self, status: str, warnings: dict[str, str]) -> Run | None:
        context, trainer, world = self._context, self._trainer, self._world
        steps, final = world.comm.allreduce(self._loop.done, min), status != "running"
        row: dict[str, Any] = {
            **self._row,
            "peak_device_bytes": float(trainer.peak_device_bytes() or math.nan),
        }
        row["host_bound"] = trainer.stopwatch.host_bound(self._loop.done - self._loop.window_opens)
        row["process_seconds"] = self._process_seconds()
        row["weights_checksum"] = checksum(trainer.weights()) if final else ""
        if final and (group := context.setup.shard_group):  # of the whole replica
            row["weights_checksum"] = checksum([np.array(group.allgather(row["weights_checksum"]), bytes)])
        if self._earlier:  # the meters have seen only this launch's steps
            warnings["resumed"] = (
                f"it was resumed at step {self._warmup[-1][0] + 1:,}, perhaps on other nodes"
            )
        elif steps == self._loop.done:
            row |= self._meters.columns()
        warmup = np.zeros(steps, bool)
        for first, end in self._warmup:
            warmup[first:end] = True
        if world.rank == 0:
            self._rates.extend(map(context.plan.learning_rate, range(len(self._rates), steps)))
            self._description["workload"] |= trainer.ready_times
        run = gather_run(
            world,
            status=status,
            started=self._started,
            table=trainer.stopwatch.table()[:steps],
            rank=row,
            warmup=warmup,
            learning_rates=self._rates,
            evaluations=[each for each in self._loop.evaluations if each.end_step <= steps],
            warnings=context.warnings | trainer.warnings | context.cache.warnings | warnings,
            exchange=context.link.describe(trainer.library, world) | trainer.metadata,
            topology=context.placement_record.topology,
            samples=pictures(context, trainer) if final and world.rank == 0 else None,
            gradient_norms=GradientNorms.from_rows(self._gradient_norms)
            if context.setup.settings.noise_scale
            else None,
            log=self._step_log(warmup) if status == "complete" else None,
            **self._description,
        )
        if run and context.setup.settings.rehearse:
            return as_rehearsal(run, context.setup.recipe.batch_size)
        return run

    def _step_log(self, warmup: np.ndarray) -> StepLog | None:
        steps, alike = self._trainer.logged_steps, np.zeros(len(warmup), bool)
        first = self._warmup[-1][0] + self._context.setup.warmup_steps - len(steps)
        logged = dict(enumerate(steps, first))
        return gather_step_log(self._world, logged, self._trainer.stopwatch, warmup, alike, alike)

    def _process_seconds(self) -> float:
        return provenance.process_seconds() + (self._earlier.process_seconds if self._earlier else 0)

    def _checkpoint(self) -> None:
        if checkpoint := self._context.checkpoint:
            path = self._context.destination.saved if self._context.destination else None
            warmup = [(first, min(end, self._loop.done)) for first, end in self._warmup]
            run = str(path) if path else None, self._started, self._process_seconds()
            history = History(
                *run,
                warmup,
                self._loop.evaluations,
                self._context.gpu_defaults,
                self._fingerprints,
                self._gradient_norms,
                self._context.earlier_rule,
                self._context.gpu_memory_bytes,
            )
            try:
                checkpoint.save(self._trainer, history, self._context.setup.shard_group)
            except MpibenchError as error:
                assert self._writer  # only rank 0 can fail
                self._writer.complain(error)
