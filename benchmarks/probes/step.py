"""What mpibench adds to a step, on a network so small that little else is left."""

import io
import itertools
import sys
import time

import numpy as np
import torch
from mpi4py import MPI

from benchmarks.interleaving import interleave, row, spread
from mpibench.backends import Setup
from mpibench.backends.torch.trainer import TorchTrainer
from mpibench.progress import Progress
from mpibench.rank.console import Commentary
from mpibench.rank.training.control import Control, Request
from mpibench.rank.training.loop import Loop, Pauses
from mpibench.rank.training.meters import Meters
from mpibench.rank.training.plan import Plan
from mpibench.rank.training.stopwatch import COMPUTE, DATA, SYNC, UPDATE, Stopwatch
from mpibench.rank.training.wishes import SnapshotTimer, wishing
from mpibench.rank.tuning import Tuning
from mpibench.rank.world import World
from mpibench.settings import Settings
from mpibench.tuning.knobs import Situation
from mpibench.workload import Classification, Recipe, Workload

STEPS = 2000
world, recipe = World(MPI.COMM_WORLD), Recipe()
workload = Workload(Classification((4,), 2), lambda: torch.nn.Linear(4, 2))
setup = Setup(
    Settings(), workload, recipe, world, "none", 1, Tuning(Situation("torch", False, "shared memory"))
)
pixels, labels = np.ones((2, 4), np.uint8), np.zeros(2, np.int64)


class Idle:
    """A trainer that only works its stopwatch."""

    def __init__(self) -> None:
        self.stopwatch = Stopwatch()

    def step(self, batches: object, learning_rate: float) -> None:
        for phase in (DATA, COMPUTE, SYNC, UPDATE):
            self.stopwatch.lap(phase)
        self.stopwatch.end_step(0.0)


def in_harness(trainer: Idle | TorchTrainer) -> float:
    plan = Plan(recipe, world.size, steps_per_epoch=STEPS + 1, total_steps=STEPS, warmup_steps=0)
    progress = Progress("training", STEPS, terminal=False, output=io.StringIO())
    wish = wishing({Request.INTERRUPT: lambda: False, Request.SNAPSHOT: SnapshotTimer(None).is_due})
    loop = Loop(plan, trainer, Control(world.comm, wish), Meters(world, None))
    observer, pauses = Commentary(progress, plan, setup, trainer.stopwatch), Pauses(world.comm.Barrier, float)
    began = time.perf_counter()
    loop.train(itertools.repeat([(pixels, labels)], STEPS), pauses, observer)
    return (time.perf_counter() - began) / STEPS


def with_torch() -> float:
    trainer = TorchTrainer(setup)
    trainer.connect()
    return in_harness(trainer)


def bare() -> float:
    network = workload.network()
    optimizer = torch.optim.SGD(network.parameters(), recipe.lr, recipe.momentum)
    world.comm.Barrier()
    began = time.perf_counter()
    for _ in range(STEPS):
        inputs, targets = torch.from_numpy(pixels).float().div_(127.5).sub_(1), torch.from_numpy(labels)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(inputs), targets).backward()
        optimizer.step()
    world.comm.Barrier()
    return (time.perf_counter() - began) / STEPS


torch.set_num_threads(1)
found = interleave(
    {"idle": lambda: in_harness(Idle()), "torch": with_torch, "bare": bare}, 2 * int(sys.argv[1])
)
if world.rank == 0:
    added = [1e6 * (ours - plain) for ours, plain in zip(found["torch"], found["bare"], strict=True)]
    print(
        row(
            "the loop, stopwatch and control word, µs a step", spread([1e6 * s for s in found["idle"]], ".1f")
        )
    )
    print(row("those and PyTorch's backend, µs a step more than a bare loop", spread(added, ".0f")))
