"""Gathers every rank's measurements into a Run on rank 0, which saves it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

import numpy as np

from mpibench.errors import MpibenchError
from mpibench.rank import console
from mpibench.rank.saving import provenance
from mpibench.rank.saving.checks import check_run
from mpibench.rank.saving.result_writer import ResultWriter, new_result
from mpibench.rank.training.loop import Evaluation
from mpibench.results.arrays import Epochs, Steps
from mpibench.results.run import Run
from mpibench.runtime.stopwatch import LOSS
from mpibench.runtime.world import World


def gather_run(
    world: World,
    *,
    table: np.ndarray,
    rank: Mapping[str, Any],
    warmup: np.ndarray,
    learning_rates: Sequence[float],
    evaluations: Sequence[Evaluation],
    warnings: Mapping[str, str],
    counted: Mapping[str, np.ndarray] | None = None,
    **fields: Any,
) -> Run | None:
    """`table` is the stopwatch's, `rank` this rank's row of /ranks, and `fields` the rest of the Run.

    `counted` has further columns of /steps.
    """
    process_seconds = provenance.process_seconds()
    row = {"process_seconds": process_seconds, **rank, "peak_memory_bytes": provenance.peak_resident_bytes()}
    rows, all_warnings = world.comm.gather(row), world.comm.gather(warnings)
    tables = np.empty((world.size if world.rank == 0 else 0, *table.shape), table.dtype)
    world.comm.Gather(table, tables if world.rank == 0 else None)
    if world.rank:
        return None

    with np.errstate(invalid="ignore"):  # a diverged run's infinities
        loss = tables[:, :, LOSS].mean(axis=0, dtype=np.float64)
    seconds, data, compute, sync, update, _ = np.moveaxis(tables, 2, 0)
    steps = Steps(
        seconds, data, compute, sync, update, warmup, loss, np.array(learning_rates, float), **counted or {}
    )
    epochs = Epochs(
        np.array([each.metric for each in evaluations], float),
        np.array([each.end_step for each in evaluations], int),
        np.array([each.seconds for each in evaluations], float),
    )
    run = new_result(Run, rows, all_warnings, steps=steps, epochs=epochs, **fields)
    return dataclasses.replace(run, flags={**run.flags, **check_run(run)})


def publish(result: Run, writer: ResultWriter, file: TextIO | None = None) -> None:
    console.summarise(result, file)  # first, so that a full disk does not take the figures too
    console.announce_result(writer.save(result), file)


def require_validity(result: Run) -> None:
    """Raises an error for a result that reports will exclude. Call it once the result is saved."""
    if failures := [result.flags[name] for name in result.invalidating_flags]:
        raise MpibenchError(f"{failures[0]}. The result is saved, and reports exclude it from their curves.")
