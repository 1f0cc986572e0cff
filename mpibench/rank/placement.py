"""Gives a rank its cores and threads, before the framework loads, and then its device."""

import os
from dataclasses import dataclass
from typing import Any

from mpibench.errors import BadInput
from mpibench.hardware.binding import BINDINGS, boundaries, first_sockets
from mpibench.hardware.cores import CoreShare, read_cores, share_cores
from mpibench.hardware.gpus import Gpu, assign_gpus
from mpibench.rank.world import World
from mpibench.settings import Settings


@dataclass(frozen=True)
class Device:
    gpu: Gpu | None
    warning: str | None = None


def claim_cores(settings: Settings, has_gpus: bool, world: World) -> tuple[CoreShare, dict[str, Any]]:
    """Also returns the boundaries within the CPUs that the node's ranks were granted."""
    masks = world.node.allgather(frozenset(os.sched_getaffinity(0)))
    granted = read_cores(set().union(*masks))
    from_user = os.environ.get("OMP_NUM_THREADS", "")
    threads = settings.threads or (int(from_user) if from_user.isdecimal() else None)
    if settings.bind in ("fill", "spread"):
        with world.together():
            granted = first_sockets(granted, settings.sockets)
        share = BINDINGS[settings.bind](granted, world.node.rank, world.node.size, threads)
    else:
        bind = settings.bind == "auto" and settings.tuning == "tuned" and not has_gpus
        share = share_cores(masks, world.node.rank, granted, threads, bind)
    share.claim()
    return share, boundaries(granted)


def choose_device(
    settings: Settings, gpus: tuple[Gpu, ...], framework_has_cuda: bool, world: World
) -> Device:
    node_gpus = world.node.allgather(gpus)
    ranks_with_gpus = world.comm.allreduce(int(bool(gpus)))
    insisted = settings.device == "cuda" or settings.gpus is not None
    with world.together():
        if not ranks_with_gpus and not insisted:
            return Device(None)
        if not gpus:
            raise BadInput(
                "no GPU is visible. Ask the scheduler for one per rank (--gpus-per-task=1), check "
                "CUDA_VISIBLE_DEVICES and `nvidia-smi`, or pass --device cpu."
            )
        if not framework_has_cuda:
            cause = f"a GPU is visible, but this {settings.framework} cannot use it"
            if insisted:
                raise BadInput(f"{cause}. Install a CUDA build that the driver supports.")
            return Device(None, f"{cause}, so the run is on CPUs; `--device cpu` would tune for them")
        return Device(assign_gpus(node_gpus, settings.gpus)[world.node.rank])
