"""Sets a rank's knobs: some before MPI starts, and the rest once its situation is known."""

import ctypes
import dataclasses
import os
from dataclasses import dataclass, field
from itertools import permutations
from typing import Any

from mpibench.config.knobs import KNOBS, RETURNED_BYTES, Knobs, Network, Situation, variables_of
from mpibench.config.registry import exchange_kind
from mpibench.config.settings import Settings
from mpibench.config.tuned_defaults import tuned_defaults
from mpibench.errors import BadInput
from mpibench.hardware.network import has_rdma
from mpibench.runtime.network import Connection
from mpibench.runtime.world import World, mpi_library
from mpibench.schedulers.detection import detect_launch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from malloc.h
_OF_OPEN_MPI = ("yield", "duplex_tcp", "ring")


@dataclass(frozen=True)
class Tuning:
    situation: Situation
    knobs: Knobs = field(default_factory=dict)  # those that act on this run, and that no variable overrides

    def __getitem__(self, name: str) -> float:
        return self.knobs.get(name, KNOBS[name].stock)

    def piece_bytes(self, ranks: int) -> int:
        """Grows with the ranks, so that each one's share of a piece stays the same. 0: whole tensors."""
        return int(self["piece_kib"] * 1024) * ranks

    def record(self) -> dict[str, Any]:
        return {"situation": str(self.situation), **self.knobs, **variables_of(self.knobs)}


def apply_early_knobs(settings: Settings, on_gpu: bool) -> Tuning:
    network = _network(detect_launch(os.environ).spans_nodes, has_rdma())
    situation = Situation(settings.framework, on_gpu, network, is_sharded=exchange_kind(settings.sync).shards)
    knobs = choose_knobs(settings, situation, {}, early=True)
    os.environ.update(variables_of(knobs))
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)  # glibc read its variables when the process began
    if mallopt and knobs.get("keep_memory"):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
    if mallopt and knobs.get("return_memory"):
        mallopt(_M_MMAP_THRESHOLD, RETURNED_BYTES)
    return Tuning(situation, knobs)


def apply_knobs(
    settings: Settings, early: Tuning, world: World, threads: int, link: Connection, **known: Any
) -> Tuning:
    """Collective, as ranks that cut their gradients differently would hang. `known` is of the Situation."""
    require_one_allreduce(world)
    spare = world.comm.allreduce(len(os.sched_getaffinity(0)) > threads, min)
    network = _network(link.nodes > 1, link.rdma)
    situation = dataclasses.replace(
        early.situation, network=network, spare_cpus=spare, shares_nodes=1 < link.nodes < world.size, **known
    )
    so_far = {k: v for k, v in early.knobs.items() if k not in _OF_OPEN_MPI or "Open MPI" in mpi_library()}
    knobs = world.comm.bcast(choose_knobs(settings, situation, so_far, early=False))
    for name, text in variables_of(knobs).items():
        os.environ.setdefault(name, text)
    return Tuning(situation, so_far | knobs)


def require_one_allreduce(world: World) -> None:
    """Collective. Each node has chosen `ring` by itself, and ranks with different algorithms would hang."""
    in_force = world.comm.allgather(variables_of({"ring": 1}).items() <= os.environ.items())
    with world.share_errors():
        if len(set(in_force)) > 1 and "Open MPI" in mpi_library():
            raise BadInput(
                f"rank {in_force.index(True)} would use the ring allreduce and rank {in_force.index(False)} "
                "would not, probably because only some nodes have an active RDMA port. Check the ports, or "
                "turn the knob off with --knobs ring=0 or --tuning stock."
            )


def choose_knobs(settings: Settings, situation: Situation, so_far: Knobs, early: bool) -> dict[str, float]:
    wanted = {**(tuned_defaults(situation, so_far) if settings.tuning == "tuned" else {}), **settings.knobs}
    for asked, opposite in permutations(("keep_memory", "return_memory")):
        wanted |= {opposite: 0} if settings.knobs.get(asked) else {}
    values = {name: wanted.get(name, knob.stock) for name, knob in KNOBS.items() if knob.early == early}
    if situation.kernel_library == "miopen" and "cudnn_search" not in settings.knobs:
        # MIOpen would search exhaustively, for minutes at each shape. `mpibench tune` must not try it either.
        values.pop("cudnn_search", None)
    return {
        name: value
        for name, value in values.items()
        if KNOBS[name].acts_on(situation) and not _set_by_user(name, value, settings)
    }


def _set_by_user(name: str, value: float, settings: Settings) -> bool:
    """Returns whether the user has set it to another value than the knob would."""
    ours, names = variables_of({name: value}), list(KNOBS[name].variables(value))
    if name == "onednn" and settings.cpu_kernels:
        return True
    if name in ("keep_memory", "return_memory"):
        names += ["MALLOC_MMAP_THRESHOLD_", "MALLOC_TOP_PAD_"]
        if "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
            return True
    return any(os.environ[each] != ours.get(each) for each in names if each in os.environ)


def _network(across_nodes: bool, rdma: bool) -> Network:
    return "shared memory" if not across_nodes else "fabric" if rdma else "tcp"
