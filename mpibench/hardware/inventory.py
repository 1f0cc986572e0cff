"""What this node is: its processor, cores, memory and file systems."""

import os
import platform
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from mpibench.hardware.cores import read_cores


def processor_name() -> str:
    found = re.search(r"^(?:model name|cpu)\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return " ".join(found[1].split()) if found else platform.machine()


@cache
def node_hardware() -> dict[str, Any]:
    cores = set(read_cores(range(os.cpu_count() or 1)).values())
    return {
        "cpu": processor_name(),
        "sockets": len({core.socket for core in cores}),
        "cores": len(cores),
        "logical_cpus": os.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "memory_limit_bytes": memory_limit(),
    }


def memory_limit(
    listing: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> int | None:
    """The lowest that a control group sets for this process, as a scheduler or a container does."""
    limits = []
    if listing.exists():
        for line in listing.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            folder, name = (root / "memory", "memory.limit_in_bytes") if controllers else (root, "memory.max")
            if controllers in ("", "memory"):
                for each in (Path(group), *Path(group).parents):
                    with suppress(OSError, ValueError):  # "max" is no limit
                        limits.append(int((folder / each.relative_to("/") / name).read_text()))
    return min((each for each in limits if each < psutil.virtual_memory().total), default=None)


def file_system(path: Path) -> str | None:
    """Its type, such as lustre or nfs4."""
    path = path.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    # Of two mounts on one folder the later one is on top, as NFS is on its automounter.
    return str(max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype) if mounts else None
