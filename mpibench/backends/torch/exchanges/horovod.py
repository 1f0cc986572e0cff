"""Horovod's allreduce, started on each gradient as soon as it is ready, as its DistributedOptimizer does."""

import itertools
from collections.abc import Callable

import horovod.torch as hvd
import torch
from torch import Tensor

from mpibench.backends import Setup
from mpibench.backends.horovod_setup import horovod_library, start_horovod
from mpibench.backends.torch.collectives import TensorCollectives
from mpibench.backends.torch.devices import module_of
from mpibench.backends.torch.exchanges import Exchange, gradient_in_memory_order, in_memory_order
from mpibench.hardware.accelerators.vendor import Gpu
from mpibench.hardware.network import Interface
from mpibench.runtime.world import World

_networks = itertools.count()  # Horovod matches tensors by name, and a GAN has two networks
_MOST_PIECES = 512  # it remembers 1024 tensors, and negotiates any others anew at each step


class HorovodExchange(Exchange):
    @staticmethod
    def start(setup: Setup) -> None:
        start_horovod(hvd, setup.world)
        if setup.gpu:
            # With asynchronous completion, Horovod's thread makes the default stream wait for each reduction
            # as soon as it has queued it (torch/mpi_ops_v2.cc). The backward pass must not be on that stream.
            module_of(setup.gpu).set_stream(module_of(setup.gpu).Stream())

    def attach(self) -> None:
        setup = self.setup
        self.library = horovod_library(hvd, setup.gpu)
        self.staged = bool(setup.gpu) and self.library == "mpi"
        self.sums = bool(setup.tuning["sum"])
        named = dict(self.loss.named_parameters(prefix=str(next(_networks))))
        hvd.broadcast_parameters(
            {name: in_memory_order(each.detach(), each) for name, each in named.items()}, root_rank=0
        )
        self._follow_default_stream()
        self._names: dict[Tensor, str] = {parameter: name for name, parameter in named.items()}
        self._wire = torch.float16 if setup.settings.compression == "fp16" else None
        asked = setup.tuning.piece_bytes(setup.world.size)
        self._piece_bytes = asked and max(asked, sum(each.nbytes for each in self.parameters) // _MOST_PIECES)
        self._under_way: dict[Tensor, tuple[Tensor, list[int]]] = {}  # parameter: what was sent, and handles
        self._in_last_pass = False
        if setup.world.size > 1:
            for parameter in self.parameters:
                parameter.register_post_accumulate_grad_hook(self._on_gradient)

    def before_last_pass(self) -> None:
        self._in_last_pass = True

    def wait(self) -> None:
        self._in_last_pass = False
        if self.setup.world.size > 1:
            for parameter in self.parameters:
                if parameter not in self._under_way:  # unused on this rank, but perhaps not on another
                    self._send(parameter)
        for _, handles in self._under_way.values():
            for handle in handles:
                hvd.synchronize(handle)
        self._follow_default_stream()
        for owner, (sent, _) in self._under_way.items():
            if (gradient := gradient_in_memory_order(owner)).data_ptr() != sent.data_ptr():
                gradient.copy_(sent)
        self._under_way.clear()

    def _follow_default_stream(self) -> None:
        """The GPU waits for what Horovod has queued, and the host does not."""
        if gpu := self.setup.gpu:
            module_of(gpu).current_stream().wait_stream(module_of(gpu).default_stream())

    def _on_gradient(self, parameter: Tensor) -> None:
        if self._in_last_pass:
            self._send(parameter)

    def _send(self, parameter: Tensor) -> None:
        sent = gradient_in_memory_order(parameter).to(dtype=self._wire).contiguous()  # a copy only if needed
        whole = not self._piece_bytes or sent.nbytes <= self._piece_bytes
        pieces = [sent] if whole else sent.view(-1).split(self._piece_bytes // sent.itemsize or 1)
        name, op = self._names[parameter], hvd.Sum if self.sums else hvd.Average
        handles = [hvd.allreduce_async_(piece, name=f"{name}:{n}", op=op) for n, piece in enumerate(pieces)]
        self._under_way[parameter] = sent, handles


class HorovodCollectives(TensorCollectives):
    def __init__(self, world: World, interface: Interface | None, gpu: Gpu | None) -> None:
        super().__init__(world, interface, gpu)
        start_horovod(hvd, world)
        self.library = horovod_library(hvd, gpu)
        self.staged = bool(gpu) and self.library == "mpi"

    def call(self, collective: str, buffer: Tensor) -> Callable[[], Tensor]:
        name = f"{collective}-{len(buffer)}"  # with a fixed name it is negotiated once, as in training
        return {
            "allreduce": lambda: hvd.allreduce_(buffer, name=name, op=hvd.Sum),
            "broadcast": lambda: hvd.broadcast_(buffer, 0, name=name),
            "allgather": lambda: hvd.allgather(buffer, name=name),
            "reduce_scatter": lambda: hvd.reducescatter(buffer, name=name, op=hvd.Sum),
            "alltoall": lambda: hvd.alltoall(buffer, name=name),
        }[collective]


EXCHANGE, COLLECTIVES = HorovodExchange, HorovodCollectives
