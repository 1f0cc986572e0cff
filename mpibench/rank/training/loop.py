"""The training loop. It knows no framework, and never looks inside a step."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Protocol

from mpibench.backends import Trainer
from mpibench.rank.training.control import Control, ControlRequest
from mpibench.rank.training.noise_probes import NoiseProbes
from mpibench.rank.training.plan import Plan
from mpibench.runtime.watchdog import heartbeat


@dataclass(frozen=True)
class Evaluation:
    metric: float
    end_step: int  # the steps taken before it
    seconds: float


class Observer(Protocol):
    def step_done(self, steps: int) -> None: ...

    def evaluated(self, evaluation: Evaluation) -> None: ...


class Meter(Protocol):
    def start(self) -> None: ...

    def stop(self) -> None: ...


@dataclass(frozen=True)
class PauseHooks:
    """What may happen between two steps, outside the measurement."""

    barrier: Callable[[], None]
    evaluate: Callable[[], float]
    snapshot: Callable[[], None] = lambda: None
    before_epoch: Callable[[], None] = lambda: None
    noise_probes: NoiseProbes | None = None


class _Stop(Exception):
    pass


class Loop:
    def __init__(
        self,
        plan: Plan,
        trainer: Trainer,
        control: Control,
        meter: Meter,
        evaluations: Iterable[Evaluation] = (),
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._plan, self._trainer, self._stopwatch = plan, trainer, trainer.stopwatch
        self._control, self._meter, self._clock = control, meter, clock
        self.done = self._stopwatch.finished_steps  # some, if the run is resumed; it then warms up again
        again = min(plan.warmup_steps, (plan.total_steps - self.done) // 2)
        self.window_opens = max(plan.warmup_steps, self.done + again)
        self.evaluations = list(evaluations)
        self.stopped_by = ControlRequest(0)

    def train(self, batches: Iterable[list[Any]], pauses: PauseHooks, observer: Observer) -> None:
        plan, self._pauses = self._plan, pauses
        with suppress(_Stop):
            with self._pause_together():
                pauses.before_epoch()
            for batch in batches:
                self._trainer.step(batch, plan.learning_rate(self.done))
                self.done += 1
                heartbeat.step_done(self.done)
                observer.step_done(self.done)
                if pauses.noise_probes and pauses.noise_probes.is_due(self.done):
                    with self._pause_together():
                        pauses.noise_probes.take(self.done)
                if plan.evaluates_after(self.done):
                    with self._pause_together():
                        observer.evaluated(self._evaluate())
                        if self.done < plan.total_steps:
                            pauses.before_epoch()
                elif self.done == self.window_opens:
                    with self._pause_together():
                        pass  # opens the measured window
                if requests := self._control.poll():
                    self._answer(requests)
            self._stopwatch.synchronize()
            self._meter.stop()
            for requests in self._control.finish():
                self._answer(requests)
        self._stopwatch.synchronize()
        self._meter.stop()
        for _ in self._control.finish():
            pass  # after a stop, an allreduce is still pending

    def _evaluate(self) -> Evaluation:
        began = self._clock()
        self.evaluations.append(Evaluation(self._pauses.evaluate(), self.done, self._clock() - began))
        return self.evaluations[-1]

    def _answer(self, requests: int) -> None:
        if requests & (ControlRequest.ENOUGH | ControlRequest.INTERRUPT):
            self.stopped_by = ControlRequest(requests)
            raise _Stop
        if requests & ControlRequest.SNAPSHOT:
            with self._pause():
                self._pauses.snapshot()

    @contextmanager
    def _pause_together(self) -> Iterator[None]:
        with self._pause():
            for requests in self._control.meet():
                self._answer(requests)
            yield
            self._pauses.barrier()

    @contextmanager
    def _pause(self) -> Iterator[None]:
        self._stopwatch.synchronize()
        self._meter.stop()
        yield
        if self.window_opens <= self.done < self._plan.total_steps:
            self._meter.start()
        self._stopwatch.restart()
