"""Horovod's DistributedOptimizer, which starts each reduction as soon as its gradient is ready."""

import itertools

import horovod.torch as hvd
import torch

from mpibench.backends import Setup
from mpibench.backends.horovod_world import start_horovod
from mpibench.backends.torch.exchanges import Exchange

_networks = itertools.count()  # Horovod matches tensors by name, and a GAN has two networks


class HorovodExchange(Exchange):
    @staticmethod
    def start(setup: Setup) -> None:
        start_horovod(hvd, setup.world)

    def attach(self, optimizer: torch.optim.Optimizer) -> None:
        settings = self.setup.settings
        self.library = "nccl" if self.setup.gpu and hvd.nccl_built() else "mpi"
        self.staged = bool(self.setup.gpu) and self.library == "mpi"
        self.sums = self.setup.tuned_for_cpu
        if self.sums:
            self.tuning["horovod_op"] = "Sum"
        named = list(self.loss.named_parameters(prefix=str(next(_networks))))
        # Not broadcast_optimizer_state: the optimizer is fresh, and that call's dummy step would change Adam.
        hvd.broadcast_parameters({name: parameter.detach() for name, parameter in named}, root_rank=0)
        # Only its hooks are used; the trainer steps the optimizer inside it, which has the same parameters.
        self._distributed = hvd.DistributedOptimizer(
            optimizer,
            named,
            compression=getattr(hvd.Compression, settings.compression),
            backward_passes_per_step=settings.accumulate,
            op=hvd.Sum if self.sums else hvd.Average,
        )

    def wait(self) -> None:
        self._distributed.synchronize()


EXCHANGE = HorovodExchange
