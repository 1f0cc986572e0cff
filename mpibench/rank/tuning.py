"""Process-wide settings for ranks that train on CPUs. docs/running.md gives the reason for each."""

import ctypes
import os

_CPU_VARIABLES = {
    "OMPI_MCA_mpi_yield_when_idle": "1",  # or Horovod's polling thread takes a third of the rank's core
    "HOROVOD_CYCLE_TIME": "5",  # milliseconds between polls
    "HOROVOD_FUSION_THRESHOLD": "0",  # fusing costs two copies of every gradient
}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h


def tune_for_cpu() -> dict[str, str]:
    """Call before MPI starts. The user's own settings win. Returns what was applied."""
    applied = {name: value for name, value in _CPU_VARIABLES.items() if name not in os.environ}
    os.environ.update(applied)
    chosen_by_user = any(name.startswith("MALLOC_") and name != "MALLOC_ARENA_MAX" for name in os.environ)
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and not chosen_by_user and "glibc.malloc" not in os.environ.get("GLIBC_TUNABLES", ""):
        # glibc hands large blocks back to the kernel, so each step would fault its gradients in anew.
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
        applied["allocator"] = "keeps freed memory"
    return applied
