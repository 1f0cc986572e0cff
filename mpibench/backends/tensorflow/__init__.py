"""The TensorFlow backend. A whole step is one graph."""

import keras
import tensorflow as tf

from mpibench.backends import Setup, check_gpu_precision
from mpibench.backends.tensorflow.deferred_stopwatch import DeferredStopwatch as gpu_stopwatch
from mpibench.backends.tensorflow.devices import use_only
from mpibench.backends.tensorflow.trainer import TensorFlowTrainer as make_trainer
from mpibench.backends.tensorflow_cuda import cuda_version

__all__ = ["configure", "cuda_build", "gpu_stopwatch", "has_cuda", "make_trainer", "thread_count", "versions"]

_POLICIES = {"bf16": "mixed_bfloat16", "fp16": "mixed_float16"}


def has_cuda() -> bool:
    return bool(tf.config.list_physical_devices("GPU"))


def cuda_build() -> tuple[str, list[str]] | None:
    built = tf.sysconfig.get_build_info()
    return (
        (version, list(built.get("cuda_compute_capabilities", ())))
        if (version := cuda_version(built))
        else None
    )


def thread_count() -> int:
    """0 if it was left to TensorFlow, which then takes every CPU."""
    return int(tf.config.threading.get_intra_op_parallelism_threads())


def versions() -> dict[str, str]:
    found, built = {"tensorflow": tf.__version__, "keras": keras.__version__}, tf.sysconfig.get_build_info()
    optional = {"cuda": cuda_version(built), "cudnn": built.get("cudnn_version")}
    return found | {name: str(version) for name, version in optional.items() if version}


def configure(setup: Setup) -> None:
    arithmetic = setup.settings.arithmetic
    if device := use_only(setup.gpu, setup.threads):
        check_gpu_precision(setup, tf.config.experimental.get_device_details(device)["compute_capability"])
    if arithmetic != "default":
        tf.config.experimental.enable_tensor_float_32_execution(arithmetic == "tf32")
    keras.mixed_precision.set_global_policy(_POLICIES.get(arithmetic, "float32"))
