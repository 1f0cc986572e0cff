"""The GPUs that this process can see, and which one each rank of a node takes."""

import ctypes
import os
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from mpibench.errors import BadInput
from mpibench.hardware.nvml import pci_address


@dataclass(frozen=True)
class Gpu:
    index: int  # among those visible to the process, which is how the frameworks count
    uuid: str  # the identity: two ranks may know one GPU by different indices, or two by the same
    name: str
    pci_address: str


def visible_gpus() -> tuple[Gpu, ...]:
    """Asks the CUDA driver, which sees what the frameworks will, and opens no context on any GPU."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return ()
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # count as nvidia-smi and Slurm do
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    gpus = []
    for index in range(count.value):
        device = ctypes.c_int()
        identity, name, address = (ctypes.create_string_buffer(size) for size in (16, 256, 32))
        driver.cuDeviceGet(ctypes.byref(device), index)
        # The second version (CUDA 11.4) tells the MIG instances of one GPU apart.
        getattr(driver, "cuDeviceGetUuid_v2", driver.cuDeviceGetUuid)(identity, device)
        driver.cuDeviceGetName(name, len(name), device)
        driver.cuDeviceGetPCIBusId(address, len(address), device)
        bus = pci_address(address.value.decode() or "0:00:00.0")
        gpus.append(Gpu(index, f"GPU-{uuid.UUID(bytes=identity.raw)}", name.value.decode(), bus))
    return tuple(gpus)


def driver_cuda_version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version := ctypes.c_int()))
    return version.value // 1000, version.value % 1000 // 10


def compute_capability(gpu: Gpu) -> tuple[int, int]:
    driver, device, major, minor = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    driver.cuDeviceGet(ctypes.byref(device), gpu.index)
    for value, attribute in ((major, 75), (minor, 76)):  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*
        driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, device)
    return major.value, minor.value


def can_reach(own: Gpu, other: Gpu, visible: Sequence[Gpu]) -> str:
    """Whether one GPU can read another's memory: yes, no, or hidden, if the launcher does not show it."""
    if (peer := next((gpu for gpu in visible if gpu.uuid == other.uuid), None)) is None:
        return "hidden"
    driver, answer, devices = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), (ctypes.c_int(), ctypes.c_int())
    for device, gpu in zip(devices, (own, peer), strict=True):
        driver.cuDeviceGet(ctypes.byref(device), gpu.index)
    driver.cuDeviceCanAccessPeer(ctypes.byref(answer), *devices)
    return "yes" if answer.value else "no"


def assign_gpus(visible: Sequence[Sequence[Gpu]], asked: Sequence[int] | None) -> list[Gpu]:
    """One GPU for each rank of a node, given what each sees: all of the node's, or only its own."""
    if asked is not None:
        if len(asked) != len(visible):
            raise BadInput(
                f"--gpus names {len(asked)} GPUs for {len(visible)} ranks on a node. Give one each."
            )
        for index, gpus in zip(asked, visible, strict=True):
            if index >= len(gpus):
                raise BadInput(
                    f"--gpus names GPU {index}, but the rank sees only {len(gpus)}, counted from 0."
                )
        chosen = [gpus[index] for index, gpus in zip(asked, visible, strict=True)]
        if len({gpu.uuid for gpu in chosen}) < len(set(asked)):
            raise BadInput("--gpus puts two ranks on one GPU, as they see different lists. Leave it out.")
        return chosen
    taken: dict[int, Gpu] = {}
    for rank in sorted(range(len(visible)), key=lambda rank: len(visible[rank])):  # least choice first
        free = [gpu for gpu in visible[rank] if all(gpu.uuid != other.uuid for other in taken.values())]
        if not free:
            distinct = len({gpu.uuid for gpus in visible for gpu in gpus})
            raise BadInput(
                f"{len(visible)} ranks on a node cannot each have a GPU: they see {distinct}. Ask for more "
                "(--gpus-per-task=1), start fewer ranks, or share on purpose with `--gpus 0,0 --sync mpi`."
            )
        taken[rank] = free[0]
    return [taken[rank] for rank in range(len(visible))]
