"""Times `mpibench report --html` on many runs and on one huge run: python benchmarks/report_speed.py"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from mpibench.results.arrays import Epochs, Ranks, Steps
from mpibench.results.hdf5 import encode
from mpibench.results.run import Run

ROUNDS = 3


def made_up(number: int, model: str, ranks: int, steps: int) -> Run:
    random = np.random.default_rng(number)
    compute = 0.1 + 0.004 * random.standard_normal((ranks, steps), np.float32)
    sync, small = compute.max(axis=0) - compute + 0.01, np.full_like(compute, 0.002)
    hosts = [
        {"host": f"n{rank // 8}", "cpus": str(rank % 8), "process_seconds": 60.0} for rank in range(ranks)
    ]
    settings = {f"setting_{n}": n for n in range(35)}  # as many as a real run has
    return Run(
        *(
            "complete",
            model,
            "torch",
            "horovod",
            ranks,
            32 * ranks,
            0.1,
            10**6,
            "2026-01-01",
            f"launch {number}",
        ),
        Steps(
            compute + sync + 2 * small,
            small,
            compute,
            sync,
            small,
            np.arange(steps) < 5,
            *np.ones((2, steps)),
        ),
        *(Epochs.none(), Ranks.from_rows(hosts), "accuracy", True, settings),
        *({f"fact_{n}": "value" for n in range(5)} for _ in range(8)),
        flags={},
    )


def write(folder: Path, shapes: list[tuple[str, int, int]]) -> None:
    folder.mkdir()
    for number, shape in enumerate(shapes):
        (folder / f"{number}.h5").write_bytes(encode(made_up(number, *shape)))


def measure(folder: Path) -> tuple[float, int]:
    """Seconds, and peak resident bytes."""
    began = time.perf_counter()
    command = [sys.executable, "-m", "mpibench", "report", str(folder), "--html", f"{folder}.html"]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"the report on {folder} failed")
    return time.perf_counter() - began, usage.ru_maxrss * 1024


def main() -> None:
    def many(runs: int) -> list[tuple[str, int, int]]:
        return [(f"model-{n // 20}", 2 ** (n % 5), 305) for n in range(runs)]  # five sizes, four repeats

    cases = {
        "200 runs": many(200),
        "2,000 runs": many(2000),
        "4,096 ranks × 10,000 steps": [("big", 4096, 10_000)],
    }
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: Path(scratch, str(n)) for n, name in enumerate(cases)}
        with ProcessPoolExecutor(1) as pool:  # or the reports would inherit this process's peak memory
            list(pool.map(write, folders.values(), cases.values()))
        rounds = [{name: measure(folder) for name, folder in folders.items()} for _ in range(ROUNDS)]
    for name in cases:
        seconds, peaks = zip(*(each[name] for each in rounds), strict=True)
        spread = f"{min(seconds):.1f} to {max(seconds):.1f}"
        print(f"{name}: {statistics.median(seconds):.1f} s ({spread}), {max(peaks) / 1e9:.2f} GB")
    ratio = statistics.median(each["2,000 runs"][0] / each["200 runs"][0] for each in rounds)
    print(f"ten times the runs: {ratio:.1f} times the time")


if __name__ == "__main__":
    main()
