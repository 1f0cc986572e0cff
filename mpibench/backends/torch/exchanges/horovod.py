"""Horovod's allreduce, started on each gradient as soon as it is ready, as its DistributedOptimizer does."""

import itertools
from collections.abc import Callable, Sequence

import horovod.torch as hvd
import torch
from torch import Tensor

from mpibench.backends import Setup
from mpibench.backends.horovod_world import start_horovod
from mpibench.backends.torch.exchanges import Exchange
from mpibench.rank.training.stopwatch import COMPUTE

_networks = itertools.count()  # Horovod matches tensors by name, and a GAN has two networks
_MOST_PIECES = 512  # it remembers 1024 tensors, and negotiates any others anew at each step


class HorovodExchange(Exchange):
    @staticmethod
    def start(setup: Setup) -> None:
        start_horovod(hvd, setup.world)

    def attach(self) -> None:
        setup = self.setup
        self.library = "nccl" if setup.gpu and hvd.nccl_built() else "mpi"
        self.staged = bool(setup.gpu) and self.library == "mpi"
        self.sums = bool(setup.tuning["sum"])
        named = dict(self.loss.named_parameters(prefix=str(next(_networks))))
        hvd.broadcast_parameters({name: parameter.detach() for name, parameter in named.items()}, root_rank=0)

        self._names: dict[Tensor, str] = {parameter: name for name, parameter in named.items()}
        self._wire = torch.float16 if setup.settings.compression == "fp16" else None
        asked = setup.tuning.piece_bytes(setup.world.size)
        self._piece_bytes = asked and max(asked, sum(each.nbytes for each in self.parameters) // _MOST_PIECES)
        self._under_way: dict[Tensor, tuple[Tensor, list[int]]] = {}  # parameter: what was sent, and handles
        self._in_last_pass = False
        for parameter in self.parameters if setup.world.size > 1 else ():
            parameter.register_post_accumulate_grad_hook(self._on_gradient)

    def backward(self, passes: Sequence[list[Tensor]], scale: Callable[[Tensor], Tensor]) -> list[Tensor]:
        losses = [self.one_pass(self.loss, batch, scale, len(passes)) for batch in passes[:-1]]
        self._in_last_pass = True
        losses.append(self.one_pass(self.loss, passes[-1], scale, len(passes)))
        self._in_last_pass = False
        self.stopwatch.lap(COMPUTE)
        return losses

    def wait(self) -> None:
        for parameter in self.parameters if self.setup.world.size > 1 else ():
            if parameter not in self._under_way:  # unused on this rank, but perhaps not on another
                self._send(parameter)
        for owner, (sent, handles) in self._under_way.items():
            for handle in handles:
                hvd.synchronize(handle)
            if owner.grad is not None and sent is not owner.grad:
                owner.grad.copy_(sent)
        self._under_way.clear()

    def _on_gradient(self, parameter: Tensor) -> None:
        if self._in_last_pass:
            self._send(parameter)

    def _send(self, parameter: Tensor) -> None:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        sent = parameter.grad.to(dtype=self._wire).contiguous()  # no copy, unless one is needed
        whole = not self._piece_bytes or sent.nbytes <= self._piece_bytes
        pieces = [sent] if whole else sent.view(-1).split(self._piece_bytes // sent.itemsize or 1)
        name, op = self._names[parameter], hvd.Sum if self.sums else hvd.Average
        handles = [hvd.allreduce_async_(piece, name=f"{name}:{n}", op=op) for n, piece in enumerate(pieces)]
        self._under_way[parameter] = sent, handles


EXCHANGE = HorovodExchange
