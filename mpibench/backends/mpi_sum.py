"""Sums arrays over the world with mpi4py: the `mpi` exchange of both frameworks."""

from functools import cache
from typing import Any

import numpy as np
from mpi4py import MPI


def sum_in_place(comm: Any, array: Any, piece_bytes: int) -> None:
    """`array` is flat and contiguous: NumPy's, or a tensor, which mpi4py reads through DLPack."""
    length = min(piece_bytes // array.itemsize or 2**30, 2**30)
    for start in range(0, len(array), length):
        piece = array[start : start + length]
        if array.dtype == np.float16:
            comm.Allreduce(MPI.IN_PLACE, [piece, MPI.UINT16_T], _half_sum())
        else:
            comm.Allreduce(MPI.IN_PLACE, piece)


@cache
def _half_sum() -> MPI.Op:
    """MPI has no 16-bit float."""

    def add(incoming: Any, total: Any, _: MPI.Datatype) -> None:
        result = np.frombuffer(total, np.float16)
        with np.errstate(over="ignore", invalid="ignore"):  # loss scaling overflows on purpose
            result += np.frombuffer(incoming, np.float16)

    return MPI.Op.Create(add, commute=True)
