"""MPI_Allreduce after the backward pass, with no overlap. A GPU's gradients go through the host."""

import numpy as np
import tensorflow as tf

from mpibench.backends import Setup
from mpibench.backends.mpi_sum import sum_in_place
from mpibench.backends.tensorflow.exchanges import Exchange

_ALIGNMENT = 64  # TensorFlow adopts an array aligned like this, and copies any other


class MpiExchange(Exchange):
    library = "mpi"
    sums = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._piece_bytes = setup.tuning.piece_bytes(setup.world.size)

    def reduce(self, gradients: list[tf.Tensor]) -> list[tf.Tensor]:
        summed = tf.numpy_function(self._sum, gradients, [gradient.dtype for gradient in gradients])
        return [
            tf.ensure_shape(new, old.shape)
            for new, old in zip(tf.nest.flatten(summed), gradients, strict=True)
        ]

    def _sum(self, *gradients: np.ndarray) -> list[np.ndarray]:
        sums = [_aligned_copy(gradient) for gradient in gradients]  # a tensor may be shared, so not in place
        for array in sums:
            sum_in_place(self.setup.world.comm, array.reshape(-1), self._piece_bytes)
        return sums


def _aligned_copy(array: np.ndarray) -> np.ndarray:
    memory = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    copy = memory[-memory.ctypes.data % _ALIGNMENT :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


EXCHANGE = MpiExchange
