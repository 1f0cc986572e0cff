"""MPI_Allreduce on buckets of gradients: on the GPU if MPI can, else through the host."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpibench.backends.buckets import bucket_bytes
from mpibench.backends.collectives import mpi_call
from mpibench.backends.gpu_aware_mpi import mpi_reduces_on_gpus
from mpibench.backends.mpi_sum import InOrder, Summer
from mpibench.backends.torch.collectives import TensorCollectives
from mpibench.backends.torch.devices import device_of, module_of
from mpibench.backends.torch.exchanges import Exchange, gradient_in_memory_order
from mpibench.config.buckets import in_buckets
from mpibench.errors import BadInput
from mpibench.hardware.accelerators.vendor import Gpu
from mpibench.hardware.network import Interface
from mpibench.runtime.world import World


class MpiExchange(Exchange):
    library = "mpi"
    sums = True

    def attach(self) -> None:
        setup, world, gpu = self.setup, self.setup.world, self.setup.gpu
        self._wire = torch.float16 if setup.settings.compression == "fp16" else None
        # MPI has no 16-bit float, and our own sum of them runs on the host.
        self.staged = gpu is not None and bool(self._wire or not mpi_reduces_on_gpus(gpu.vendor))
        for parameter in self.loss.parameters():
            on_host = parameter.detach().cpu().contiguous()
            world.comm.Bcast(on_host.view(-1).view(torch.uint8).numpy())
            parameter.detach().copy_(on_host)
        if world.size == 1:
            return
        self._sum = Summer(world, setup.tuning)
        self.metadata = bucket_bytes(
            setup, lambda length: self._sum(np.zeros(length, np.float32)), self.gradient_bytes
        )
        order, repeats = world.comm.bcast((self.loss.order, self.loss.repeats_gradients))
        ordered = [self.parameters[n] for n in order or reversed(range(len(self.parameters)))]
        places = in_buckets([each.nbytes for each in ordered], self.metadata["bucket_bytes"], bool(gpu))
        self._buckets = [[ordered[n] for n in each] for each in places]
        if self.staged:  # one bucket at a time passes through it
            longest = max(sum(each.numel() for each in bucket) for bucket in self._buckets)
            widest = max(each.itemsize for each in ordered)
            self._pinned = torch.empty(longest * widest, dtype=torch.uint8, pin_memory=True)
        self._missing: list[set[Tensor]] = []  # of each bucket, in the last pass of a step
        self._stream = module_of(gpu).Stream(device_of(gpu)) if gpu else None
        overlaps = bool(setup.tuning["overlap"]) and not repeats
        self._collectives, self.metadata["overlaps"] = InOrder(overlaps), overlaps
        for place, bucket in enumerate(self._buckets if overlaps else ()):
            for parameter in bucket:
                parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, place))

    def before_last_pass(self) -> None:
        self._missing = [set(each) for each in self._buckets] if self.setup.world.size > 1 else []

    def wait(self) -> None:
        for place, missing in enumerate(self._missing):
            if missing:  # unused on this rank, but perhaps not on another
                self._send(place)
        if self._missing:
            self._missing = []
            self._collectives.finish()

    def _on_gradient(self, place: int, parameter: Tensor) -> None:
        if not self._missing:
            return
        if not (missing := self._missing[place]):
            raise BadInput(
                "a parameter got a second gradient after its first was sent. Pass --knobs overlap=0."
            )
        missing.discard(parameter)
        if not missing:
            self._send(place)

    def _send(self, place: int) -> None:
        gradients = [gradient_in_memory_order(each) for each in self._buckets[place]]
        if gpu := self.setup.gpu:
            computed = module_of(gpu).current_stream().record_event()
            self._collectives.add(place, partial(self._reduce_on_gpu, module_of(gpu), computed, gradients))
        else:
            self._collectives.add(place, partial(self._reduce, gradients))

    def _reduce_on_gpu(self, module: Any, computed: Any, gradients: list[Tensor]) -> None:
        """Reduces on a stream of its own, so that the backward pass goes on meanwhile."""
        assert self._stream is not None
        with module.device(device_of(self.setup.gpu)), module.stream(self._stream):
            self._stream.wait_event(computed)
            self._reduce(gradients)
            self._stream.synchronize()

    def _reduce(self, gradients: Sequence[Tensor]) -> None:
        flat = [each.reshape(-1) for each in gradients]
        sent = (torch.cat(flat) if len(flat) > 1 else flat[0]).to(dtype=self._wire)  # a copy only if needed
        if self._stream is None:
            self._sum(sent.numpy())
        elif self.staged:
            on_host = self._pinned[: sent.nbytes].view(sent.dtype)
            on_host.copy_(sent)
            self._sum(on_host.numpy())
            sent.copy_(on_host, non_blocking=True)
        else:
            self._stream.synchronize()  # MPI knows nothing of streams
            self._sum(sent)
        if sent.data_ptr() != gradients[0].data_ptr():
            parts = sent.split([len(each) for each in flat])
            torch._foreach_copy_(
                list(gradients), [a.view(b.shape) for a, b in zip(parts, gradients, strict=True)]
            )


class MpiCollectives(TensorCollectives):
    library = "mpi"

    def __init__(self, world: World, interface: Interface | None, gpu: Gpu | None) -> None:
        super().__init__(world, interface, gpu)
        self.staged = gpu is not None and not mpi_reduces_on_gpus(gpu.vendor)

    def call(self, collective: str, buffer: Tensor) -> Callable[[], Tensor]:
        separate = self.result_for(collective, buffer)
        if not self.staged:
            return mpi_call(self.comm, collective, buffer, separate)
        sent, received = (torch.empty(len(each), pin_memory=bool(self.gpu)) for each in (buffer, separate))
        on_host, result = (
            mpi_call(self.comm, collective, sent, received),
            separate if len(separate) else buffer,
        )

        def through_host() -> Tensor:
            sent.copy_(buffer)
            return result.copy_(on_host(), non_blocking=True)

        return through_host


EXCHANGE, COLLECTIVES = MpiExchange, MpiCollectives
