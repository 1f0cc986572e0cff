"""Predicts a size from a series, or declines where its measurements do not reach."""

import statistics
from dataclasses import replace

from mpibench.base.formatting import count, listed
from mpibench.config.question import NO_CHANGE, WhatIf
from mpibench.config.registry import exchange_kind
from mpibench.config.shape import Shape
from mpibench.prediction.estimate import Declined, Prediction
from mpibench.prediction.failed_sizes import Attempt
from mpibench.prediction.laws import LEAST_SIZES
from mpibench.prediction.series import Series


def predict(
    series: Series, workers: int, what_if: WhatIf = NO_CHANGE, other_batch: int | None = None
) -> Prediction | Declined:
    """`other_batch` is a global batch size off the series' curve, which only a step model can predict."""
    point = series.nearest(workers)
    nodes, batch = series.nodes_for(workers), other_batch or series.global_batch_size(workers)
    as_measured = series.curve.size(point) == workers and (point.nodes == nodes or not series.asked_per_node)
    if (
        as_measured
        and not what_if
        and not series.is_rehearsed
        and other_batch in (None, point.global_batch_size)
    ):
        known = None if point.first.reported and not point.first.reported.nodes else point.nodes
        seconds = statistics.fmean(point.seconds_per_sample)
        errors = {"launches": series.noise(point)}
        return Prediction(workers, known, point.global_batch_size, seconds, errors, True, False)
    ranks, threads = series.ranks_and_threads(workers)
    if failure := series.attempts.objection(Attempt(ranks, threads, series.shape(workers, batch).batch_size)):
        return Declined(workers, failure, "to remove the cause of that failure, and run that size again")
    nodes = point.nodes if as_measured else nodes
    refusal = _refusal_of_size(series, workers, nodes, what_if)
    return refusal or series.extrapolate(workers, nodes, batch, what_if)


def _refusal_of_size(series: Series, workers: int, nodes: int | None, what_if: WhatIf) -> Declined | None:
    curve, last = series.curve, series.curve.points[-1]
    over, missing = curve.over, LEAST_SIZES - len(curve.points)
    if over == "ranks" and (reason := _why_layout_may_differ(series, workers)):
        return Declined(
            workers, reason, f"a run on {workers} ranks, or `mpibench record --rehearse {workers}`"
        )
    if not series.step_model and missing > 0:
        reason = (
            f"a prediction from end-to-end times needs {LEAST_SIZES} sizes, and this series has "
            f"{len(curve.points)}"
        )
        more = " and one on ".join(str(series.largest * 2**n) for n in range(1, missing + 1))
        return Declined(workers, reason, f"a run on {more} {over}")
    if not series.step_model and what_if:
        return Declined(
            workers, "a what-if needs the phases of a step, and this series has only end-to-end times"
        )
    if workers < curve.size(curve.baseline):
        return Declined(workers, "that size is below the smallest run", f"a run on {workers} {over}")
    if over == "threads":
        cpus = series.node_cpus
        too_many = cpus and workers > max(series.largest, cpus // last.layout.ranks_per_node)
        return Declined(workers, f"a node has only {cpus} CPUs") if too_many else None
    if (
        not series.weak
        and 0 < (batch := curve.baseline.global_batch_size) < series.shape(workers, batch).data_ranks
    ):
        return Declined(workers, "the global batch has fewer samples than there are ranks")
    if series.weak and workers > series.largest and _is_falling(series):
        reason = f"its throughput already falls at {series.largest} ranks, which the model cannot explain"
        return Declined(workers, reason)
    shape = replace(series.shape(workers, series.global_batch_size(workers)), nodes=nodes or 1)
    if series.step_model and not series.step_model.can_grow_to(shape):
        reason = "it has one replica of the model, which does not show what several would exchange"
        return Declined(
            workers, reason, f"a run with two replicas, or `mpibench record --rehearse {workers}`"
        )
    return _refusal_of_layout(series, shape, what_if)


def _why_layout_may_differ(series: Series, workers: int) -> str | None:
    """A larger size is predicted only as more copies of what was measured."""
    points = series.curve.points
    sharing = {point.shape.ranks_per_sample for point in points}
    if any("same_batches" in point.first.flags for point in points) and len(sharing) > 1:
        return "its ranks train on the same samples, so more of them would be no faster"
    if len(sharing) > 1:
        return "the number of ranks per sample grows along this curve, and only the script decides it"
    if workers % (each := sharing.pop()):
        return f"{each} ranks share each sample, so the number of ranks must be a multiple of that"
    return None


def _refusal_of_layout(series: Series, shape: Shape, what_if: WhatIf) -> Declined | None:
    workers, across, last = shape.ranks, shape.nodes > 1, series.curve.points[-1]
    comm = [f"`srun -N {nodes} -n 2 mpibench comm`, which takes a few seconds" for nodes in (1, 2)]
    measured = last.layout.ranks_per_node
    if not series.step_model and last.nodes > 1 and series.per_node != measured:
        return Declined(workers, f"its times are valid only for {count(measured, 'rank')} per node")
    if not (series.step_model.knows(shape) if series.step_model else not across or last.nodes > 1):
        where = "across nodes" if across else "between the ranks of a node"
        full = f", and a node is assumed to hold {count(series.per_node or 1, 'rank')} (--ranks-per-node)"
        full = full if across or series.network else ""
        plain = f"a run of {2 * (series.per_node or 1)} ranks on two nodes" if across else "a run of 2 ranks"
        if exchange_kind(last.first.sync).shards and last.ranks == 1:
            rehearsal = f"`mpibench record --rehearse {workers}` with `mpibench comm`"
            return Declined(
                workers, f"no sharded training was measured {where}{full}", f"{plain}, or {rehearsal}"
            )
        reason = f"nothing was measured {where}{full}"
        if series.unused_links:
            reason = (
                f"nothing was measured {where} on {last.first.processors}. The links that were given are of "
                f"other hardware: {listed(*series.unused_links)}"
            )
        return Declined(workers, reason, comm[across] if series.step_model else plain)
    if series.step_model and not series.step_model.knows_inside(shape):
        full = f"a node is assumed to hold {count(shape.ranks_per_node, 'rank')} (--ranks-per-node)"
        return Declined(workers, f"nothing was measured between the ranks of a node, and {full}", comm[0])
    if across and what_if.within_node and shape.ranks_per_node > 1 and not (series.inside and series.network):
        reason = "the link inside a node cannot be told apart from the network"
        return Declined(
            workers, reason, "`mpibench comm` inside a node, and again with one rank on each of two nodes"
        )
    change = what_if.network if across else what_if.within_node
    if (
        change
        and change.bytes_per_second
        and workers > 1
        and not (series.network if across else series.inside)
    ):
        reason = "a bandwidth can only replace one that was measured. Give a factor such as 2x instead"
        return Declined(workers, reason, comm[across])
    return None


def _is_falling(series: Series) -> bool:
    """A first exchange, or the first over a network, may cost more than it gains, but only once."""
    if len(series.curve.points) < 2:
        return False
    before, last = series.curve.points[-2:]
    explained = before.ranks == 1 or before.nodes == 1 < last.nodes
    return not explained and series.curve.speedup(last).value < series.curve.speedup(before).value
