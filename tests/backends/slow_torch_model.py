"""Rank 1 takes 0.3 s longer over each forward pass."""

import time

from mpi4py import MPI
from torch import nn

from mpibench.workload import Classification, Workload


class Slow(nn.Linear):
    def forward(self, x):
        time.sleep(0.3 * MPI.COMM_WORLD.rank)
        return super().forward(x)


def workload():
    return Workload(Classification((8,), 2), lambda: Slow(8, 2))
