"""Lays a point's ranks out over nodes, gives each its cores, and adds what follows from that to `options`."""

import itertools
import math
from typing import Any, NamedTuple

from mpibench.base.formatting import count
from mpibench.config.registry import ANY_GPU, GPU_DEVICES
from mpibench.config.shape import Shape
from mpibench.errors import BadInput
from mpibench.schedulers.machine import USUAL_CORES_PER_GPU, Machine
from mpibench.schedulers.target import Target
from mpibench.sweep.experiment.keys import Values


class Layout(NamedTuple):
    ranks: int
    nodes: int | None
    ranks_per_node: int | None
    cores_per_rank: int
    host_limits: tuple[int, ...] = ()


def device_of(options: dict[str, Any], target: Target, machine: Machine) -> str:
    """Settles `auto` before any rank starts, as the layout depends on it."""
    if options.get("device", "auto") != "auto":
        return str(options["device"])
    wants_gpus = target.gpu_type or target.gpus_per_node or "gpus" in options
    return ANY_GPU if wants_gpus or (machine.gpus_by_default and machine.gpus) else "cpu"


def lay_out(
    values: Values,
    options: dict[str, Any],
    target: Target,
    machine: Machine,
    threads_swept: bool,
    crowd: bool,
) -> Layout:
    uses_gpus = options["device"] in GPU_DEVICES
    per_node = values.get("ranks_per_node") or len(options.get("gpus", ())) or None
    if uses_gpus:
        cores = _cores_per_gpu_rank(options, per_node, target, machine, threads_swept)
        limits, capacity = [min(slots, machine.gpus or slots) for slots in machine.slots], machine.gpus
    else:
        # Equal threads keep points on one curve, so they follow from a node only if its ranks are given.
        room = machine.cores or min(machine.slots, default=None)
        cores = options.setdefault("threads", max(1, room // per_node) if per_node and room else 1)
        limits = [] if machine.cores else [max(1, slots // cores) for slots in machine.slots]
        capacity = machine.cores and max(1, machine.cores // cores)
        options.setdefault("bind", "fill")
    ranks = values.get("ranks", 1)
    if len(set(limits)) > 1 and not (per_node or "nodes" in values) and ranks <= sum(limits):
        filled = _filled_in_order(ranks, limits)
        return Layout(
            ranks, len(filled), max(filled), cores, filled if set(filled[:-1]) - {max(filled)} else ()
        )
    return Layout(
        *_equal_nodes(values, per_node, min(limits, default=capacity), uses_gpus, machine, crowd), cores
    )


def lay_out_jobs(values: Values, options: dict[str, Any], machine: Machine) -> Layout:
    jobs = options["jobs"]
    if values.keys() & {"ranks", "nodes", "ranks_per_node"}:
        raise BadInput("jobs are single ranks on one node, so leave out ranks, nodes and ranks_per_node.")
    options.setdefault("bind", "spread")
    if options["device"] in GPU_DEVICES:  # dealt out in turn
        options["gpus"] = (options.get("gpus", (0,)) * jobs)[:jobs]
    # The node works out the real share.
    return Layout(jobs, 1, jobs, options.get("threads") or max(1, (machine.usable_cores or 1) // jobs))


def _cores_per_gpu_rank(
    options: dict[str, Any], per_node: int | None, target: Target, machine: Machine, threads_swept: bool
) -> int:
    """A GPU's share of its node, at every size. On hosts of unknown size, the ranks work it out."""
    share = target.cores_per_gpu or machine.cores_of_one_gpu
    if share and per_node and machine.cores:  # ranks that share GPUs
        share = target.cores_per_gpu or max(1, min(share, machine.cores // per_node))
    if not share and machine.hosts and machine.gpus != 0:
        return int(options.get("threads", 1))
    share = share or (1 if machine.cores else USUAL_CORES_PER_GPU)
    threads: int = options.setdefault("threads", share)
    return threads if threads_swept else max(threads, share)


def _filled_in_order(ranks: int, limits: list[int]) -> tuple[int, ...]:
    """The ranks on each host that gets any."""
    before = itertools.accumulate(limits, initial=0)
    return tuple(
        min(limit, ranks - taken) for limit, taken in zip(limits, before, strict=False) if taken < ranks
    )


def _equal_nodes(
    values: Values, per_node: int | None, capacity: int | None, uses_gpus: bool, machine: Machine, crowd: bool
) -> tuple[int, int | None, int | None]:
    """Ranks, nodes and the most ranks on a node. Nodes are filled one after another unless told otherwise."""
    nodes = values.get("nodes")
    ranks = values.get("ranks") or (nodes or 1) * (
        per_node or (capacity if uses_gpus and nodes else None) or 1
    )
    if per_node is None:
        if nodes is None and (machine.nodes == 1 or ranks == 1):
            nodes = 1
        elif nodes is None and capacity:
            nodes = math.ceil(ranks / capacity)
            if crowd and machine.nodes and nodes > machine.nodes:
                return _equal_nodes(
                    {"ranks": ranks, "nodes": machine.nodes}, None, None, uses_gpus, machine, False
                )
            per_node = capacity
        elif nodes is None and machine.hosts:  # a host file that does not say how many fit
            nodes = math.ceil(ranks / math.ceil(ranks / len(machine.hosts)))
        if nodes is None:
            return ranks, None, None
        per_node = per_node or Shape(ranks, nodes).ranks_per_node
    needed = math.ceil(ranks / per_node)
    if nodes not in (None, needed):
        raise BadInput(
            f"at {per_node} per node, a point with {count(ranks, 'rank')} needs {count(needed, 'node')}, "
            f"not {nodes}. Change it, or leave it out with [[exclude]]."
        )
    if "gpus" in values and ranks % per_node:
        raise BadInput(f"gpus names {per_node} GPUs per node, which {count(ranks, 'rank')} do not fill.")
    return ranks, needed, min(ranks, per_node)
