"""Times a peer's steps as mpibench times its own. Every peer takes MODEL WARMUP_STEPS STEPS."""

import sys
import time
from collections.abc import Callable

MODEL = sys.argv[1]


def time_steps(step: Callable[[], object], barrier: Callable[[], object] = lambda: None) -> None:
    warmup_steps, steps = map(int, sys.argv[2:])
    for _ in range(warmup_steps):
        step()
    barrier()
    began = time.perf_counter()
    for _ in range(steps):
        step()
    sys.stdout.write(f"step_seconds={(time.perf_counter() - began) / steps}\n")
