"""Registers each GPU vendor, framework and gradient exchange. Their code is imported only when it is used."""

from typing import Literal, NamedTuple

VENDOR_FILES = {  # each value of --device, and its file in hardware/accelerators/
    "cuda": "nvidia",
    "rocm": "amd",
    "xpu": "intel",
}
ANY_GPU = "cuda"  # PyTorch's users say this of any GPU, so as a request it names no vendor
GPU_DEVICES = ("gpu", *VENDOR_FILES)


class FrameworkKind(NamedTuple):
    gpu_exchange: str  # for training without Horovod
    gpu_collectives: str  # for `mpibench comm`
    watched_module: str = ""  # once a user's script has imported it, its training can be watched


FRAMEWORKS = {  # each has a folder in backends/
    "torch": FrameworkKind("ddp", "ddp", "torch"),
    "tensorflow": FrameworkKind("mpi", "horovod", "keras"),
}


class ExchangeKind(NamedTuple):
    frameworks: tuple[str, ...] = tuple(FRAMEWORKS)
    measurable_in: tuple[str, ...] = ()  # the frameworks in which `mpibench comm` can use it
    overlaps: Literal["nothing", "each gradient", "buckets", "if tuned"] = "nothing"  # the backward pass
    needs_sockets: bool = False
    can_share_gpu: bool = True  # between two ranks
    negotiates: bool = False  # which tensors are ready, in a thread of its own
    shards: bool = False  # the weights, the gradients and the optimizer's state
    packages: tuple[str, ...] = ()  # whose versions a result records


EXCHANGES = {  # each has a file in backends/FRAMEWORK/exchanges/
    "horovod": ExchangeKind(
        measurable_in=tuple(FRAMEWORKS),
        overlaps="each gradient",
        can_share_gpu=False,
        negotiates=True,
        packages=("horovod",),
    ),
    "mpi": ExchangeKind(measurable_in=("torch",), overlaps="if tuned"),
    "ddp": ExchangeKind(("torch",), ("torch",), "buckets", needs_sockets=True, can_share_gpu=False),
    "fsdp": ExchangeKind(("torch",), needs_sockets=True, can_share_gpu=False, shards=True),
    "grpc": ExchangeKind(("tensorflow",), needs_sockets=True),
    "none": ExchangeKind(),
}
HOST_EXCHANGE = "mpi"  # always available, and needs no framework on CPUs


def exchanges_of(framework: str) -> list[str]:
    return [name for name, kind in EXCHANGES.items() if framework in kind.frameworks]


def exchange_kind(name: str) -> ExchangeKind:
    """A timing table or a user's own loop may name any exchange."""
    return EXCHANGES.get(name, ExchangeKind())


def without_horovod(framework: str, on_gpus: bool) -> str:
    """What `--sync auto` then means. On GPUs, MPI would mostly go through the host."""
    return FRAMEWORKS[framework].gpu_exchange if on_gpus else HOST_EXCHANGE


class Library(NamedTuple):
    module: str  # in workload/libraries/
    package: str


LIBRARIES = {  # by the prefix in --model, which is also the name of the extra that installs it
    "hf": Library("hugging_face", "transformers"),
    "timm": Library("timm", "timm"),
}


def library_of(model: str) -> Library | None:
    prefix, colon, _ = model.partition(":")
    return LIBRARIES.get(prefix) if colon else None
