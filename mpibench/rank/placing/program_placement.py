"""Places another program's rank. Without MPI the ranks cannot confer, so each works out its own part."""

import os
import socket
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mpibench.errors import BadInput
from mpibench.hardware import inventory
from mpibench.hardware.binding import boundaries, first_sockets
from mpibench.hardware.cores import CoreShare, format_cpu_list, parse_cpu_list, read_cores
from mpibench.hardware.gpus import visible_gpus
from mpibench.settings import Settings
from mpibench.topology import placing
from mpibench.topology.live import live_or_saved
from mpibench.topology.node import Topology


@dataclass(frozen=True)
class ProgramPlacement:
    row: dict[str, Any]  # its part of /ranks
    boundaries: dict[str, Any]
    topology: Topology
    flags: dict[str, str]

    @staticmethod
    def crowding(rows: Sequence[Mapping[str, Any]]) -> dict[str, str]:
        """The flag of a node whose ranks were given more threads than they have CPUs between them."""
        for host in {row["host"] for row in rows}:
            node = [row for row in rows if row["host"] == host]
            cpus = frozenset[int]().union(*(parse_cpu_list(row["cpus"]) for row in node))
            if sum(row["threads"] for row in node) > len(cpus):
                return CoreShare(cpus, len(cpus), oversubscribed=True).flags(host)
        return {}

    def link_rows(self, rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """Adds the links to all ranks' rows, and returns the group /topology."""
        nodes = defaultdict(list)
        for row in rows:
            nodes[row["host"]].append(row)
        for node in nodes.values():
            positions = [None if row["gpu_number"] < 0 else row["gpu_number"] for row in node]
            sockets = [frozenset(row["sockets"]) for row in node]
            for rank, row in enumerate(node):
                wired = None if row["device"] == "cpu" else self.topology
                row["links"] = ",".join(placing.links_from(rank, positions, sockets, wired))
        within = placing.link_of_set([link for row in rows for link in row["links"].split(",")])
        return placing.describe(self.topology, within, len(nodes) > 1)


def place_program(settings: Settings, rank: int, ranks: int) -> ProgramPlacement:
    """Binds this process. `rank` and `ranks` count within the node."""
    on_gpus, host = settings.insists_on_gpus, socket.gethostname()
    topology = live_or_saved(on_gpus, settings.topology)
    granted = first_sockets(read_cores(os.sched_getaffinity(0)), settings.sockets)
    chosen = settings.gpus
    if on_gpus and settings.link:
        chosen = placing.positions_for(settings.link, chosen, ranks, topology)
    if chosen:
        _show_only(chosen, topology if settings.link else None)
    visible = visible_gpus() if on_gpus else ()
    position = None
    if chosen and settings.link:
        position = chosen[rank]
        expected = [topology.gpus[n].uuid for n in chosen]
        if visible and all(expected) and expected != [gpu.uuid for gpu in visible]:
            raise BadInput(f"CUDA shows other GPUs than {chosen} of {topology.source}. Ask for all of them.")
    elif rank < len(visible):
        position = placing.position_of(visible[rank], visible, topology)

    # If there is no room for all ranks, the launcher has bound each already, and this leaves it so.
    share, flags = placing.asked_cores(
        settings, granted, rank, ranks, settings.threads, topology, position, on_gpus
    )
    threads = share.threads if share else settings.threads or len(granted)
    share = share or CoreShare(frozenset(granted), threads, oversubscribed=False)
    share.claim()
    row = {
        "host": host,
        "device": "cuda" if on_gpus else "cpu",
        "processor": visible[0].name if visible else inventory.processor_name(),
        "gpu_number": -1 if position is None else position,
        "cpus": format_cpu_list(share.cpus),
        "sockets": sorted({granted[cpu].socket for cpu in share.cpus}),
        "threads": share.threads,
    }
    return ProgramPlacement(row, boundaries(granted), topology, flags)


def _show_only(chosen: Sequence[int], by_address: Topology | None) -> None:
    """`chosen` counts among the visible GPUs or, given the topology, among all of the node's."""
    granted = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if granted == [""]:
        granted = [str(index) for index in range(max(chosen) + 1)]
    elif by_address and len(granted) < len(by_address.gpus):
        raise BadInput(
            f"a link needs all {len(by_address.gpus)} GPUs of the node, but the rank sees {len(granted)}."
        )
    elif max(chosen) >= len(granted):
        raise BadInput(f"gpus names GPU {max(chosen)}, but the rank sees {len(granted)}.")
    if by_address:  # plain numbers, which more programs can read than UUIDs
        os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        granted = [str(index) for index in range(len(by_address.gpus))]
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(granted[index] for index in dict.fromkeys(chosen))
