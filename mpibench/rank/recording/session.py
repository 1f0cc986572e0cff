"""One recording, from its first step to its result. A script and a `Recorder` each have one."""

import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from mpibench import errors
from mpibench.backends.watcher import Training
from mpibench.base.audit import unheard
from mpibench.base.formatting import count
from mpibench.rank.recording.result_builder import Request, ResultBuilder
from mpibench.rank.recording.supervisor import Cause, State, Supervisor
from mpibench.rank.recording.watching import Watching
from mpibench.rank.saving.gathering import publish, require_validity
from mpibench.rank.saving.provenance import peak_resident_bytes, scheduler_job
from mpibench.rank.saving.result_writer import ResultWriter
from mpibench.rank.training.control_requests import SnapshotTimer
from mpibench.rank.training.meters import Meters, cpus_of_job
from mpibench.results.destination import check_destination
from mpibench.runtime.watchdog.client import Watchdog
from mpibench.runtime.world import CollectiveError, World

_EQUAL_SHARES = "Give them equal shares of the data, for example with DistributedSampler."
_LAST_WAIT_SECONDS = 30


class Session:
    """Making one is collective. An error that all ranks must hear of is raised as a CollectiveError."""

    def __init__(
        self,
        world: World,
        watchdog: Watchdog,
        request: Request,
        on_step: Callable[[int], None] = lambda steps: None,
        watching: Watching | None = None,
    ) -> None:
        """`watching` is given if the training was watched before its ranks could meet."""
        self.world, self._watchdog, self._request, self._on_step = world, watchdog, request, on_step
        with world.share_errors():
            self._writer = (
                ResultWriter(check_destination(request.output), watchdog) if world.rank == 0 else None
            )
        self.watching = watching or Watching(request.warmup_steps, finds_steps=request.is_script)
        self.timeline = self.watching.timeline
        self.timeline.on_step = self._step_done
        self.result = ResultBuilder(request, self.timeline)
        if world.rank == 0:
            scheduler_job()  # which is kept, and would otherwise slow the first snapshot
        self._cpus_of_job = cpus_of_job(world)
        self.meters: Meters | None = None
        timer = SnapshotTimer(request.snapshot_seconds)
        self.supervisor = Supervisor(world, self.timeline, watchdog, timer, self._snapshot, self._abandon)

    def supervise(self) -> None:
        self.result.is_stopped = False
        self.supervisor.start()
        self._watchdog.take_signals(self.supervisor.is_running)
        self._watchdog.stage("training", saves=self.supervisor.is_running)

    def start_meters(self) -> None:
        self.meters = self.meters or Meters(self._cpus_of_job, self.timeline.gpu, with_workers=True)
        self.meters.start()

    def observe(self) -> Training | None:
        """Asks the watchers anew. Only the thread that trains may."""
        for watcher in self.watching.watchers:
            if training := watcher.training():
                self.result.training, self.result.watcher = training, watcher
        return self.result.training

    def stop(self, state: State) -> list[int]:
        """Waits for all ranks to stop, and returns the number of steps of each."""
        self.watching.end()
        self.timeline.stopwatch.synchronize()
        self.result.is_stopped = True
        if self.meters:
            self.meters.stop()
            self.result.row |= self.meters.columns()
        self.observe()
        self.result.look_at_holdings()
        if self.result.watcher:
            self.result.padding = self.result.watcher.padding()
        if state is State.ENDED and self._request.is_script:
            for watcher in self.watching.watchers:
                watcher.leave_exchange()
        self._watchdog.stage("waiting for the other ranks to end", saves=True)
        self.supervisor.arrive(state)
        self._watchdog.stage("saving", saves=True)
        return list(self.world.comm.allgather(len(self.timeline.work)))

    def save(self, status: str, warnings: Mapping[str, str], world: World | None = None) -> None:
        """Collective. An invalid result is saved too, and then refused."""
        world = world or self.world
        result = self.result.gather(world, status, warnings)
        with world.share_errors():
            if result and self._writer:
                with unheard():
                    publish(result, self._writer, sys.__stderr__ if self._request.is_script else None)
                if status == "complete":
                    require_validity(result)

    def _step_done(self, steps: int) -> None:
        if steps == 1:
            self.result.row.setdefault("startup_seconds", self.result.startup_seconds())
            self.result.row.setdefault("first_step_memory_bytes", peak_resident_bytes())
        warmup_steps = self._request.warmup_steps
        if steps == 1:
            self.observe()
        if steps <= warmup_steps:
            for watcher in self.watching.watchers:
                watcher.time_gradients(more=steps < warmup_steps)
                if steps == warmup_steps:
                    watcher.end_warmup()
        if steps == self.timeline.steps_to_layout:
            self.observe()
            self.result.look_at_holdings()
            self.timeline.skip_own_work()
        self._on_step(steps)

    def _snapshot(self, world: World) -> None:
        """One that cannot be made leaves the last in place, and the training goes on."""
        with suppress(CollectiveError):  # the final result meets the same error, and reports it
            result = self.result.gather(world, "running", {})
            if result and self._writer:
                with unheard():
                    self._writer.snapshot(result)

    def _abandon(self, world: World, cause: Cause) -> None:
        """The training itself may be blocked, so it is not waited for."""
        steps, begun, hosts = zip(
            *world.comm.allgather((len(self.timeline.work), self.timeline.begun, world.host)), strict=True
        )
        error: errors.MpibenchError
        if cause is Cause.INTERRUPTED:
            status, error = (
                "interrupted",
                errors.Interrupted(
                    f"interrupted after {count(min(steps), 'step')}" + ", which are saved." * bool(min(steps))
                ),
            )
        else:
            first = begun.index(min(begun))
            where = f"rank {first} on {hosts[first]} stopped after {count(steps[first], 'step')}"
            status, error = (
                "failed",
                errors.BadInput(
                    f"the ranks take unequal numbers of steps: {where}, and others went on. {_EQUAL_SHARES}"
                ),
            )
        try:
            self.save(status, {"failed": str(error)} if status == "failed" else {}, world)
        except CollectiveError as shared:
            error = shared.error if cause is Cause.INTERRUPTED else error
        if world.rank == 0:
            self._watchdog.fail(str(error), "", error.exit_code)
            errors.show(error)
        else:
            time.sleep(_LAST_WAIT_SECONDS)  # rank 0's watchdog ends us sooner
        self._watchdog.tidy(error.exit_code)
        os._exit(error.exit_code)


def unequal_steps(counts: Sequence[int]) -> str | None:
    return (
        None
        if min(counts) == max(counts)
        else f"the ranks took {min(counts)} to {max(counts)} steps. {_EQUAL_SHARES}"
    )
