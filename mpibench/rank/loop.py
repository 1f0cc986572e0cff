"""The training loop. It knows no framework, and never looks inside a step."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from mpibench.backends import Trainer
from mpibench.rank.plan import Plan
from mpibench.workload.tasks import Batch


@dataclass(frozen=True)
class Evaluation:
    metric: float
    end_step: int  # the steps taken before it
    seconds: float


class Observer(Protocol):
    def step_done(self, steps: int) -> None: ...

    def evaluated(self, evaluation: Evaluation) -> None: ...


def train(
    plan: Plan,
    trainer: Trainer,
    batches: Iterable[list[Batch]],
    evaluate: Callable[[], float],
    barrier: Callable[[], None],
    observer: Observer,
    before_epoch: Callable[[], None] = lambda: None,
    clock: Callable[[], float] = time.perf_counter,
) -> list[Evaluation]:
    stopwatch, evaluations = trainer.stopwatch, []

    def start_together() -> None:
        stopwatch.settle()
        barrier()
        stopwatch.restart()

    before_epoch()
    start_together()
    for step, batch in enumerate(batches):
        trainer.step(batch, plan.learning_rate(step))
        done = step + 1
        observer.step_done(done)

        if done % plan.steps_per_epoch == 0:
            stopwatch.settle()
            began = clock()
            evaluations.append(Evaluation(evaluate(), done, clock() - began))
            observer.evaluated(evaluations[-1])
            if done < plan.total_steps:
                before_epoch()
            start_together()
        elif done == plan.warmup_steps:
            start_together()  # opens the measured window
    stopwatch.settle()
    return evaluations
