"""PyTorch's DistributedDataParallel: NCCL or its like on GPUs, Gloo on CPUs. MPI only introduces ranks."""

import atexit
import os
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, distributed
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

from mpibench.backends import Setup
from mpibench.backends.buckets import bucket_bytes
from mpibench.backends.torch.collectives import TensorCollectives
from mpibench.backends.torch.exchanges import Exchange
from mpibench.backends.torch.store import TIME_LIMIT
from mpibench.config.knobs import KNOBS
from mpibench.errors import BadInput
from mpibench.hardware.accelerators.vendor import Gpu
from mpibench.hardware.network import Interface
from mpibench.runtime.stopwatch import COMPUTE
from mpibench.runtime.world import World


def library_of(gpu: Gpu | None) -> str:
    return gpu.vendor.collective_library if gpu else "gloo"


def start_process_group(world: World, interface: Interface | None, gpu: Gpu | None) -> distributed.Store:
    assert interface is not None
    if gpu and not distributed.is_backend_available(gpu.vendor.torch_backend):
        raise BadInput(
            f"this PyTorch is built without {gpu.vendor.torch_backend}. Upgrade it, or pass --sync mpi."
        )
    os.environ["GLOO_SOCKET_IFNAME"] = interface.name
    store = None
    if world.rank == 0:  # port 0 lets the kernel pick a free one
        store = distributed.TCPStore(
            interface.address, 0, world.size, True, TIME_LIMIT, wait_for_workers=False
        )
    address, port = world.comm.bcast(store and (interface.address, store.port))
    store = store or distributed.TCPStore(address, port, world.size, timeout=TIME_LIMIT)
    backend = gpu.vendor.torch_backend if gpu else "gloo"
    distributed.init_process_group(
        backend, store=store, rank=world.rank, world_size=world.size, timeout=TIME_LIMIT
    )
    atexit.register(distributed.destroy_process_group)
    return store


class DdpExchange(Exchange):
    @staticmethod
    def start(setup: Setup) -> None:
        if not distributed.is_initialized():
            start_process_group(setup.world, setup.interface, setup.gpu)

    def attach(self) -> None:
        self.library = library_of(self.setup.gpu)
        tuning = self.setup.tuning
        # Its successor needs torch 2.13.
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
        bucket_mib = None  # the first bucket is then a small one
        if tuning["bucket_mib"] != KNOBS["bucket_mib"].stock:
            self.metadata = bucket_bytes(self.setup, self._allreduce, self.gradient_bytes, at_once=2)
            bucket_mib = self.metadata["bucket_bytes"] / 2**20
        self._ddp = torch.nn.parallel.DistributedDataParallel(
            self.loss,
            broadcast_buffers=False,  # batch norm stays per rank, as under the other exchanges
            gradient_as_bucket_view=bool(tuning["bucket_view"]),
            bucket_cap_mb=bucket_mib,
        )
        self._arrived: set[Tensor] = set()
        if self.loss.may_skip_parameters:
            for parameter in self.parameters:
                parameter.register_post_accumulate_grad_hook(self._arrived.add)
        if self.setup.settings.compression == "fp16":
            self._ddp.register_comm_hook(None, fp16_compress_hook)

    def backward(self, passes: Sequence[list[Tensor]], scale: Callable[[Tensor], Tensor]) -> list[Tensor]:
        with self._ddp.no_sync():
            losses = [self.one_pass(self._ddp, batch, scale, len(passes)) for batch in passes[:-1]]
        self._arrived.clear()
        return [*losses, self.one_pass(self._ddp, passes[-1], lambda x: self._timed(scale(x)), len(passes))]

    def wait(self) -> None:
        """DDP waits for every gradient, so those that this step skipped are sent as zeros.

        Its own find_unused_parameters slows every step, and fails with reentrant checkpointing.
        """
        if self.loss.may_skip_parameters and len(self._arrived) < len(self.parameters):
            skipped: list[Tensor] = [each for each in self.parameters if each not in self._arrived]
            torch.autograd.backward(skipped, [torch.zeros_like(each) for each in skipped])

    def _allreduce(self, length: int) -> None:
        distributed.all_reduce(zeros := torch.zeros(length, device=self.parameters[0].device))
        zeros[0].item()  # waits for a GPU

    def _timed(self, loss: Tensor) -> Tensor:
        # DDP waits for its reductions in a callback at the end of backward(). One that is queued earlier
        # runs just before it, which is where computing ends and waiting begins.
        engine = torch.autograd.Variable._execution_engine
        if loss.requires_grad:
            loss.register_hook(lambda _: engine.queue_callback(lambda: self.stopwatch.lap(COMPUTE)))
        else:
            self.stopwatch.lap(COMPUTE)
        return loss


class DistributedCollectives(TensorCollectives):
    def __init__(self, world: World, interface: Interface | None, gpu: Gpu | None) -> None:
        super().__init__(world, interface, gpu)
        self.library = library_of(gpu)
        self._store = start_process_group(world, interface, gpu)
        self._group: Any = distributed.group.WORLD

    def call(self, collective: str, buffer: Tensor) -> Callable[[], Tensor]:
        group, result = self._group, self.result_for(collective, buffer)
        if collective == "sendrecv":
            return partial(self._pass_on, buffer, result)
        parts = [list(result.chunk(self.comm.size))]
        start: Callable[[], Any] = {
            "allreduce": lambda: group.allreduce([buffer]),
            "broadcast": lambda: group.broadcast([buffer]),
            "allgather": lambda: (
                group._allgather_base(result, buffer) if self.gpu else group.allgather(parts, [buffer])
            ),
            "reduce_scatter": lambda: group._reduce_scatter_base(result, buffer),
            "alltoall": lambda: group.alltoall_base(result, buffer, [], []),
        }[collective]

        def call() -> Tensor:
            start().wait()  # NCCL's waits on the stream, and not on the host
            return result if len(result) else buffer

        return call

    def allreduce_without_spinning(self, buffer: Tensor) -> None:
        self._group.allreduce([buffer]).wait()

    def _pass_on(self, buffer: Tensor, result: Tensor) -> Tensor:
        rank, ranks = self.comm.rank, self.comm.size
        send = distributed.P2POp(distributed.isend, buffer, (rank + 1) % ranks)
        receive = distributed.P2POp(distributed.irecv, result, (rank - 1) % ranks)
        for work in distributed.batch_isend_irecv([receive, send]):
            work.wait()
        return result

    def among(self, pair: Any, ranks: tuple[int, int]) -> Self:
        # Not new_group, whose names hold only while all ranks have made equally many groups.
        between = super().among(pair, ranks)
        store = distributed.PrefixStore(pair.bcast(f"{ranks}-{time.monotonic_ns()}"), self._store)
        kind = getattr(
            distributed, f"ProcessGroup{self.gpu.vendor.torch_backend.upper() if self.gpu else 'Gloo'}"
        )
        between._group = kind(store, pair.rank, 2)
        return between


EXCHANGE, COLLECTIVES = DdpExchange, DistributedCollectives
