"""Whether MPI takes buffers in a GPU's memory. Handing one to an MPI that does not is a crash."""

import ctypes
import os

_SWITCHES = ("MPICH_GPU_SUPPORT_ENABLED", "MV2_USE_CUDA", "MVP_USE_CUDA")  # Cray MPICH and MVAPICH


def mpi_is_cuda_aware() -> bool:
    """Call it once MPI has started."""
    from mpi4py import MPI

    if any(os.environ.get(name) == "1" for name in _SWITCHES):
        return True
    # Open MPI and MPICH have this extension. mpi4py does not wrap it, but its module leads to the library.
    query = getattr(ctypes.CDLL(MPI.__file__), "MPIX_Query_cuda_support", None)
    return bool(query and query() == 1)
