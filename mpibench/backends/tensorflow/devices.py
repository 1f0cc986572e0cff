"""Holds TensorFlow to a rank's own threads and GPU."""

from typing import Any

import tensorflow as tf

from mpibench.hardware.gpus import Gpu


def use_only(gpu: Gpu | None, threads: int) -> Any:
    """Returns TensorFlow's device for the GPU."""
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    if gpu is None:
        tf.config.set_visible_devices([], "GPU")
        # Operations also run side by side in this second pool, which would let one thread use many cores.
        tf.config.threading.set_inter_op_parallelism_threads(min(2, threads))
        return None
    device = tf.config.list_physical_devices("GPU")[gpu.index]
    tf.config.set_visible_devices([device], "GPU")
    tf.config.experimental.set_memory_growth(device, True)  # or two ranks could not share a GPU
    return device
