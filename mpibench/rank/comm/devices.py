"""Measures each rank's own compute and memory speed, for `mpibench comm --devices`."""

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from mpibench.backends.collectives import CollectiveBackend, HasDeviceWork
from mpibench.errors import BadInput
from mpibench.results.arrays import Ranks
from mpibench.results.device_speeds import SPEEDS, relative_speeds, slow_ranks
from mpibench.runtime.watchdog import heartbeat

Test = tuple[Callable[[], Any], float]  # a call, and its FLOPs or bytes

_TRIALS, _MOST_MEASURED_AGAIN = 12, 32
_SIDE, _LARGEST_SIDE, _LEAST_SECONDS = 256, 8192, 0.002
_COPIED_BYTES, _COPIED_BYTES_PER_THREAD = 2**28, 2**25  # more than the caches hold


def measure_devices(library: CollectiveBackend, comm: Any, ranks: Ranks, on_gpu: bool) -> dict[str, float]:
    """Collective. All ranks measure at once, as they would train. One that seems slow then measures alone."""
    threads = int(ranks.threads[comm.rank])
    with ThreadPoolExecutor(threads) as pool:
        tests = _on_gpu(library) if on_gpu else _on_cpu(pool, threads)
        comm.Barrier()
        own = [_speed(library, test) for test in tests]
        again: list[int] = []
        while len(again) < _MOST_MEASURED_AGAIN:  # a new speed may make another rank look slow
            found = relative_speeds(ranks, np.array(comm.allgather(own)))
            suspects = [rank for rank in slow_ranks(found) if rank not in again]
            if not suspects:
                break
            again.append(suspects[0])
            if suspects[0] == comm.rank:
                own = [max(speed, _speed(library, test)) for speed, test in zip(own, tests, strict=True)]
            waiting = comm.Ibarrier()
            while not waiting.Test():  # a rank that spins may take the CPU of the one that measures
                time.sleep(0.005)
            heartbeat.beat()
    return dict(zip(SPEEDS, own, strict=True))


def _speed(library: CollectiveBackend, test: Test) -> float:
    """Takes the best trial, as other work can only slow a good device down."""
    (call, amount), best = test, math.inf
    for _ in range(_TRIALS):
        began = time.perf_counter()
        call()
        library.wait()
        best = min(best, time.perf_counter() - began)
    heartbeat.beat()
    return amount / best


def _on_gpu(library: CollectiveBackend) -> list[Test]:
    if not isinstance(library, HasDeviceWork):
        raise BadInput("on GPUs, --devices needs --framework torch.")
    side = _SIDE
    while side < _LARGEST_SIDE and 1 / _speed(library, (library.product(side), 1)) < _LEAST_SECONDS:
        side *= 2
    return [(library.product(side), 2 * side**3), (library.copy(_COPIED_BYTES), 2 * _COPIED_BYTES)]


def _on_cpu(pool: ThreadPoolExecutor, threads: int) -> list[Test]:
    """einsum needs no BLAS, whose own threads would depend on the environment."""
    matrix = np.ones((_SIDE, _SIDE), np.float32)
    buffers = list(pool.map(lambda _: np.ones((2, _COPIED_BYTES_PER_THREAD), np.uint8), range(threads)))
    return [
        (
            lambda: list(pool.map(lambda _: np.einsum("ij,jk", matrix, matrix), buffers)),
            2 * _SIDE**3 * threads,
        ),
        (
            lambda: list(pool.map(lambda both: np.copyto(*both), buffers)),
            2 * _COPIED_BYTES_PER_THREAD * threads,
        ),
    ]
