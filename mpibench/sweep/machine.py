"""What a target's nodes have: from the profile, from Slurm, from a host file, or from this machine."""

import dataclasses
import os
import re
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from mpibench.errors import BadInput
from mpibench.hardware.cores import read_cores
from mpibench.hardware.gpus import visible_gpus
from mpibench.slurm import ask_slurm
from mpibench.sweep.site import Launcher, Target
from mpibench.topology.listing import read_topology
from mpibench.user_files import read_text


@dataclass(frozen=True)
class Machine:
    """None is unknown. Where nodes differ, these are the largest."""

    name: str
    nodes: int | None = None
    cores: int | None = None  # physical, per node
    cpus: int | None = None  # with hyperthreads
    gpus: int | None = None
    hosts: tuple[str, ...] = ()  # for mpirun; empty inside a Slurm job, which mpirun reads by itself
    sockets: int | None = None

    @property
    def is_this_one(self) -> bool:
        return self.hosts == ("localhost",)


def in_allocation() -> bool:
    return "SLURM_JOB_ID" in os.environ


def detect_launcher() -> Launcher:
    if in_allocation() and shutil.which("srun"):
        return "srun"
    return "sbatch" if ask_slurm("sinfo", "--noheader") else "mpirun"


def describe_machine(launcher: Launcher, target: Target) -> Machine:
    if launcher == "mpirun" and target.hostfile:
        machine = _from_hostfile(Path(target.hostfile).expanduser())
    elif launcher == "mpirun" and not in_allocation():
        machine = _this_machine()
    else:
        machine = _from_slurm(target, in_allocation() and launcher != "sbatch")
    if target.cores_per_node:
        cpus = machine.cpus if machine.cores == target.cores_per_node else None
        machine = dataclasses.replace(machine, cores=target.cores_per_node, cpus=cpus)
    gpus = target.gpus_per_node
    if gpus is None and target.topology and (machine.gpus is None or machine.is_this_one):
        gpus = len(read_topology(Path(target.topology).expanduser()).gpus)
    return machine if gpus is None else dataclasses.replace(machine, gpus=gpus)


def _this_machine() -> Machine:
    cpus = os.sched_getaffinity(0)
    cores = set(read_cores(cpus).values())
    sockets = len({core.socket for core in cores})
    return Machine("this machine", 1, len(cores), len(cpus), len(visible_gpus()), ("localhost",), sockets)


def _from_hostfile(path: Path) -> Machine:
    """Open MPI's `host slots=4`, MPICH's `host:4`, or a host once per slot, as PBS writes it."""
    slots: Counter[str] = Counter()
    stated = False
    for number, raw in enumerate(read_text(path).split("\n"), 1):
        if line := raw.partition("#")[0].strip():
            match = re.fullmatch(r"(\w[\w.@-]*)(?::(\d+))?((?:\s+[\w-]+\s*=\s*\S+)*)", line, re.ASCII)
            if not match:
                raise BadInput(
                    f"{path}, line {number}: expected HOST, HOST:SLOTS or HOST slots=N, not '{line}'."
                )
            count = match[2] or next(iter(re.findall(r"\sslots\s*=\s*(\d+)", match[3], re.IGNORECASE)), None)
            stated |= bool(count) or match[1] in slots
            slots[match[1]] += int(count or 1)
    if not +slots:
        raise BadInput(f"{path} names no host.")
    most = min((+slots).values()) if stated else None  # all hosts get equal numbers of ranks
    return Machine(f"the hosts in {path}", len(+slots), most, most, None, tuple(+slots))


def _from_slurm(target: Target, allocated: bool) -> Machine:
    if allocated:
        name, choice = "this allocation", [f"--nodes={os.environ.get('SLURM_JOB_NODELIST', '')}"]
    else:
        name = f"the partition {target.partition}" if target.partition else "the default partition"
        choice = [f"--partition={target.partition}"] if target.partition else []
    listing = ask_slurm("sinfo", "--noheader", "--Node", "--format=%N|%P|%X|%Y|%c|%f|%G", *choice)
    if listing is None:
        return Machine(name)
    machine = parse_sinfo(name, listing, target, default_only=not choice)
    if allocated and machine.cores and machine.cpus:
        granted = [int(n) for n in re.findall(r"(?:^|,)(\d+)", os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))]
        cpus = min(machine.cpus, max(granted, default=machine.cpus))
        gpus = int(os.environ.get("SLURM_GPUS_ON_NODE") or machine.gpus or 0)
        machine = dataclasses.replace(
            machine, cores=max(1, cpus * machine.cores // machine.cpus), cpus=cpus, gpus=gpus
        )
    return machine


def parse_sinfo(name: str, listing: str, target: Target, default_only: bool) -> Machine:
    lines = [line.split("|") for line in listing.splitlines()]
    if default_only and any(line[1].endswith("*") for line in lines):
        lines = [line for line in lines if line[1].endswith("*")]
    nodes = {}
    for host, _, sockets, cores, cpus, features, resources in lines:
        found = re.findall(r"(?:^|,)gpu(?::([^:,(]+))?:(\d+)", resources)
        gpus = sum(int(count) for kind, count in found if target.gpu_type in (None, kind))
        # A constraint with operators is left to Slurm.
        lacks = re.fullmatch(r"[\w.-]+", target.constraint or "") and target.constraint not in features.split(
            ","
        )
        if not lacks and (gpus or not target.gpu_type):
            nodes[host] = (int(sockets) * int(cores), int(cpus), gpus, int(sockets))
    if not nodes:
        wanted = [
            f"{key} = {getattr(target, key)}" for key in ("constraint", "gpu_type") if getattr(target, key)
        ]
        raise BadInput(
            f"Slurm has no node in {name}{' with ' * bool(wanted)}{', '.join(wanted)}. See `sinfo`."
        )
    most_cores, most_cpus, most_gpus, most_sockets = map(max, zip(*nodes.values(), strict=True))
    return Machine(name, len(nodes), most_cores, most_cpus, most_gpus, sockets=most_sockets)
