"""Launchers: each returns the words that start a point's ranks."""

import os
import subprocess
from collections.abc import Sequence
from functools import cache

from mpibench.programs import find_program
from mpibench.sweep.point import Point
from mpibench.sweep.site import Target


def srun(point: Point, in_job: bool) -> list[str]:
    target = point.target
    words = ["srun", *_options(ntasks=point.ranks, nodes=point.nodes, ntasks_per_node=point.ranks_per_node)]
    if point.picks_cores and target.exclusive:
        # The ranks choose among all CPUs. A step gets them all by default, but `srun --exclusive` implies
        # --exact and refuses --whole, so outside a job they have to be counted.
        cpus = point.machine.cpus or point.machine.cores or 0
        each = max(point.cores_per_rank, cpus // (point.ranks_per_node or 1))
        words += ["--cpu-bind=none", *_options(cpus_per_task=None if in_job else each)]
    else:  # --cpus-per-task is not inherited from sbatch in Slurm 22.05
        words += [f"--cpus-per-task={point.cores_per_rank}", *_whole_cores(target)]
    words += _gpus(target, [point]) + _options(mpi=target.mpi_plugin, time=target.time)
    return [*words, "--kill-on-bad-exit", *([] if in_job else _allocation(target))]


def sbatch_options(points: Sequence[Point], minutes: int | None) -> list[str]:
    """An allocation that holds each of these points, which have one target and one node count."""
    first, target = points[0], points[0].target
    if first.nodes is None:
        size = _options(ntasks=first.ranks, cpus_per_task=max(point.cores_per_rank for point in points))
    elif target.exclusive:
        size = _options(nodes=first.nodes)
    else:
        cores = max((point.ranks_per_node or 1) * point.cores_per_rank for point in points)
        size = _options(nodes=first.nodes, ntasks_per_node=1, cpus_per_task=cores)
    cores_option = [] if target.exclusive else _whole_cores(target)  # in a whole node, each step says
    return [*size, *cores_option, *_gpus(target, points), *_options(time=minutes), *_allocation(target)]


def mpirun(point: Point) -> list[str]:
    target, hosts, per_node = point.target, point.machine.hosts[: point.nodes], point.ranks_per_node
    # Where set-up lines run first, it is they that put the right mpirun on PATH.
    program = "mpirun" if target.setup or target.modules else find_program("mpirun") or "mpirun"
    words = [program, "-n", str(point.ranks)]
    if (target.mpi or _mpi_of(program)) == "mpich":
        words += ["-bind-to", "none", *(["-ppn", str(per_node)] if per_node else [])]
        words += ["-hosts", ",".join(hosts)] if hosts else []
    else:
        words += ["--bind-to", "none"]
        if hosts:
            words += ["--host", ",".join(f"{host}:{per_node}" for host in hosts)]
        elif per_node:
            words += ["--map-by", f"ppr:{per_node}:node:OVERSUBSCRIBE"]  # a job's task count is no limit here
        if not point.machine.is_this_one:  # MPICH passes the whole environment on; Open MPI does not
            words += [word for name in _FORWARDED if name in os.environ for word in ("-x", name)]
        words += ["--allow-run-as-root"] if os.geteuid() == 0 else []  # as in a container
    return [*words, *target.mpirun_options]


_FORWARDED = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "MPIBENCH_DATA", "MPIBENCH_CACHE")


@cache
def _mpi_of(program: str) -> str:
    try:
        version = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    except FileNotFoundError:  # a dry run on a machine with no MPI
        return "openmpi"
    return "mpich" if "HYDRA" in version or "Intel" in version else "openmpi"


def _allocation(target: Target) -> list[str]:
    return [
        *_options(account=target.account, qos=target.qos, partition=target.partition),
        *_options(constraint=target.constraint, mem=target.memory),
        *(["--exclusive"] if target.exclusive else []),
        *target.slurm_options,
    ]


def _whole_cores(target: Target) -> list[str]:
    return ["--hint=nomultithread"] if target.whole_cores else []


def _gpus(target: Target, points: Sequence[Point]) -> list[str]:
    """Per node, so that each rank sees its neighbours' GPUs: hiding them can break NCCL's peer access."""
    if not (most := max(point.gpus_per_node for point in points)):
        return []
    kind = f"{target.gpu_type}:" if target.gpu_type else ""
    return [f"--gres=gpu:{kind}{most}" if points[0].nodes else f"--gpus-per-task={kind}1"]


def _options(**values: object) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value is not None]
