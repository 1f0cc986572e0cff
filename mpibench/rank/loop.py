"""The training loop. It knows no framework, and never looks inside a step."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from mpibench.backends import Trainer
from mpibench.rank.plan import Plan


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


def train(
    plan: Plan,
    trainer: Trainer,
    batches: Iterable[list[Any]],
    evaluate: Callable[[], float],
    barrier: Callable[[], None],
    observer: Observer,
    meter: Meter,
    before_epoch: Callable[[], None] = lambda: None,
    clock: Callable[[], float] = time.perf_counter,
) -> list[Evaluation]:
    stopwatch, evaluations = trainer.stopwatch, []

    def start_together(done: int) -> None:
        stopwatch.settle()
        barrier()
        if plan.warmup_steps <= done < plan.total_steps:
            meter.start()
        stopwatch.restart()

    before_epoch()
    start_together(0)
    for step, batch in enumerate(batches):
        trainer.step(batch, plan.learning_rate(step))
        done = step + 1
        observer.step_done(done)

        if done % plan.steps_per_epoch == 0:
            stopwatch.settle()
            meter.stop()
            began = clock()
            evaluations.append(Evaluation(evaluate(), done, clock() - began))
            observer.evaluated(evaluations[-1])
            if done < plan.total_steps:
                before_epoch()
            start_together(done)
        elif done == plan.warmup_steps:
            start_together(done)  # opens the measured window
    stopwatch.settle()
    meter.stop()
    return evaluations
