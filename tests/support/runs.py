"""Runs with planted timings, for testing what reads them."""

import dataclasses
import itertools

import numpy as np

from mpibench.results.hdf5 import encode
from mpibench.results.run import Epochs, Ranks, Run, Steps

_launches = itertools.count()


def planted(ranks=1, batch_size=100, step_seconds=1.0, nodes=1, threads=1, settings=None, **changes):
    """Two warm-up steps that are a hundred times slower, then ten measured ones; 7 s of start-up."""
    warmup = np.arange(12) < 2
    seconds = np.tile(np.where(warmup, 100, 1) * step_seconds, (ranks, 1)).astype(np.float32)
    phases = [seconds * share for share in (0.125, 0.5, 0.25, 0.125)]
    text = {"device": "cpu", "processor": "Test CPU", "gpu_uuid": "", "cpus": "0", "weights_checksum": "ab"}
    numbers = {
        "threads": threads,
        "startup_seconds": 7.0,
        "load_seconds": 1.0,
        "process_seconds": 7 + 210 * step_seconds,
        "peak_memory_bytes": 2**30,
        "peak_device_bytes": np.nan,
    }
    run = Run(
        status="complete",
        model="fcn5",
        framework="torch",
        sync="horovod",
        world_size=ranks,
        global_batch_size=ranks * batch_size,
        learning_rate=0.1,
        parameters=1000,
        started="2026-01-01T00:00:00+00:00",
        command=f"launch {next(_launches)}",
        steps=Steps(seconds, *phases, warmup, np.linspace(2, 1, 12), np.full(12, 0.1)),
        epochs=Epochs(np.array([0.5]), np.array([12]), np.array([0.1])),
        ranks=Ranks.from_rows(
            [text | numbers | {"host": f"n{rank * nodes // ranks}"} for rank in range(ranks)]
        ),
        metric="accuracy",
        higher_is_better=True,
        settings={"dataset": "synthetic", "precision": "fp32", "seed": 0} | (settings or {}),
        software={"torch": "2.13.0"},
        **{tree: {} for tree in ("workload", "data", "exchange", "tuning", "hardware", "scheduler")},
        environment={},
        flags={},
    )
    return dataclasses.replace(run, **changes)


def save(folder, *runs):
    folder.mkdir(exist_ok=True)
    for run in runs:
        (folder / f"{run.command.replace(' ', '-')}.h5").write_bytes(encode(run))
    return folder
