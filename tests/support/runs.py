"""Runs with planted timings, for testing what reads them."""

import dataclasses
import itertools

import numpy as np

from mpibench.results.arrays import Epochs, Ranks, Steps
from mpibench.results.hdf5 import encode
from mpibench.results.run import Run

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
        settings={"dataset": "synthetic", "precision": "fp32", "seed": 0, "steps": 10} | (settings or {}),
        software={"torch": "2.13.0"},
        **{tree: {} for tree in ("workload", "data", "exchange", "tuning", "hardware", "scheduler")},
        environment={},
        flags={},
    )
    return dataclasses.replace(run, **changes)


def with_phases(run, **phases):
    """Each phase is seconds for [ranks, measured steps], or what broadcasts to that.

    Ranks wait for the slowest, and then for `communication`.
    """
    steps = phases.pop("steps", 10)
    shape, warmup = (run.world_size, steps), np.arange(steps + 2) < 2
    data, compute, update, communication = (
        np.broadcast_to(phases.get(name, 0.0), shape)
        for name in ("data", "compute", "update", "communication")
    )
    sync = (data + compute).max(axis=0) - data - compute + communication
    tables = [data + compute + sync + update, data, compute, sync, update]
    padded = [np.pad(table, [(0, 0), (2, 0)], constant_values=9).astype(np.float32) for table in tables]
    return dataclasses.replace(run, steps=Steps(*padded, warmup, np.ones(steps + 2), np.ones(steps + 2)))


def with_ranks(run, **columns):
    values = {name: np.broadcast_to(value, run.world_size) for name, value in columns.items()}
    return dataclasses.replace(run, ranks=dataclasses.replace(run.ranks, **values))


def learned(batch_size, rule, seed, metric, samples=1000, metric_name="accuracy", **changes):
    """One evaluation an epoch."""
    settings = {"lr_scaling": rule, "seed": seed, "epochs": len(metric), "base_batch_size": 10, "lr": 0.1}
    ends = np.arange(1, len(metric) + 1) * samples // batch_size
    epochs = Epochs(np.array(metric, float), ends, np.full(len(metric), 0.5))
    changes |= {"metric": metric_name, "higher_is_better": metric_name == "accuracy"}
    return planted(1, batch_size, settings=settings | {"dataset": "mnist"}, epochs=epochs, **changes)


def save(folder, *runs):
    folder.mkdir(exist_ok=True)
    for run in runs:
        (folder / f"{run.command.replace(' ', '-')}.h5").write_bytes(encode(run))
    return folder
