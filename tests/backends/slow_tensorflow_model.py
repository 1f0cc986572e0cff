"""Rank 1 takes 0.3 s longer over each forward pass."""

import time

import keras
import tensorflow as tf
from mpi4py import MPI

from mpibench.workload import Classification, Workload


def delayed(x):
    time.sleep(0.3 * MPI.COMM_WORLD.rank)
    return x


class Slow(keras.layers.Dense):
    def call(self, x):
        return super().call(tf.ensure_shape(tf.numpy_function(delayed, [x], x.dtype), x.shape))


def workload():
    return Workload(Classification((8,), 2), lambda: Slow(2))
