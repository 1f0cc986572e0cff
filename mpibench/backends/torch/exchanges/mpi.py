"""MPI_Allreduce after the backward pass, with no overlap. A GPU's gradients go through the host."""

import torch

from mpibench.backends.mpi_sum import sum_in_place
from mpibench.backends.torch.exchanges import Exchange


class MpiExchange(Exchange):
    library = "mpi"
    sums = True

    def attach(self, optimizer: torch.optim.Optimizer) -> None:
        if self.setup.tuned_for_cpu:
            self.tuning["mpi_allreduce"] = "in 1 MiB pieces"
        for parameter in self.loss.parameters():
            on_host = parameter.detach().cpu().contiguous()
            self.setup.world.comm.Bcast(on_host.view(-1).view(torch.uint8).numpy())
            parameter.detach().copy_(on_host)

    def wait(self) -> None:
        if self.setup.world.size == 1:
            return
        wire = torch.float16 if self.setup.settings.compression == "fp16" else None
        for parameter in self.parameters:
            if parameter.grad is None:  # unused on this rank, but perhaps not on another
                parameter.grad = torch.zeros_like(parameter)
            on_host = parameter.grad.to(dtype=wire).contiguous().cpu()  # no copy, unless one is needed
            sum_in_place(self.setup.world.comm, on_host.view(-1).numpy(), self.setup.tuned_for_cpu)
            if on_host.data_ptr() != parameter.grad.data_ptr():
                parameter.grad.copy_(on_host)


EXCHANGE = MpiExchange
