"""Times a peer's steps as mpibench times its own. Every peer takes MODEL WARMUP_STEPS STEPS."""

import sys
import time
from collections.abc import Callable

from link_rates import each_rate

MODEL = sys.argv[1]


def time_steps(step: Callable[[], object], barrier: Callable[[], object] = lambda: None) -> None:
    warmup_steps, steps = map(int, sys.argv[2:])
    for rate in each_rate():
        for _ in range(warmup_steps):
            step()
        barrier()
        began = time.perf_counter()
        for _ in range(steps):
            step()
        sys.stdout.write(f"{rate} step_seconds={(time.perf_counter() - began) / steps}\n")
