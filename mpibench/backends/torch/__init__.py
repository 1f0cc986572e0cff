"""The PyTorch backend."""

import torch

from mpibench.backends import Setup, check_gpu_precision
from mpibench.backends.torch.cuda_stopwatch import CudaStopwatch as gpu_stopwatch
from mpibench.backends.torch.trainer import TorchTrainer as make_trainer
from mpibench.errors import BadInput

__all__ = ["configure", "cuda_build", "gpu_stopwatch", "has_cuda", "make_trainer", "thread_count", "versions"]


def has_cuda() -> bool:
    return torch.cuda.is_available()


def cuda_build() -> tuple[str, list[str]] | None:
    # Not get_arch_list(), which is empty just when the GPU cannot be used.
    return (torch.version.cuda, (torch._C._cuda_getArchFlags() or "").split()) if torch.version.cuda else None


def thread_count() -> int:
    return torch.get_num_threads()


def versions() -> dict[str, str]:
    found = {"torch": str(torch.__version__)}
    if torch.version.cuda:
        found |= {"cuda": torch.version.cuda, "cudnn": str(torch.backends.cudnn.version())}
        if torch.distributed.is_nccl_available():
            found["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return found


def configure(setup: Setup) -> None:
    settings = setup.settings
    torch.set_num_threads(setup.threads)
    if settings.cpu_kernels == "onednn" and not torch.backends.mkldnn.is_available():
        raise BadInput("this PyTorch is built without oneDNN. Leave --cpu-kernels out.")
    if settings.cpu_kernels:
        torch.backends.mkldnn.enabled = settings.cpu_kernels == "onednn"  # type: ignore[assignment]
    if setup.gpu:
        torch.cuda.set_device(setup.gpu.index)
        torch.backends.cudnn.benchmark = bool(setup.tuning["cudnn_search"])
        check_gpu_precision(setup, torch.cuda.get_device_capability())
        if settings.arithmetic != "default":
            tf32 = settings.arithmetic == "tf32"
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
