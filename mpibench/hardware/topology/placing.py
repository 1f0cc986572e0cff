"""Places a node's ranks by link, and names the links that ranks have. Pure functions."""

from collections.abc import Sequence
from typing import Any

import msgspec

from mpibench.config.links import CROSS_NODE, CROSS_SOCKET, SAME_SOCKET, SELF, furthest, link_class, matches
from mpibench.config.settings import Settings
from mpibench.errors import BadInput
from mpibench.hardware.accelerators.vendor import Gpu
from mpibench.hardware.binding import BINDINGS, Granted, cores_near_gpus, fill, first_sockets, spread
from mpibench.hardware.cores import CoreShare, parse_cpu_list, share_cores
from mpibench.hardware.topology.node import Topology

UNKNOWN = "?"
_LEAST_GRANTED = 7 / 8  # of a whole node's cores. Frontier and LUMI keep the rest for the system.


def position_of(gpu: Gpu, visible: Sequence[Gpu], topology: Topology) -> int | None:
    """Its number in the topology. CUDA may count in another order, so GPUs are matched by identity."""
    if any(device.pci_address for device in topology.gpus):
        by_uuid = (n for n, device in enumerate(topology.gpus) if device.uuid == gpu.uuid)
        # A MIG instance has a UUID of its own, but its GPU's address.
        by_address = (n for n, device in enumerate(topology.gpus) if device.pci_address == gpu.pci_address)
        return next(by_uuid, next(by_address, None))
    # A listing may have only its order, which is that of the addresses.
    ordered = sorted(visible, key=lambda each: each.pci_address)
    return ordered.index(gpu) if len(ordered) == len(topology.gpus) else None


def positions_for(link: str, asked: Sequence[int] | None, ranks: int, topology: Topology) -> tuple[int, ...]:
    """The GPUs for a node's ranks, numbered by PCI address: those asked for, if they have that link."""
    if asked is None:
        return tuple(range(ranks)) if link == CROSS_NODE else topology.gpu_sets(link, ranks, 1)[0]
    if len(asked) != ranks:
        raise BadInput(
            f"--gpus names {len(asked)} GPUs for {ranks} ranks on a node. Give one GPU for each rank."
        )
    if max(asked) >= len(topology.gpus):
        raise BadInput(
            f"--gpus names GPU {max(asked)}, but {topology.source} shows only {len(topology.gpus)}, "
            "counted from 0. Ask the scheduler for all of the node's GPUs."
        )
    if link != CROSS_NODE and not matches(found := topology.link_of(asked), link):
        raise BadInput(
            f"GPUs {','.join(map(str, asked))} of {topology.source} have the link {found or 'none'}, not "
            f"{link}. If a sweep chose them, its site profile holds the listing of another kind of node."
        )
    return tuple(asked)


def gpu_at(position: int, visible: Sequence[Gpu], topology: Topology) -> Gpu:
    for gpu in visible:
        if position_of(gpu, visible, topology) == position:
            return gpu
    raise BadInput(
        f"GPU {position} of {topology.source} is not among the {len(visible)} that this rank sees. Ask for "
        "all of the node's GPUs (--gres), and let every rank see them all."
    )


def cpus_near(position: int | None, topology: Topology) -> frozenset[int]:
    """Returns the CPUs next to the GPU with this number, or none if they are not known."""
    affinity = None if position is None else topology.gpus[position].cpu_affinity
    return parse_cpu_list(affinity) if affinity else frozenset()


def cores_near_gpu(
    position: int | None, topology: Topology, granted: Granted, threads: int | None
) -> CoreShare | None:
    """The GPU's part of the granted cores next to it; None if there are none.

    They are divided among all GPUs there, used or not, so that a rank has the same cores under every link.
    """
    if position is None or not (affinity := topology.gpus[position].cpu_affinity):
        return None
    near = {cpu: granted[cpu] for cpu in parse_cpu_list(affinity) & granted.keys()}
    if not near:
        return None
    neighbours = [n for n, gpu in enumerate(topology.gpus) if gpu.cpu_affinity == affinity]
    cores = sorted(set(near.values()))
    each = len(cores) // len(neighbours)
    own = cores[neighbours.index(position) * each :][:each]
    cpus = frozenset(cpu for cpu, core in near.items() if core in own)
    if len(cpus) < (threads or 1):
        cpus = frozenset(near)
    return CoreShare(cpus, threads or max(1, each), oversubscribed=len(cpus) < (threads or 1))


def gpu_share(
    masks: Sequence[frozenset[int]],
    rank: int,
    granted: Granted,
    positions: Sequence[int | None],
    node_gpus: int,
    topology: Topology,
    threads: int | None,
    bind: bool,
) -> CoreShare:
    """The cores of a GPU's rank: that GPU's share of the node, however many of its GPUs are in use."""
    granted_cores = len(set(granted.values()))
    node_cores = sum(node.cores for node in topology.numa_nodes) or granted_cores
    is_unbound = len(set(masks)) == 1
    if is_unbound and node_gpus >= len(topology.gpus) and granted_cores >= _LEAST_GRANTED * node_cores:
        node_cores = granted_cores
    of_one_gpu = max(1, node_cores // max(node_gpus, len(topology.gpus)))
    cores = min(of_one_gpu, share_cores(masks, rank, granted, None, bind=False).threads)
    share = share_cores(masks, rank, granted, threads or cores, bind=False)
    cores = max(cores, share.threads)
    if not bind or not is_unbound or cores * len(masks) > granted_cores:
        return share
    nearest = [cpus_near(position, topology) for position in positions]
    return CoreShare(cores_near_gpus(granted, nearest, cores)[rank], share.threads, oversubscribed=False)


def asked_cores(
    settings: Settings,
    granted: Granted,
    rank: int,
    ranks: int,
    threads: int | None,
    topology: Topology,
    position: int | None,
    on_gpu: bool,
) -> tuple[CoreShare | None, dict[str, str]]:
    """The cores that --link or --bind ask for, if any, and warnings. `position` is the GPU's number."""
    if on_gpu and (settings.link or settings.bind == "gpu"):
        share = cores_near_gpu(position, topology, granted, threads)
        warning = "a rank is not bound next to its GPU, because those cores are unknown or were not granted"
        return share, {} if share else {"far_from_gpu": warning}
    if settings.link:
        return cores_for(settings.link, granted, rank, ranks, threads), {}
    return BINDINGS[settings.bind](granted, rank, ranks, threads) if settings.bind in BINDINGS else None, {}


def cores_for(link: str, granted: Granted, rank: int, ranks: int, threads: int | None) -> CoreShare:
    """A CPU rank's cores. Left to itself, each takes as many as would fit one socket, under every link."""
    one_socket = first_sockets(granted, 1)
    threads = threads or max(1, len(set(one_socket.values())) // ranks)
    if link_class(link) == "SYS":
        return spread(granted, rank, ranks, threads)
    return fill(one_socket if link == SAME_SOCKET else granted, rank, ranks, threads)


def links_from(
    rank: int, positions: Sequence[int | None], sockets: Sequence[frozenset[int]], topology: Topology | None
) -> list[str]:
    """Returns the link to each rank of the node: between GPUs if there is a topology, or else cores."""

    def link(other: int) -> str:
        if other == rank:
            return SELF
        if topology is None:
            return SAME_SOCKET if len(sockets[rank] | sockets[other]) == 1 else CROSS_SOCKET
        here, there = positions[rank], positions[other]
        return UNKNOWN if here is None or there is None else topology.device_links[here][there]

    return [link(other) for other in range(len(sockets))]


def link_of_set(links: Sequence[str | None]) -> str | None:
    """The furthest, which is unknown if any one is."""
    return UNKNOWN if UNKNOWN in links else furthest(filter(None, links))


def describe(topology: Topology, within_nodes: str | None, across_nodes: bool) -> dict[str, Any]:
    """A result's group /topology."""
    return {
        "node": msgspec.json.encode(topology.as_json()).decode(),
        "link": CROSS_NODE if across_nodes else within_nodes,
        "link_within_nodes": within_nodes,
    }
