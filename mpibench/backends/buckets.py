"""Measures the link at the start of a run, to choose the size of the buckets."""

import time
from collections.abc import Callable

from mpibench.backends import Setup
from mpibench.config.buckets import LARGE_BYTES, LARGEST_BUCKET_BYTES, size_for_link
from mpibench.config.knobs import FROM_THE_LINK


def bucket_bytes(
    setup: Setup, allreduce: Callable[[int], object], all_bytes: int, at_once: int = 1
) -> dict[str, float]:
    """Collective. `bucket_bytes`, with what was measured for it. `allreduce` sums so many floats.

    A library that has several buckets under way `at_once` hides as much more of their latency.
    """
    if (asked := setup.tuning["bucket_mib"]) != FROM_THE_LINK or setup.world.size == 1:
        return {"bucket_bytes": round(asked * 2**20) or LARGEST_BUCKET_BYTES}

    def seconds(size_bytes: int, times: int) -> float:
        spans = []
        for _ in range(times):  # the first also opens the connections
            began = time.perf_counter()
            allreduce(size_bytes // 4)
            spans.append(time.perf_counter() - began)
        return float(setup.world.comm.allreduce(min(spans), max))

    latency = seconds(4 * setup.world.size, 5)
    bandwidth = LARGE_BYTES / seconds(LARGE_BYTES, 3)
    size = size_for_link(latency, bandwidth, at_once, all_bytes)
    return {"bucket_bytes": size, "latency_seconds": latency, "bytes_per_second": bandwidth}
