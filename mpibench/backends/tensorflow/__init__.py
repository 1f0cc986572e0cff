"""The TensorFlow backend. A whole step is one graph."""

import keras
import tensorflow as tf

from mpibench.backends import Setup, check_gpu_precision
from mpibench.backends.tensorflow.deferred_stopwatch import DeferredStopwatch as gpu_stopwatch
from mpibench.backends.tensorflow.trainer import TensorFlowTrainer as make_trainer

__all__ = ["configure", "gpu_stopwatch", "has_cuda", "make_trainer", "thread_count", "versions"]

_POLICIES = {"bf16": "mixed_bfloat16", "fp16": "mixed_float16"}


def has_cuda() -> bool:
    return bool(tf.config.list_physical_devices("GPU"))


def thread_count() -> int:
    """0 if it was left to TensorFlow, which then takes every CPU."""
    return int(tf.config.threading.get_intra_op_parallelism_threads())


def versions() -> dict[str, str]:
    found, built = {"tensorflow": tf.__version__, "keras": keras.__version__}, tf.sysconfig.get_build_info()
    if built.get("is_cuda_build"):
        found |= {"cuda": str(built["cuda_version"]), "cudnn": str(built["cudnn_version"])}
    return found


def configure(setup: Setup) -> None:
    arithmetic = setup.settings.arithmetic
    tf.config.threading.set_intra_op_parallelism_threads(setup.threads)
    if setup.gpu:
        gpu = tf.config.list_physical_devices("GPU")[setup.gpu.index]
        tf.config.set_visible_devices([gpu], "GPU")
        tf.config.experimental.set_memory_growth(gpu, True)  # or two ranks could not share a GPU
        check_gpu_precision(setup, tf.config.experimental.get_device_details(gpu)["compute_capability"])
    else:
        tf.config.set_visible_devices([], "GPU")
        # Operations also run side by side in this second pool, which would let one thread use many cores.
        tf.config.threading.set_inter_op_parallelism_threads(min(2, setup.threads))
    if arithmetic != "default":
        tf.config.experimental.enable_tensor_float_32_execution(arithmetic == "tf32")
    keras.mixed_precision.set_global_policy(_POLICIES.get(arithmetic, "float32"))
