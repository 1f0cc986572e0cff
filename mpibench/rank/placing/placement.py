"""Gives a rank its cores and threads, before the framework loads, and then its device."""

import os
from dataclasses import dataclass
from typing import Any

from mpibench.errors import BadInput
from mpibench.hardware.binding import boundaries, first_sockets
from mpibench.hardware.cores import CoreShare, read_cores, share_cores
from mpibench.hardware.gpus import Gpu, assign_gpus
from mpibench.rank.placing.wiring import node_topology
from mpibench.rank.world import World
from mpibench.settings import Settings
from mpibench.topology import placing
from mpibench.topology.node import Topology

_NO_GPU = (
    "no GPU is visible. Ask the scheduler for one per rank (--gpus-per-task=1), check "
    "CUDA_VISIBLE_DEVICES and `nvidia-smi`, or pass --device cpu."
)


@dataclass(frozen=True)
class Placement:
    cores: CoreShare
    boundaries: dict[str, Any]  # within the CPUs that the node's ranks were granted
    topology: Topology
    gpu: Gpu | None  # where the cores had to follow it; otherwise it is chosen later
    flags: dict[str, str]


@dataclass(frozen=True)
class Device:
    gpu: Gpu | None
    warning: str | None = None


def place(settings: Settings, gpus: tuple[Gpu, ...], world: World) -> Placement:
    rank, ranks = world.node.rank, world.node.size
    masks, node_gpus = zip(*world.node.allgather((frozenset(os.sched_getaffinity(0)), gpus)), strict=True)
    topology = node_topology(world, any(node_gpus), settings.topology)
    granted = read_cores(set().union(*masks))
    from_user = os.environ.get("OMP_NUM_THREADS", "")
    threads = settings.threads or (int(from_user) if from_user.isdecimal() else None)
    gpu = None
    with world.together():
        if settings.insists_on_gpus and not gpus:
            raise BadInput(_NO_GPU)
        if gpus and (settings.link or settings.bind == "gpu"):
            if settings.link:
                position = placing.positions_for(settings.link, settings.gpus, ranks, topology)[rank]
                gpu = placing.gpu_at(position, gpus, topology)
            else:
                gpu = assign_gpus(node_gpus, settings.gpus)[rank]
        granted = first_sockets(granted, settings.sockets)
        own = placing.position_of(gpu, gpus, topology) if gpu else None
        share, flags = placing.asked_cores(settings, granted, rank, ranks, threads, topology, own, bool(gpus))
    bind = settings.bind == "auto" and settings.tuning == "tuned" and not gpus
    share = share or share_cores(masks, rank, granted, threads, bind)
    share.claim()
    if gpus and len(share.cpus) == 1 and world.size > 1:
        flags["one_cpu_beside_gpu"] = (
            f"a rank on {world.host} has one CPU for its training, loading and NCCL threads; "
            "ask for more (--cpus-per-task, or mpirun --bind-to none)"
        )
    return Placement(share, boundaries(granted), topology, gpu, flags | share.flags(world.host))


def choose_device(
    settings: Settings, gpus: tuple[Gpu, ...], placement: Placement, framework_has_cuda: bool, world: World
) -> Device:
    node_gpus = world.node.allgather(gpus)
    ranks_with_gpus = world.comm.allreduce(int(bool(gpus)))
    with world.together():
        if not ranks_with_gpus:
            return Device(None)
        if not gpus:
            raise BadInput(_NO_GPU)
        if not framework_has_cuda:
            cause = f"a GPU is visible, but this {settings.framework} cannot use it"
            if settings.insists_on_gpus or placement.gpu:
                raise BadInput(f"{cause}. Install a CUDA build that the driver supports.")
            return Device(None, f"{cause}, so the run is on CPUs; `--device cpu` would tune for them")
        return Device(placement.gpu or assign_gpus(node_gpus, settings.gpus)[world.node.rank])
