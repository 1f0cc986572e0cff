"""The MPI world: joining it, checking its size, and agreeing on errors."""

import os
import re
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from mpibench.errors import BadInput, MpibenchError
from mpibench.launching import NO_MPI_LIBRARY, Launch, size_mismatch
from mpibench.watchdog import pulse


class Shared(Exception):
    """An error that every rank has heard of, so that they can end in step."""

    def __init__(self, error: MpibenchError) -> None:
        self.error = error


class World:
    def __init__(self, comm: Any) -> None:
        self.comm = comm
        self.rank: int = comm.rank
        self.size: int = comm.size
        self.host = socket.gethostname()

    @cached_property
    def node(self) -> Any:
        """The ranks that share memory with this one. The first use is collective."""
        from mpi4py import MPI

        return self.comm.Split_type(MPI.COMM_TYPE_SHARED, key=self.rank)

    @property
    def alone(self) -> Any:
        from mpi4py import MPI

        return MPI.COMM_SELF

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises an expected error on any rank, raise the first such on all of them.

        Inside the block, no collective may follow a line that can fail on only some ranks.
        """
        from mpi4py import MPI

        error = None
        try:
            yield
        except MpibenchError as raised:
            error = type(raised)(f"rank {self.rank} on {self.host}: {raised}") if self.rank else raised
        pulse.advance()
        first = self.comm.allreduce(self.rank if error else self.size, MPI.MIN)
        if first < self.size:
            raise Shared(self.comm.bcast(error, first))


def mpi_library() -> str:
    from mpi4py import MPI

    return " ".join(re.split(r"[,\n\0]", MPI.Get_library_version())[0].split())


def started_world() -> World | None:
    mpi = sys.modules.get("mpi4py.MPI")
    return World(mpi.COMM_WORLD) if mpi and mpi.Is_initialized() else None


def import_mpi() -> Any:
    """mpi4py's MPI, without starting it."""
    import mpi4py

    if "mpi4py.MPI" not in sys.modules:
        mpi4py.rc.initialize, mpi4py.rc.finalize = False, True
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError):
        raise BadInput(NO_MPI_LIBRARY) from None
    return MPI


def join_world(launch: Launch) -> World:
    """Start MPI, unless the program already has, and refuse a world of another size than was asked for."""
    MPI = import_mpi()
    if not MPI.Is_initialized():
        _refuse_open_mpi_without_pmix(launch, MPI.get_vendor())
        MPI.Init_thread(MPI.THREAD_MULTIPLE)  # Horovod calls MPI from a thread of its own
    world = World(MPI.COMM_WORLD)
    if mismatch := size_mismatch(launch, world.size, mpi_library()):
        raise BadInput(mismatch)
    return world


def _refuse_open_mpi_without_pmix(launch: Launch, vendor: tuple[str, tuple[int, ...]]) -> None:
    """Open MPI 4 built without Slurm's PMI libraries would abort, with a page of text from every rank."""
    if launch.launcher != "srun" or "PMIX_RANK" in os.environ or vendor[0] != "Open MPI" or vendor[1][0] > 4:
        return
    if ompi_info := shutil.which("ompi_info"):
        components = subprocess.run([ompi_info, "--parsable"], capture_output=True, text=True).stdout
        ours = f"ompi:version:full:{'.'.join(map(str, vendor[1]))}" in components
        if ours and not re.search(r"mca:pmix:(s1|s2|cray):", components):
            raise BadInput(
                f"{mpi_library()} cannot form a world of {launch.size} under {launch.plugin_name}. "
                "Use `srun --mpi=pmix`, or mpirun inside the job."
            )
