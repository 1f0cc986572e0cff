"""What a reader needs in order to repeat a run: its software and its job."""

import datetime
import importlib.metadata
import os
import platform
import re
import resource
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from mpibench import __version__
from mpibench.hardware.accelerators.vendor import Gpu
from mpibench.results.groups import Job
from mpibench.runtime.world import mpi_library
from mpibench.schedulers.detection import current_scheduler


@cache
def scheduler_job() -> Job:
    scheduler = current_scheduler()
    return Job.of({"name": scheduler.name, **scheduler.job_record()}) if scheduler else Job()


def software_versions(*packages: str, gpu: Gpu | None = None, with_mpi: bool = True) -> dict[str, str]:
    versions = {"mpibench": __version__, "python": platform.python_version()}
    versions |= {"mpi": mpi_library()} if with_mpi else {}
    for package in (*["mpi4py"] * with_mpi, "numpy", "h5py", *packages):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    if gpu and (driver := gpu.vendor.driver_version()):
        versions["driver"] = driver
    return versions | {"system": platform.platform()}


def started() -> str:
    began = datetime.datetime.now(datetime.UTC) - datetime.timedelta(seconds=process_seconds())
    return began.isoformat(timespec="seconds")


def process_seconds() -> float:
    """Since this process began, Python's own start included. psutil's figure can be a second off."""
    start_ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - start_ticks / os.sysconf("SC_CLK_TCK")


def peak_resident_bytes() -> int:
    """Avoids ru_maxrss, which starts at the peak of the process that started this one."""
    found = re.search(r"^VmHWM:\s*(\d+)", Path("/proc/self/status").read_text(errors="replace"), re.MULTILINE)
    return 1024 * (int(found[1]) if found else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
