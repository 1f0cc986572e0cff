"""Measures every pair of nodes, or of a node's ranks, and measures the doubtful pairs again."""

import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpibench.backends.collectives import CollectiveBackend
from mpibench.config.comm import CommSettings
from mpibench.rank.comm.rounds import Pair, plan_rounds
from mpibench.rank.comm.timing import time_collective
from mpibench.results.arrays import Ranks
from mpibench.results.comm import SLOW, Pairs
from mpibench.runtime.world import World

TIMED_OUT = "timed out"
_MOST_RECHECKS, _RETRIES = 32, 4


class _Outcome(NamedTuple):
    seconds: float
    latency_seconds: float
    outcome: str
    control_seconds: float = math.nan


def measure_pairs(
    backend: CollectiveBackend,
    world: World,
    ranks: Ranks,
    between: str,
    request: CommSettings,
    advance: Callable[[], None],
    least_bytes_per_second: float = 0,
) -> Pairs:
    """Collective. A pair that looks slow, or misses the expectation, is measured again beside a good one.

    Pairs of one round may share a link, and the whole machine may have had a slow period.
    """
    rounds, links = plan_rounds(ranks, between)
    size = request.sizes("allreduce", 2)[-1]
    longest = size / least_bytes_per_second if least_bytes_per_second else math.inf
    tags, outcomes = itertools.count(), dict[Pair, _Outcome]()

    def play(pairs: Sequence[Pair]) -> dict[Pair, _Outcome]:
        tag, own = next(tags) % 32767, {}
        for pair in pairs:
            if world.rank in pair:
                own[pair] = _within(request.pair_timeout, backend, world, pair, tag, size)
        _sleeping_barrier(world)
        reports = [report for each in world.comm.allgather(own) for report in each.items()]
        # Either end's failure wins.
        return dict(sorted(reports, key=lambda report: report[1].outcome != "ok"))

    def recheck(pair: Pair, control: Pair) -> _Outcome:
        for _ in range(_RETRIES):
            again, beside = (play([each])[each] for each in (pair, control))
            if not (beside.seconds / again.seconds < SLOW or again.seconds > longest):
                break
        return again._replace(control_seconds=beside.seconds)

    def table() -> Pairs:
        pairs = sorted(outcomes)
        columns = zip(*((*pair, links[pair], size, *outcomes[pair]) for pair in pairs), strict=True)
        return Pairs(*map(np.array, columns))

    for pairs in rounds:
        outcomes |= play(pairs)
        advance()
    pairs, rechecked, missed = sorted(outcomes), set[int](), 0
    # A pair that is faster the second time raises the yardstick, and others may look slow only then.
    while doubtful := _doubtful(so_far := table(), longest, rechecked):
        rechecked.update(doubtful)
        slow = so_far.slow()
        for n in doubtful:
            if missed > 1 and not slow[n]:  # the verdict is clear, and the whole network may be slow
                continue
            best = int(np.nanargmin(np.where(so_far.link == so_far.link[n], so_far.seconds, np.nan)))
            outcomes[pairs[n]] = recheck(pairs[n], control=pairs[best])
            missed += outcomes[pairs[n]].seconds > longest
    return so_far


def _doubtful(pairs: Pairs, longest: float, rechecked: set[int]) -> list[int]:
    """The rows to measure again, the slowest first."""
    rows = set(np.flatnonzero(pairs.slow() | (pairs.seconds > longest)).tolist()) - rechecked
    return sorted(rows, key=lambda n: (-pairs.seconds[n], n))[: _MOST_RECHECKS - len(rechecked)]


def _within(
    timeout: float, backend: CollectiveBackend, world: World, pair: Pair, tag: int, size: int
) -> _Outcome:
    """A call that hangs cannot be cancelled, so it is made in a thread that can be left behind."""
    answers: list[Any] = []
    turn = pair.index(world.rank)  # ranks that share cores have one pair at a time

    def measure() -> None:
        try:
            comm = world.comm.Create_group(world.comm.group.Incl(pair), tag)
            # Or pairs would differ by where the kernel happened to put this thread.
            if backend.library == "mpi":
                cpus = sorted(os.sched_getaffinity(0))
                os.sched_setaffinity(0, {cpus[turn % len(cpus)]})
            between = backend.among(comm, pair)
            small, large = (time_collective(between, comm, "allreduce", each) for each in (8, size))
            comm.Free()
            verdict = "ok" if small.correct and large.correct else "wrong values"
            # The best trial: other work can only slow a good link down, and a bad one is never fast.
            answers.append(_Outcome(min(large.trial_seconds), min(small.trial_seconds), verdict))
        except Exception as error:
            answers.append(error)

    thread = threading.Thread(target=measure, daemon=True)
    thread.start()
    thread.join(timeout)
    answer: _Outcome | Exception = answers[0] if answers else _Outcome(math.nan, math.nan, TIMED_OUT)
    if isinstance(answer, Exception):
        raise answer
    return answer


def _sleeping_barrier(world: World) -> None:
    """A rank that spins in a barrier would take cycles from those that are measuring."""
    arrived = world.comm.Ibarrier()
    while not arrived.Test():
        time.sleep(0.005)
