"""Which gradients travel together."""

import math
import time
from collections.abc import Callable, Sequence

from mpibench.backends import Setup
from mpibench.config.knobs import FROM_THE_LINK

LARGE_BYTES = 2**20
_LATENCIES = 4  # that a bucket's transfer should take, so that the latency is a small part of it
_SMALLEST, _LARGEST = 2**17, 2**25


def bucket_bytes(setup: Setup, allreduce: Callable[[int], object], at_once: int = 1) -> dict[str, float]:
    """Collective. `bucket_bytes`, with what was measured for it. `allreduce` sums so many floats.

    A library that has several buckets under way `at_once` hides as much more of their latency.
    """
    if (asked := setup.tuning["bucket_mib"]) != FROM_THE_LINK or setup.world.size == 1:
        return {"bucket_bytes": round(asked * 2**20) or _LARGEST}

    def seconds(size_bytes: int, times: int) -> float:
        spans = []
        for _ in range(times):  # the first also opens the connections
            began = time.perf_counter()
            allreduce(size_bytes // 4)
            spans.append(time.perf_counter() - began)
        return float(setup.world.comm.allreduce(min(spans), max))

    latency = seconds(4 * setup.world.size, 5)
    bandwidth = LARGE_BYTES / seconds(LARGE_BYTES, 3)
    size = size_for_link(latency, bandwidth, at_once)
    return {"bucket_bytes": size, "latency_seconds": latency, "bytes_per_second": bandwidth}


def size_for_link(latency_seconds: float, bytes_per_second: float, at_once: int) -> int:
    """A power of two, so that launches mostly agree."""
    size = 1 << round(math.log2(max(1, _LATENCIES / at_once * latency_seconds * bytes_per_second)))
    return min(max(_SMALLEST, size), _LARGEST)


def in_buckets(sizes: Sequence[int], bucket_bytes: float) -> list[range]:
    """Neighbours are packed until they fill one. A large gradient travels alone, and so is not copied."""
    buckets, start, held = [], 0, 0
    for n, size in enumerate(sizes):
        if size >= min(bucket_bytes, LARGE_BYTES) and start < n:
            buckets.append(range(start, n))
            start, held = n, 0
        held += size
        if held >= bucket_bytes or size >= LARGE_BYTES or n == len(sizes) - 1:
            buckets.append(range(start, n + 1))
            start, held = n + 1, 0
    return buckets
