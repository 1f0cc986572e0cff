"""Turns one combination of values into a point: checked, and laid out over nodes."""

import math
import shlex
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from mpibench.bundled import bundled_files, locate
from mpibench.comm.request import Request
from mpibench.data.catalogue import check_name
from mpibench.errors import BadInput
from mpibench.settings import ROUNDING, Settings
from mpibench.sweep.keys import TRAIN_KEYS, Values
from mpibench.sweep.machine import Machine
from mpibench.sweep.point import Point
from mpibench.sweep.site import Target
from mpibench.wording import count
from mpibench.workload.model_file import load_model_file


def make_point(
    values: Values, target: Target, machine: Machine, threads_swept: bool, oversubscribe: bool
) -> Point:
    flags = {key: value for key, value in values.items() if key in TRAIN_KEYS}
    if "comm" in values:
        values, flags = _for_comm(values, machine)
    elif target.knobs and "command" not in values and flags.get("tuning") != "stock":
        flags["knobs"] = dict(target.knobs) | flags.get("knobs", {})
    if "target" in values:
        flags.setdefault("hardware", values["target"])
    if flags.get("device", "auto") == "auto":  # settled here, as the layout depends on it
        local_gpus = machine.is_this_one and machine.gpus
        flags["device"] = (
            "cuda" if target.gpu_type or target.gpus_per_node or "gpus" in flags or local_gpus else "cpu"
        )
    uses_gpus = flags.get("device") == "cuda"

    nodes: int | None
    per_node: int | None
    if jobs := flags.get("jobs"):
        if values.keys() & {"ranks", "nodes", "ranks_per_node"}:
            raise BadInput("jobs are single ranks on one node, so leave out ranks, nodes and ranks_per_node.")
        flags.setdefault("bind", "spread")
        if uses_gpus:  # dealt out in turn
            flags["gpus"] = (flags.get("gpus", (0,)) * jobs)[:jobs]
        ranks, nodes, per_node = jobs, 1, jobs
        # The node works out the real share.
        cores = flags.get("threads") or max(1, (machine.cores or 1) // jobs)
    else:
        given_per_node = values.get("ranks_per_node") or len(flags.get("gpus", ())) or None
        # Equal threads keep points on one curve, so they follow from the node only if its ranks are given.
        share = machine.cores // given_per_node if given_per_node and machine.cores else 1
        cores = flags.setdefault("threads", (target.cores_per_gpu or 1) if uses_gpus else max(1, share))
        capacity = machine.gpus if uses_gpus else machine.cores and max(1, machine.cores // cores)
        ranks, nodes, per_node = _layout(values, given_per_node, capacity, uses_gpus, machine, oversubscribe)
        if not uses_gpus:
            flags.setdefault("bind", "fill")

    batch_size = _batch_size(flags, 1 if jobs else ranks)
    Settings(**flags).check(own_program="command" in values)
    if "command" in values:
        flags.setdefault("model", _program_name(values["command"]))
    elif "comm" in values:
        if ranks < 2:
            raise BadInput(
                "comm needs two ranks or more. Give ranks, or leave the point out with [[exclude]]."
            )
    else:
        from_recipe = _check_model(flags)
        batch_size = batch_size or from_recipe
        if batch_size and batch_size % flags.get("accumulate", 1):
            raise BadInput(f"accumulate cannot split a rank's batch of {batch_size} evenly.")
    picks_cores = not uses_gpus and (threads_swept or bool(values.keys() & {"bind", "jobs", "sockets"}))
    picks_cores |= "link" in values or values.get("bind") == "gpu"
    return Point(
        values, flags, target, machine, ranks, nodes, per_node, cores, uses_gpus, picks_cores, batch_size
    )


def _for_comm(values: Values, machine: Machine) -> tuple[Values, dict[str, Any]]:
    """It shares [run] and [sweep] with training points, and takes the settings that apply to it."""
    if "command" in values:
        raise BadInput("a point runs either comm or a command.")
    flags = {key: value for key, value in values.items() if key in Request.SETTINGS}
    if values["comm"] == "pairs" and not values.keys() & {"ranks", "ranks_per_node", "gpus"}:
        # All GPUs of one node, or one rank on each of several.
        devices = (flags.get("device") != "cpu" and machine.gpus) or min(8, machine.cores or 2)
        values = {**values, "ranks_per_node": devices if values.get("nodes", 1) == 1 else 1}
        flags.setdefault("threads", 1)
        if flags.get("device") == "cuda":  # as points with a link are
            values, flags = {"bind": "gpu", **values}, {"bind": "gpu", **flags}
    return values, flags


def _layout(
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
                return _layout(
                    {"ranks": ranks, "nodes": machine.nodes}, None, None, uses_gpus, machine, False
                )
            per_node = capacity
        elif nodes is None and machine.hosts:  # a host file that does not say how many fit
            nodes = math.ceil(ranks / math.ceil(ranks / len(machine.hosts)))
        if nodes is None:
            return ranks, None, None
        per_node = per_node or math.ceil(ranks / nodes)
    needed = math.ceil(ranks / per_node)
    if nodes not in (None, needed):
        raise BadInput(
            f"{count(ranks, 'rank')} at {per_node} a node take {count(needed, 'node')}, not {nodes}. "
            "Change it, or leave it out with [[exclude]]."
        )
    if "gpus" in values and ranks % per_node:
        raise BadInput(f"gpus names {per_node} GPUs a node, which {count(ranks, 'rank')} do not fill.")
    return ranks, needed, min(ranks, per_node)


def _batch_size(flags: dict[str, Any], ranks: int) -> int | None:
    """Rounds a global batch up to what the ranks can share, as 1024 to 3 × 342."""
    if (total := flags.get("global_batch_size")) is None:
        return flags.get("batch_size")
    each: int = math.ceil(total / ranks)
    if each * ranks - total >= ROUNDING * total:
        raise BadInput(
            f"a global batch of {total} cannot be shared by {ranks} ranks, even by rounding it up."
        )
    flags["global_batch_size"] = each * ranks
    return each


def _check_model(flags: Mapping[str, Any]) -> int | None:
    """Returns the recipe's batch per rank. A user's file is not run here, as it may import a framework."""
    settings = Settings(**flags)
    if not is_built_in(settings.model):
        return None
    return _built_in_batch_size(settings.model, tuple(settings.size.items()), settings.dataset)


def is_built_in(model: str) -> bool:
    return locate("model", "models", model) in _built_in()


@cache
def _built_in() -> set[Path]:
    return set(bundled_files("models").values())


@cache
def _built_in_batch_size(model: str, size: tuple[tuple[str, float], ...], dataset: str) -> int:
    workload = load_model_file(model).workload(dict(size))
    check_name(dataset, workload.task)
    return workload.recipe.batch_size


def _program_name(command: str | tuple[str, ...]) -> str:
    try:
        return Path((shlex.split(command, comments=True) if isinstance(command, str) else command)[0]).name
    except (ValueError, IndexError):
        raise BadInput(f"the command {command!r} is blank, or has an unclosed quote.") from None
