"""The interface of a GPU vendor."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

from mpibench.errors import Fixable
from mpibench.hardware.pci import PciDevice


@dataclass(frozen=True)
class Gpu:
    index: int  # among those visible to the process, which is how the frameworks count
    uuid: str  # the identity: two ranks may know one GPU by different indices, or two by the same
    name: str
    pci_address: str
    vendor: "Vendor"


class NodeGpu(NamedTuple):
    """As the vendor's management library lists it, whether or not this process may compute on it."""

    pci_address: str
    model: str | None
    uuid: str | None
    handle: Any
    nearest_cpus: str | None = None  # serves only where sysfs is hidden


class Build(NamedTuple):
    """What a framework was built for."""

    framework: str
    device: str  # a vendor's, or cpu
    version: str = ""  # of the vendor's platform
    architectures: Sequence[str] = ()  # such as sm_80 and gfx90a


class Sample(NamedTuple):
    """None where this GPU or driver does not say, as is common."""

    utilisation: float | None = None
    clock_hertz: float | None = None
    power_watts: float | None = None
    throttle_reasons: frozenset[str] | None = None


class Sensor(Protocol):
    """Reads the driver's counters, and does not wait for the GPU's work."""

    def sample(self) -> Sample: ...

    def joules(self) -> float | None:
        """A counter that only grows."""


class NoGpu(Exception):
    """The vendor's library is missing or finds nothing, which is no fault on a node without its GPUs."""


@dataclass(frozen=True)
class Vendor:
    name: ClassVar[str]
    device: ClassVar[str]  # in results, and for --device
    platform: ClassVar[str]
    torch_device: ClassVar[str]  # its module in PyTorch, which has the events, the streams and the memory
    torch_version: ClassVar[str]  # its attribute of torch.version
    kernel_library: ClassVar[str | None] = None  # whose version torch.backends.cudnn gives
    torch_backend: ClassVar[str]  # of torch.distributed
    collective_library: ClassVar[str]
    horovod_query: ClassVar[str | None] = None  # the function that says whether Horovod is built for it
    mpi_queries: ClassVar[tuple[str, ...]]  # those that say whether an MPI takes its buffers
    visibility_variables: ClassVar[tuple[str, ...]]  # the first is the one that we set
    recorded_variables: ClassVar[str] = ""  # a pattern for the other variables that affect its speed
    pci_order: ClassVar[dict[str, str]] = {}  # variables that make it count its GPUs by PCI address
    status_command: ClassVar[str]
    management_fix: ClassVar[str]  # a command, for when its management library does not answer
    device_files: ClassVar[str]  # a pattern below /dev
    install_commands: ClassVar[dict[str, str]]  # by framework

    def visible(self) -> tuple[Gpu, ...]:
        """Those that the frameworks will see, in their order. Opens no context on any of them.

        Raises NoGpu, or Fixable if there are GPUs that the driver cannot start.
        """
        raise NotImplementedError

    def is_compute_gpu(self, device: PciDevice) -> bool:
        """Whether it is one of this vendor's that a user would expect to train on, and not just a display."""
        raise NotImplementedError

    def can_access_peer(self, own: Gpu, other: Gpu) -> bool:
        raise NotImplementedError

    def node_gpus(self) -> list[NodeGpu]:
        """Returns them by PCI address, or none if the management library cannot be asked."""
        raise NotImplementedError

    def direct_link(self, first: NodeGpu, second: NodeGpu) -> str | None:
        """Its label; None leaves it to the PCI tree."""
        raise NotImplementedError

    def sensor(self, gpu: Gpu) -> Sensor | None:
        raise NotImplementedError

    def driver_version(self) -> str | None:
        raise NotImplementedError

    def memory_bytes(self, gpu: Gpu) -> int | None:
        """Returns the size of its memory, for a framework that does not tell it."""
        return None

    def precisions(self, gpu: Gpu) -> tuple[str, ...]:
        """Those that it supports. The first is the default."""
        return "fp32", "bf16", "fp16"

    def prefers_channels_last(self, gpu: Gpu, precision: str) -> bool:
        return False

    def describe(self, gpu: Gpu) -> str:
        return gpu.name

    def install_command(self, framework: str, gpu: Gpu) -> str | None:
        """Returns the command that installs a build of the framework for this GPU, if there is one."""
        return self.install_commands.get(framework)

    def check_build(self, gpu: Gpu, build: Build) -> None:
        """Raises Fixable if a framework of this build cannot compute on the GPU."""
        if build.device == self.device:
            return
        kind = "a CPU build" if build.device == "cpu" else f"built for {build.device}"
        cause = f"{self.describe(gpu)} is visible, but this {build.framework} is {kind}"
        if command := self.install_command(build.framework, gpu):
            raise Fixable(f"{cause}. Install a {self.platform} build", command)
        raise Fixable(f"{cause}. For {self.name} GPUs, use --framework torch", self.install_commands["torch"])

    def hiding_variable(self) -> str | None:
        """The one that is set to show no GPU. Slurm writes NoDevFiles."""
        hiding = (n for n in self.visibility_variables if os.environ.get(n) in ("", "-1", "NoDevFiles"))
        return next(hiding, None)
